"""Finding and loading the shared library."""

import ctypes
import functools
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


def check(result: int) -> None:
    if result != 0:
        raise Error(library().lanewayGetLastError().decode(errors="replace"))


def activate() -> None:
    """Make this process use Laneway in place of NVIDIA's libnccl_ep.so.

    Call it before `import nccl.ep`, or before loading anything else that uses that library. It raises `Error` if
    another one has come first.
    """

    def address(scope: ctypes.CDLL) -> int | None:
        function = getattr(scope, "ncclEpCreateGroup", None)
        return function and ctypes.cast(function, ctypes.c_void_p).value

    if address(ctypes.CDLL(None)) not in (None, address(library())):
        raise Error(
            "another libnccl_ep.so is already loaded. Call laneway.activate() before importing what uses it, or "
            "start the program with `laneway run`."
        )
    ctypes.CDLL(str(library_path()), mode=ctypes.RTLD_GLOBAL)
