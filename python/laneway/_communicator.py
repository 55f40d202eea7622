"""A group's own NCCL communicator, whose making and freeing end by a deadline."""

import ctypes
import threading
from collections.abc import Callable
from ctypes import byref, c_void_p
from typing import TypeVar

import torch.distributed as dist

from laneway._library import Error

IN_PROGRESS = 7  # a non-blocking communicator is not ready yet, which the library waits for

Result = TypeVar("Result")


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


def shared_library(probe: str, name: str) -> ctypes.CDLL:
    """Return the copy that Laneway uses, once it has loaded it."""
    process = ctypes.CDLL(None)
    return process if hasattr(process, probe) else ctypes.CDLL(name)


def on_all_ranks(members: dist.ProcessGroup, step: Callable[[], Result]) -> list[Result]:
    """Return what `step` gives on each rank. If it raises `Error` on any, this does on all."""
    own: Result | Error
    try:
        own = step()
    except Error as error:
        own = error
    outcomes = [own] * dist.get_world_size(members)
    dist.all_gather_object(outcomes, own, group=members)
    if isinstance(own, Error):
        raise own
    results = []
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, Error):
            raise Error(f"on rank {rank}, {outcome}")
        results.append(outcome)
    return results


class Communicator:
    def __init__(self, members: dist.ProcessGroup, device: int, timeout_s: float) -> None:
        """Collective."""
        self.driver = shared_library("cuInit", "libcuda.so.1")
        self._nccl = shared_library("ncclGetVersion", "libnccl.so.2")
        self._nccl.ncclGetErrorString.restype = ctypes.c_char_p
        self._timeout_s = min(timeout_s, threading.TIMEOUT_MAX)
        self._context, self.pointer = c_void_p(), c_void_p()
        self.driver.cuDevicePrimaryCtxRetain(byref(self._context), device)
        self.make_current()
        rank, ranks = dist.get_rank(members), dist.get_world_size(members)

        def make_id() -> bytes:
            own = UniqueId()
            if rank == 0:
                self._run("create", lambda: self._nccl.ncclGetUniqueId(byref(own)))
            return bytes(own)

        shared = UniqueId.from_buffer_copy(on_all_ranks(members, make_id)[0])
        self._run("create", lambda: self._nccl.ncclCommInitRank(byref(self.pointer), ranks, shared, rank))

    def make_current(self) -> None:
        self.driver.cuCtxSetCurrent(self._context)

    def close(self) -> None:
        """Wait for no other rank. ncclCommDestroy would, and in vain for one that has failed or died."""
        self._run("free", lambda: self._nccl.ncclCommAbort(self.pointer))

    def _run(self, verb: str, call: Callable[[], int]) -> None:
        """A call that does not return stays on its thread, which keeps alive all that it uses."""
        results: list[int] = []

        def work() -> None:
            self.make_current()
            results.append(call())

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        thread.join(self._timeout_s)
        if not results:
            raise Error(f"cannot {verb} the communicator: NCCL waited {self._timeout_s:g} s, so a rank has stopped.")
        if results[0] not in (0, IN_PROGRESS):
            cause = self._nccl.ncclGetErrorString(results[0]).decode()
            raise Error(f"cannot {verb} the communicator: {cause}. NCCL_DEBUG=WARN shows why.")
