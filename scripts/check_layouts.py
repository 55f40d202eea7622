#!/usr/bin/env python3
"""Check that NVRTC, from the embedded headers, lays out NCCL's structs as nvcc does from the original ones.

The host and the NIC read what the GIN backends write, so a member in another place corrupts messages without an error.
nvcc's debug information for the host names every struct in the headers. Both compilers then build a probe of each for
the GPU, and their debug information says where each member lies.
"""

import argparse
import ctypes
import io
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from embed_sources import INCLUDE, Roots, Source, closure

ROOT = Path(__file__).resolve().parent.parent
LAYERS = ("jit_templates/hw/gin.cuh", "jit_templates/hw/lsa.cuh")
ARCHITECTURES = (90, 100)
RECORD_TAGS = ("DW_TAG_structure_type", "DW_TAG_class_type", "DW_TAG_union_type")
ALIAS_TAGS = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type")

# An entry of the debug information, and one of its attributes. pyelftools has no annotations.
Entry = Any
Value = Any
# Facts about structs, such as {"S.member": "8 bits at bit 16"}.
Layouts = dict[str, str]


def units(image: bytes) -> Iterator[Entry]:
    elf: Any = ELFFile(io.BytesIO(image))  # type: ignore[no-untyped-call]
    yield from elf.get_dwarf_info(relocate_dwarf_sections=False).iter_CUs()


def value(entry: Entry, attribute: str, default: int | bytes | None = None) -> Value:
    found = entry.attributes.get(f"DW_AT_{attribute}")
    return default if found is None else found.value


def name_of(entry: Entry) -> str:
    return str(value(entry, "name", b"").decode())


def type_of(entry: Entry) -> Entry:
    entry = entry.get_DIE_from_attribute("DW_AT_type")
    return type_of(entry) if entry.tag in ALIAS_TAGS and value(entry, "type") else entry


def members(record: Entry) -> list[Entry]:
    stored = ("DW_TAG_member", "DW_TAG_inheritance")
    return [child for child in record.iter_children() if child.tag in stored and not value(child, "declaration")]


def lengths(array: Entry) -> list[int]:
    """A flexible array has the length 0."""
    return [value(bound, "count", value(bound, "upper_bound", -1) + 1) for bound in array.iter_children()]


def size_of(kind: Entry) -> int:
    if kind.tag != "DW_TAG_array_type":
        return int(value(kind, "byte_size", 8))  # pointers and references state none
    size = size_of(type_of(kind))
    for length in lengths(kind):
        size *= length
    return size


def first_bit(member: Entry) -> int:
    location = value(member, "data_member_location", 0)
    if isinstance(location, list):  # DW_OP_plus_uconst, then a number in LEB128
        location = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(location[1:]))
    from_top = value(member, "bit_offset")
    if from_top is None:
        return int(value(member, "data_bit_offset", 8 * location))
    return int(8 * (location + value(member, "byte_size")) - from_top - value(member, "bit_size")) % 2**64


def describe(record: Entry, path: str, start: int, layouts: Layouts) -> None:
    """Add every member, and those of the structs that it holds, since they may have no name of their own."""
    for index, member in enumerate(members(record)):
        name, kind, at = f"{path}.{name_of(member) or index}", type_of(member), start + first_bit(member)
        layouts[name] = f"{value(member, 'bit_size', 8 * size_of(kind))} bits at bit {at}"
        while kind.tag == "DW_TAG_array_type":
            kind = type_of(kind)
        if kind.tag in RECORD_TAGS:
            describe(kind, name, at, layouts)


