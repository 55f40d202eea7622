#!/usr/bin/env python3
"""Fail if a folder of the library includes one that is not below it, which keeps them all free of cycles."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(r'^#include "(.+/.+)"', re.MULTILINE)
# What each folder stands on directly. It may include those, and all that they stand on.
BELOW = {
    "jit_templates": (),
    "jit_templates/hw": ("jit_templates",),
    "jit_templates/group": ("jit_templates/hw",),
    "jit_templates/rows": ("jit_templates/group",),
    "jit_templates/ht": ("jit_templates/rows",),
    "jit_templates/ll": ("jit_templates/rows",),
    "runtime": (),
    "engine/core": ("runtime", "jit_templates/rows"),
    "engine/ht": ("engine/core", "jit_templates/ht"),
    "engine/ll": ("engine/core", "jit_templates/ll"),
    "engine/api": ("engine/ht", "engine/ll"),
}


def reach(folder: str) -> set[str]:
    return {folder}.union(*(reach(lower) for lower in BELOW[folder]))


def faults(root: Path) -> Iterator[str]:
    for top in ("engine", "jit_templates", "runtime"):
        for path in sorted((root / top).rglob("*")):
            name = path.relative_to(root)
            if path.suffix not in (".cc", ".cu", ".cuh", ".h") or "stand_ins" in name.parts:
                continue
            if str(name.parent) not in BELOW:
                yield f"{name} is in a folder that {Path(__file__).name} does not list."
                continue
            for included in INCLUDE.findall(path.read_text(encoding="utf-8")):
                if str(Path(included).parent) not in reach(str(name.parent)):
                    yield f"{name} includes {included}, which is not below {name.parent}."


if __name__ == "__main__":
    sys.exit("\n".join(faults(ROOT)) or None)
