#!/usr/bin/env python3
"""Make a small, relocatable folder that runs the tests and the benchmark on a GPU host without a network."""

import argparse
import lzma
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.elffile import ELFFile

LIMIT_MIB = 48
PACKAGE = "lib/laneway/python/laneway"
PROGRAMS = {
    "libnccl_ep.so.0": "lib",
    "emulator/liblaneway_emulator.so": "lib/laneway",
    "python/laneway/_binding.abi3.so": PACKAGE,
    "tools/laneway": "tools",
    "tests/laneway_tests": "tests",
    "tests/libfaulty_library.so": "tests",
    "tests/libloopback_rma.so": "tests",
}
NOT_SOURCE = shutil.ignore_patterns("__pycache__", "_binding.abi3.*", "bin", "lib")

# A fat binary is a header and a run of entries, each a header and one architecture's code.
FATBIN_HEADER = struct.Struct("<I2xHQ")  # magic, header size, size of the entries
FATBIN_MAGIC = 0xBA55ED50
ENTRY_HEADER = struct.Struct("<H2xIQ12xI")  # kind, header size, code size, architecture
KIND_CUBIN = 2


def foreign_code(section: bytes, architecture: int) -> Iterator[tuple[int, int]]:
    """Yield the offset and size of each piece of GPU code that is not a cubin for the architecture."""
    magic = struct.pack("<I", FATBIN_MAGIC)
    end = 0
    while (start := section.find(magic, end)) >= 0:
        _, header_size, entries_size = FATBIN_HEADER.unpack_from(section, start)
        at = start + header_size
        end = at + entries_size
        while at < end:
            kind, entry_size, code_size, target = ENTRY_HEADER.unpack_from(section, at)
            if (kind, target) != (KIND_CUBIN, architecture):
                yield at + entry_size, code_size
            at += entry_size + code_size


def slim_nccl(library: Path, architecture: int) -> bytes:
    """Return NCCL with zeros in place of the GPU code that this architecture never runs. Zeros compress to nothing."""
    with tempfile.TemporaryDirectory() as scratch:
        stripped = Path(scratch) / library.name
        subprocess.run(["strip", "--strip-unneeded", "-o", stripped, library], check=True)
        image = bytearray(stripped.read_bytes())
        with stripped.open("rb") as file:
            for section in ELFFile(file).iter_sections():  # type: ignore[no-untyped-call]
                unused: list[tuple[int, int]] = []
                if section.name == ".nv_fatbin":
                    unused = list(foreign_code(section.data(), architecture))
                elif section.name == "__nv_relfatbin":  # only a device linker reads it
                    unused = [(0, section["sh_size"])]
                for offset, size in unused:
                    start = section["sh_offset"] + offset
                    image[start : start + size] = bytes(size)
    return bytes(image)


def compressed_nccl(library: Path, architecture: int, build: Path) -> Path:
    archive = build / f"libnccl-{library.stat().st_size}-sm{architecture}.xz"
    if not archive.exists() or archive.stat().st_mtime < library.stat().st_mtime:
        print(f"Compressing NCCL for sm_{architecture}...", flush=True)
        draft = archive.with_suffix(".draft")
        draft.write_bytes(lzma.compress(slim_nccl(library, architecture), preset=2))
        draft.replace(archive)
    return archive


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev pack", description=__doc__)
    for name in ("build", "nccl", "older-nccl", "output"):
        parser.add_argument(f"--{name}", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--arch", type=int, default=90, help="the GPU's architecture: 90 (default) for sm_90")
    parser.add_argument("--older", action="store_true", help="take the oldest NCCL that Laneway supports")
    args = parser.parse_args()

    shutil.rmtree(args.output, ignore_errors=True)
    shutil.copytree(args.build / "python/laneway", args.output / PACKAGE, ignore=NOT_SOURCE)
    for built, folder in PROGRAMS.items():
        target = args.output / folder / Path(built).name
        target.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["strip", "--strip-unneeded", "-o", target, args.build / built], check=True)
    for link, built in (("bin", "tools/laneway"), ("lib", "lib/libnccl_ep.so.0")):
        (args.output / PACKAGE / link).mkdir()
        (args.output / PACKAGE / link / Path(built).name).symlink_to(Path("../../../../..") / built)
    archive = compressed_nccl(
        (args.older_nccl if args.older else args.nccl) / "lib/libnccl.so.2", args.arch, args.build
    )
    shutil.copy(archive, args.output / "lib/libnccl.so.2.xz")
    shutil.copy(Path(__file__).with_name("run_packed"), args.output / "run")

    mib = (
        sum(path.stat().st_size for path in args.output.rglob("*") if path.is_file() and not path.is_symlink()) / 2**20
    )
    print(f"{args.output.name}/ holds {mib:.1f} MiB. Copy it to the GPU host and use {args.output.name}/run there.")
    if mib >= LIMIT_MIB:
        sys.exit(f"That is above the limit of {LIMIT_MIB} MiB.")


if __name__ == "__main__":
    main()
