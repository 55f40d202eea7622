"""Copying slots between ranks over a process group, in pieces that bound the memory."""

import math
from collections import Counter
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from laneway._tables import Copy

# No rank sends or receives more in one step.
_BUFFER_BYTES = 32 << 20

Piece = tuple[slice, ...]


def _pieces(sizes: tuple[int, ...], elements: int) -> Iterator[Piece]:
    """Cut a slot of these sizes into blocks of at most that many elements, whatever its strides."""
    if math.prod(sizes) <= elements:
        yield ()
        return
    step = max(elements // math.prod(sizes[1:]), 1)
    for start in range(0, sizes[0], step):
        for rest in _pieces(sizes[1:], elements):
            yield slice(start, start + step), *rest


def _carrier(members: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Return where the process group wants its tensors."""
    known = any(own.type == device.type for own in members._device_types)
    return device if known and members._get_backend(device).name() != "gloo" else torch.device("cpu")


class Exchange:
    """Collective: all ranks have the same copies, and pass tensors of the same shapes, with the slots first."""

    def __init__(self, members: dist.ProcessGroup, device: torch.device, copies: list[Copy]) -> None:
        self._members, self._carrier, rank = members, _carrier(members, device), members.rank()
        self._sent = sorted((copy for copy in copies if copy.source.rank == rank), key=lambda copy: copy.target.rank)
        self._got = sorted((copy for copy in copies if copy.target.rank == rank), key=lambda copy: copy.source.rank)
        ends = Counter((side, slot.rank) for copy in copies for side, slot in enumerate(copy))
        self._most_copies = max(ends.values(), default=0)

    def copy(self, source: Tensor, target: Tensor) -> None:
        """The two may be one tensor, since each piece is read from all slots before it is written to any."""
        for piece, arrivals in self._steps(source):
            for number, arrived in arrivals:
                target[number][piece].copy_(arrived)

    def add(self, tensor: Tensor) -> None:
        """Add to each target its sources in the order of their ranks, in at least FP32, and round once."""
        wide = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        for piece, arrivals in self._steps(tensor):
            sums = {number: tensor[number][piece].to(wide) for number in dict(arrivals)}
            for number, arrived in arrivals:
                sums[number] += arrived.to(tensor.device)
            for number, total in sums.items():
                tensor[number][piece].copy_(total)

    def _steps(self, tensor: Tensor) -> Iterator[tuple[Piece, list[tuple[int, Tensor]]]]:
        """Yield each piece, with what has arrived of it for this rank's slots."""
        if self._most_copies == 0 or tensor.numel() == 0:
            return
        ranks = range(self._members.size())
        to_each = [sum(copy.target.rank == rank for copy in self._sent) for rank in ranks]
        from_each = [sum(copy.source.rank == rank for copy in self._got) for rank in ranks]
        for piece in _pieces(tensor.shape[1:], max(_BUFFER_BYTES // (self._most_copies * tensor.element_size()), 1)):
            block = tensor[0][piece]
            # Backends differ in the dtypes that they take, but all take bytes.
            outgoing, incoming = (
                torch.empty((len(copies), block.nbytes), dtype=torch.uint8, device=self._carrier)
                for copies in (self._sent, self._got)
            )
            for copy, row in zip(self._sent, outgoing, strict=True):
                row.view(block.dtype).view(block.shape).copy_(tensor[copy.source.number][piece])
            dist.all_to_all_single(incoming, outgoing, from_each, to_each, group=self._members)
            arrived = (row.view(block.dtype).view(block.shape) for row in incoming)
            yield piece, list(zip((copy.target.number for copy in self._got), arrived, strict=True))
