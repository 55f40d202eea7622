"""Bringing the ranks of a process group together, on an NCCL communicator of their own."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from laneway import _binding
from laneway._library import Error

USUAL_TIMEOUT_NS = 30 * 60 * 10**9
SHORTEST_CONNECTING_NS = 120 * 10**9  # NCCL may take a minute over a large communicator
LONGEST_TIMEOUT_NS = 2**62
LARGEST = 2**31 - 1

Result = TypeVar("Result")


def count(name: str, value: object, least: int = 1) -> int:
    """Return the value, if the C interface can take it as a count."""
    if not isinstance(value, int) or not least <= value <= LARGEST:
        raise Error(f"{name} is {value!r}, but it must be a whole number from {least} to {LARGEST}.")
    return value


def members_of(process_group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if process_group is None and not dist.is_initialized():
        raise Error("there is no process group. Call torch.distributed.init_process_group first.")
    members = process_group or dist.group.WORLD
    if not isinstance(members, dist.ProcessGroup):
        raise Error("this rank is not in the process group.")
    return members


def find_device() -> torch.device:
    """Return where tensors must be, once all that the library needs has loaded."""
    if not _binding.emulated() and not torch.cuda.is_available():
        raise Error("PyTorch finds no GPU. To run on the CPU, start the program with `laneway run --emulate --`.")
    _binding.check_libraries()
    return torch.device("cpu") if _binding.emulated() else torch.device("cuda", torch.cuda.current_device())


def on_all_ranks(members: dist.ProcessGroup, step: Callable[[], Result]) -> list[Result]:
    """Return what `step` gives on each rank. If it raises `Error` on any, this does on all."""
    own: Result | Error
    try:
        own = step()
    except Error as error:
        own = error
    outcomes = [own] * members.size()
    dist.all_gather_object(outcomes, own, group=members)
    if isinstance(own, Error):
        raise own
    results = []
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, Error):
            raise Error(f"on rank {rank}, {outcome}")
        results.append(outcome)
    return results


def connect(members: dist.ProcessGroup, device: torch.device, timeout_ns: int) -> _binding.Communicator:
    """Collective. The process group only carries the communicator's id."""
    limit = max(timeout_ns or USUAL_TIMEOUT_NS, SHORTEST_CONNECTING_NS)
    communicator = _binding.new_communicator(device=device.index or 0, timeout_ns=limit)
    ids = on_all_ranks(members, lambda: _binding.make_id(communicator) if members.rank() == 0 else b"")
    _binding.connect(communicator, ids[0], ranks=members.size(), rank=members.rank())
    return communicator
