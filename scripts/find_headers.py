#!/usr/bin/env python3
"""Print the folders that one of Meson's options for NVIDIA's headers stands for, or fail with what to do."""

import os
import subprocess
import sys
from pathlib import Path

PYPROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"
# A file that shows a folder to be the right one.
MARKERS = {
    "toolkit_dir": "include/cccl/cuda/atomic",
    "nccl_dir": "include/nccl_device/core.h",
    "older_nccl_dir": "include/nccl_device/core.h",
}


def usual_places(option: str) -> list[Path]:
    """pip's packages come first, since a build through pip has pinned them."""
    package = "nvidia/cu13" if option == "toolkit_dir" else "nvidia/nccl"
    variables = ("CUDA_HOME", "CUDA_PATH") if option == "toolkit_dir" else ("NCCL_HOME",)
    named = [Path(os.environ[name]) for name in variables if os.environ.get(name)]
    return [*(Path(entry) / package for entry in sys.path if entry), *named, Path("/usr/local/cuda"), Path("/usr")]


def download(group: str, build: Path) -> str:
    """Several releases of one package cannot all be requirements of the build."""
    target = build / group
    if not (target / "nvidia").is_dir():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(target)]
        if subprocess.call([*install, "--group", f"{PYPROJECT}:{group}"], stdout=sys.stderr):
            sys.exit("pip cannot download the older NCCL. Upgrade pip, or set -Dolder_nccl_dir to a folder or nothing.")
    return str(target / "nvidia/nccl")


def find(option: str, given: str) -> Path:
    places = [Path(given).expanduser().absolute()] if given else usual_places(option)
    for place in places:
        if (place / MARKERS[option]).is_file():
            return place
    searched = ", ".join(str(place) for place in places if given or place.is_dir())
    sys.exit(f"{MARKERS[option]} is not under {searched}. Set -D{option}, or use ./dev, which installs it.")


def main() -> None:
    option, given, build = sys.argv[1:]
    entries = [given]
    if option == "older_nccl_dir" and given == "download":
        entries = [download(group, Path(build)) for group in ("older-nccl", "oldest-nccl")]
    elif option == "older_nccl_dir":
        entries = [entry for entry in given.split(os.pathsep) if entry]
    for entry in entries:
        print(find(option, entry))


if __name__ == "__main__":
    main()
