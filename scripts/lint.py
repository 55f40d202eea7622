#!/usr/bin/env python3
"""Check or format every source file of the project."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = (
    "emulator",
    "engine",
    "examples",
    "include",
    "jit_templates",
    "python",
    "runtime",
    "scripts",
    "tests",
    "tools",
)
# A spec for clang-tidy, which reads the templates as the emulator compiles them.
SPEC = """#pragma once
#define NBLOCKS 16
namespace laneway::spec {
constexpr int kRanks = 8, kTeamSize = 4, kTailSession = 16, kDispatchWarps = 18;
constexpr int kByExpertsWarps = 16, kByColumnsWarps = 24;
constexpr int kBf16Warps = 24, kFp16Warps = 24, kFp32Warps = 24, kAddedLatencyNs = 1500;
constexpr bool kClip = true, kAllPairs = true, kMasks = true, kPaced = true, kTables = true, kInvariant = true;
constexpr bool kOrdered = false;
constexpr bool kQueuePerPeer = false;
constexpr bool kIsolatesPeers = false;
constexpr bool kQueuesSuffice = false;
constexpr unsigned kLargestPiece = 7168;
constexpr float kLinkNsPerByte = 0.02F;
}
"""

Command = list[str | Path]


def sources(*suffixes: str) -> list[Path]:
    return sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix in suffixes)


def template_flags(build: Path) -> Command:
    folder = build / "lint"
    (folder / "jit_templates/hw").mkdir(parents=True, exist_ok=True)
    (folder / "spec.h").write_text(SPEC)
    for layer in ("hardware.cuh", "lsa.cuh", "gin.cuh"):
        (folder / "jit_templates/hw" / layer).write_text(f'#include "emulator/{layer}"\n')
    return ["-xc++", "-std=c++20", "-DLANEWAY_WARP_WIDTH=32", "-Wall", "-Wextra", "-Wshadow", "-I", folder, "-I", ROOT]


def passes(command: Command) -> bool:
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout, flush=True)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev", description=__doc__)
    parser.add_argument("action", choices=("lint", "format"))
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--pytorch", type=Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()
    cpp = sources(".c", ".cc", ".cu", ".cuh", ".h", ".hpp")
    commands: list[Command] = [["clang-format", "-i", *cpp], ["ruff", "format"]]
    if args.action == "lint":
        flags = template_flags(args.build)
        mypy: Command = ["mypy", "--strict", "--python-executable", args.pytorch]
        commands = [
            ["clang-format", "--dry-run", "--Werror", *cpp],
            ["ruff", "format", "--check"],
            ["ruff", "check"],
            [sys.executable, "scripts/check_includes.py"],
            ["mypy", "--strict", "scripts"],
            [*mypy, "--explicit-package-bases", "--cache-dir", args.build / "mypy", "python/laneway"],
            [*mypy, *(ROOT / "examples").rglob("*.py")],
        ]
        # The baselines' few kernels are enough to show what differs on an earlier GPU.
        templates = [(path, 80 if path.parent.name == "baselines" else 90) for path in sources(".cu")]
        commands += [
            ["clang-tidy", "--quiet", path, "--", *flags, f"-DLANEWAY_ARCH={arch}"] for path, arch in templates
        ]
        # clang-tidy comes without the sanitizers' headers.
        own_headers = subprocess.check_output(["c++", "-print-file-name=include"], text=True).strip()
        tidy: Command = ["clang-tidy", "--quiet", "-p", args.build, f"--extra-arg=-idirafter{own_headers}"]
        commands += [[*tidy, path] for path in sources(".c", ".cc")]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, commands))
    print(f"{args.action}: {results.count(False)} of {len(results)} commands failed")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