def layouts_in(cubin: bytes, structs: list[str]) -> Layouts:
    layouts: Layouts = {}
    for unit in units(cubin):
        for entry in unit.get_top_DIE().iter_children():
            if entry.tag in RECORD_TAGS and (probe := re.fullmatch(r"Probe(\d+)", name_of(entry))):
                name, held = structs[int(probe[1])], members(entry)[1]
                layouts[name] = f"{size_of(type_of(held))} bytes"
                layouts[f"alignof({name})"] = str(first_bit(held) // 8)
                describe(type_of(held), name, 0, layouts)
    if missing := [name for name in structs if name not in layouts]:
        sys.exit(f"The debug information leaves out {', '.join(missing)}.")
    return layouts


def structs_in(scope: Entry, prefix: str, files: set[int]) -> Iterator[str]:
    """Yield the name of each struct with data that is declared in one of the files."""
    for entry in scope.iter_children():
        name = prefix + name_of(entry)
        if entry.tag == "DW_TAG_namespace":
            yield from structs_in(entry, f"{name}::", files)
        elif value(entry, "decl_file") not in files or not name_of(entry):
            continue
        elif entry.tag in RECORD_TAGS and members(entry):
            yield name
            yield from structs_in(entry, f"{name}::", files)
        elif entry.tag == "DW_TAG_typedef" and value(entry, "type"):
            kind = type_of(entry)
            if kind.tag in RECORD_TAGS and not name_of(kind) and members(kind):
                yield name


def structs_under(folder: Path, library: bytes) -> list[str]:
    names: set[str] = set()
    for unit in units(library):
        table = unit.dwarfinfo.line_program_for_CU(unit)
        folders = [Path(), *(Path(path.decode()) for path in table["include_directory"])]
        entries = enumerate(table["file_entry"], start=1)
        files = {number for number, file in entries if folders[file.dir_index].resolve().is_relative_to(folder)}
        names.update(structs_in(unit.get_top_DIE(), "", files))
    return sorted(names)


def probes(structs: list[str]) -> str:
    """A struct's offset after one byte is its alignment, which the debug information does not state."""
    numbers = range(len(structs))
    types = "".join(f"struct Probe{index} {{ char before; {structs[index]} held; }};\n" for index in numbers)
    # Only a type whose members are used is described in full.
    uses = "".join(f"  {{ auto* probe = static_cast<Probe{index}*>(at); probe->before = 0; }}\n" for index in numbers)
    return f"{types}__global__ void use(void* at) {{\n{uses}}}\n"


def run_nvcc(toolkit: Path, nccl: Path, source: str, *options: str) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        given, made = Path(scratch) / "layouts.cu", Path(scratch) / "made"
        given.write_text(source)
        if subprocess.call([toolkit / "bin/nvcc", "-std=c++20", "-w", "-I", nccl, *options, given, "-o", made]):
            sys.exit("nvcc cannot compile NCCL's headers.")
        return made.read_bytes()


def run_nvrtc(toolkit: Path, headers: dict[str, str], source: str, architecture: int) -> bytes:
    def strings(texts: list[str]) -> object:
        return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, result)
        return result.raw

    # NVRTC opens this by its bare name.
    ctypes.CDLL(str(next(toolkit.glob("lib/libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(toolkit / "lib/libnvrtc.so.13"))
    program = ctypes.c_void_p()
    texts, names = strings(list(headers.values())), strings(list(headers))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"layouts.cu", len(headers), texts, names)
    # The dialect is that of runtime/compiler.cc.
    options = [f"-arch=sm_{architecture}", "--std=c++20", "--device-as-default-execution-space", "-G", "-w"]
    if nvrtc.nvrtcCompileProgram(program, len(options), strings(options)):
        sys.exit(f"NVRTC cannot compile the embedded headers:\n{fetch('ProgramLog').decode()[:-1]}")
    return fetch("CUBIN")


def differences(expected: Layouts, found: Layouts, text: str) -> list[str]:
    # A flexible array is embedded with one element. Its struct may be that much larger, unless a header asks its size.
    excused = set()
    for name, fact in expected.items():
        struct = name.rpartition(".")[0]
        if fact.startswith("0 bits ") and found.get(name, "").endswith(fact.removeprefix("0")):
            excused.add(name)
            if not re.search(rf"sizeof\s*\([^)]*\b{re.escape(struct)}\s*\)", text):
                excused.add(struct)
    return [
        f"{name}: {expected.get(name, 'missing')} under nvcc, but {found.get(name, 'missing')} under NVRTC"
        for name in sorted((expected.keys() | found.keys()) - excused)
        if expected.get(name) != found.get(name)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev layouts", description=__doc__)
    for name in ("toolkit", "nccl"):
        parser.add_argument(f"--{name}", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--list", action="store_true", help="print every size and offset that nvcc gives")
    args = parser.parse_args()
    toolkit, nccl = args.toolkit.resolve(), (args.nccl / "include").resolve()

    texts = closure([Source(ROOT, layer) for layer in LAYERS], Roots(ROOT, nccl, toolkit / "include/cccl"))
    headers = {source.name: text for source, text in texts.items()}
    nccl_text = "".join(text for source, text in texts.items() if source.root == nccl)
    # One program holds all backends, and what the layers include of NCCL.
    switches = sorted(set(re.findall(r"#ifndef (NCCL_GIN_\w+_ENABLE)\b", nccl_text)))
    includes = [name for layer in LAYERS for name in INCLUDE.findall(headers[layer]) if name.startswith("nccl")]
    source = "".join(f"#define {switch} 1\n" for switch in switches)
    source += "".join(f"#include <{name}>\n" for name in ("stdint.h", *includes))

    every_type = "-Xcompiler=-fPIC,-gdwarf-4,-fno-eliminate-unused-debug-types"
    # Linking resolves the debug information's relocations, which take pyelftools seconds.
    linked = ("-shared", "--no-device-link", "--cudart=none", "--cudadevrt=none")
    structs = structs_under(nccl, run_nvcc(toolkit, nccl, source, f"-arch=sm_{ARCHITECTURES[0]}", every_type, *linked))
    source += probes(structs)

    # The control shows that a lost `packed` is noticed, even where NCCL asserts nothing.
    unpacked = {name: re.sub(r"\b(packed|__packed__)(?=[,)])", "", text) for name, text in headers.items()}
    unasserted = f"#define static_assert(...)\n{source}"
    with ThreadPoolExecutor(2) as pool:
        theirs = [
            pool.submit(run_nvcc, toolkit, nccl, source, f"-arch=sm_{sm}", "-cubin", "-G") for sm in ARCHITECTURES
        ]
        ours = [pool.submit(run_nvrtc, toolkit, headers, source, sm) for sm in ARCHITECTURES]
        control = pool.submit(run_nvrtc, toolkit, unpacked, unasserted, ARCHITECTURES[0])
    expected = [layouts_in(cubin.result(), structs) for cubin in theirs]
    if args.list:
        print("\n".join(f"{name}: {fact}" for name, fact in expected[0].items()))

    problems = [
        f"sm_{sm}: {line}"
        for sm, layouts, cubin in zip(ARCHITECTURES, expected, ours, strict=True)
        for line in differences(layouts, layouts_in(cubin.result(), structs), nccl_text)
    ]
    if not differences(expected[0], layouts_in(control.result(), structs), nccl_text):
        problems.append("The check is blind: it finds no difference in headers without `packed`.")
    if problems:
        sys.exit("\n".join([*problems, "See how scripts/embed_sources.py respells these headers."]))
    print(f"NVRTC and nvcc agree on {len(structs)} structs of {len(switches)} backends: {len(expected[0])} facts.")


if __name__ == "__main__":
    main()
