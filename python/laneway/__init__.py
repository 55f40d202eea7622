"""Laneway moves mixture-of-experts tokens between GPUs. `laneway.torch` offers it to PyTorch."""

from importlib.metadata import version

from laneway._library import Error, activate, library_path

__all__ = ["Error", "activate", "library_path"]
__version__ = version("laneway")
