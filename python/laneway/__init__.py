"""Laneway moves mixture-of-experts tokens between GPUs. `laneway.torch` offers it to PyTorch."""

import contextlib
from importlib import metadata

from laneway._library import Error, activate, library_path

__all__ = ["Error", "activate", "library_path"]

# `./dev llm-server` uses the package without installing it.
with contextlib.suppress(metadata.PackageNotFoundError):
    __version__ = metadata.version("laneway")
