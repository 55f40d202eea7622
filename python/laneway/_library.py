"""Finding and loading the shared library."""

import ctypes
import functools
import os
from pathlib import Path


class Error(RuntimeError):
    """A call was refused, or a group has failed. The message names the cause."""


def library_path() -> Path:
    """Return the libnccl_ep.so of this package."""
    return Path(__file__).parent / "lib/libnccl_ep.so.0"


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(library_path()))
    loaded.lanewayGetLastError.restype = ctypes.c_char_p
    return loaded


def activate() -> None:
    """Make this process use Laneway in place of NVIDIA's libnccl_ep.so.

    Call it before `import nccl.ep`, or before loading anything else that uses that library, such as Transformer Engine.
    It raises `Error` if another one has come first.
    """

    def address(name: str | None) -> int | None:
        try:
            function = ctypes.CDLL(name, mode=os.RTLD_NOLOAD).ncclEpCreateGroup
        except (OSError, AttributeError):
            return None
        return ctypes.cast(function, ctypes.c_void_p).value

    own = str(library_path())
    # The process's first, and the first with the soname, which may have been loaded for one user alone.
    if {address(None), address(library_path().name)} - {None, address(own)}:
        raise Error(
            "another libnccl_ep.so is already loaded. Call laneway.activate() before importing what uses it, or "
            "start the program with `laneway run`."
        )
    ctypes.CDLL(own, mode=ctypes.RTLD_GLOBAL)
    # Transformer Engine opens the library by its path, and looks in this folder's lib/ first.
    os.environ["NCCL_EP_HOME"] = str(library_path().parents[1])
