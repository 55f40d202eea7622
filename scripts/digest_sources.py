#!/usr/bin/env python3
"""Write the C++ file that holds a digest of the library's host sources, by which ranks tell builds apart."""

import argparse
import hashlib
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--project", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--depfile", type=Path, required=True)
    parser.add_argument("folders", nargs="+")
    arguments = parser.parse_args()

    folders = [arguments.project / name for name in arguments.folders]
    sources = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".h", ".cc"))
    digest = hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()
    arguments.output.write_text(
        f'#include "runtime/embedded_sources.h"\n\nstd::string_view laneway::hostDigest() {{ return "{digest}"; }}\n'
    )
    names = " ".join(str(path).replace(" ", "\\ ") for path in sources)
    arguments.depfile.write_text(f"{arguments.output}: {names}\n")


if __name__ == "__main__":
    main()
