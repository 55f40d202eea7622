"""Putting Laneway in the place of other libraries."""

import ctypes
import os
import sys
from pathlib import Path

SITE = Path(__file__).parent / "site"


class Error(RuntimeError):
    """A call was refused, or a group has failed. The message names the cause."""


def library_path() -> Path:
    """Return the libnccl_ep.so of this package."""
    return Path(__file__).parent / "lib/libnccl_ep.so.0"


def activate() -> None:
    """Make this process use Laneway in place of NVIDIA's libnccl_ep.so and of DeepEP's `deep_ep`.

    Call it before importing `deep_ep`, `nccl.ep` or anything that uses them, such as a framework or Transformer Engine.
    It raises `Error` if another one has come first. Child processes get Laneway's `deep_ep` too.
    """

    def address(name: str | None) -> int | None:
        try:
            function = ctypes.CDLL(name, mode=os.RTLD_NOLOAD).ncclEpCreateGroup
        except (OSError, AttributeError):
            return None
        return ctypes.cast(function, ctypes.c_void_p).value

    def refuse(name: str) -> Error:
        return Error(
            f"another {name} is already loaded. Call laneway.activate() before importing what uses it, or "
            "start the program with `laneway run`."
        )

    own = str(library_path())
    # The process's first, and the first with the soname, which may have been loaded for one user alone.
    if {address(None), address(library_path().name)} - {None, address(own)}:
        raise refuse("libnccl_ep.so")
    if not getattr(sys.modules.get("deep_ep"), "IS_LANEWAY", "deep_ep" not in sys.modules):
        raise refuse("deep_ep")
    ctypes.CDLL(own, mode=ctypes.RTLD_GLOBAL)
    # Transformer Engine opens the library by its path, and looks in this folder's lib/ first.
    os.environ["NCCL_EP_HOME"] = str(library_path().parents[1])
    site = str(SITE)
    sys.path[:] = [site, *(entry for entry in sys.path if entry != site)]
    inherited = os.environ.get("PYTHONPATH", "")
    if inherited.split(os.pathsep)[0] != site:
        os.environ["PYTHONPATH"] = site + (inherited and os.pathsep + inherited)
