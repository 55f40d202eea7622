"""Laneway moves mixture-of-experts tokens between GPUs. `laneway.torch` offers it to PyTorch."""

import contextlib
from importlib import metadata

from laneway._library import Error, activate, library_path

__all__ = ["Error", "activate", "library_path"]

# Only pip records a version.
with contextlib.suppress(metadata.PackageNotFoundError):
    __version__ = metadata.version("laneway")
