"""What stands behind one `laneway.torch.Group`, and the name by which operators find it."""

import contextlib
import itertools
import weakref
from dataclasses import dataclass

import torch
import torch.distributed as dist

from laneway import _binding
from laneway._communicator import connect, find_device
from laneway._library import Error
from laneway._messages import explainer
from laneway._signals import Watch
from laneway._streams import stream_finder
from laneway._tensors import allocator_finder

_explain = explainer(
    {
        "lanewayCreateGroup: ": "Group: ",
        "lanewaySetPlacement": "dispatch",
        "ncclEpGroupDestroy": "close",
        "ncclEpMaskClean": "readmit_ranks",
        "num_experts": "experts",
        "options.spare_slots": "spare_slots",
        "options.sum": "sum",
        "options.tables": "tables",
        "num_topk": "topk",
        "enable_mask": "masks",
        "max_dispatch_tokens_per_rank": "max_tokens",
        "max_recv_tokens_per_rank": "capacity",
        "max_token_bytes": "the size of hidden elements of dtype",
        "max_num_sms": "sms",
        "timeout_ns": "timeout",
        "dispatch_output_per_expert_alignment": "alignment",
        "topk_idx": "ids",
        "inputs.tokens": "the input",
        "dispatch_signal": "signal",
        "combine_signal": "signal",
        "the signal tensor": "signal.flags",
        "handle_mem": "received.routing",
        "must be destroyed": "must be closed",
        "destroyed its group": "closed its group",
    }
)

SUMS = {None: 0, "by_rank": _binding.SUM_BY_RANK, "invariant": _binding.SUM_INVARIANT}

# What 16 SMs write in the time that a launch costs the host.
_BYTES_IN_A_LAUNCH = 8 << 20


@dataclass(frozen=True)
class Shape:
    ranks: int
    rank: int
    experts: int
    tables: bool
    spare_slots: int
    sum: str | None
    topk: int
    max_tokens: int
    row_bytes: int
    low_latency: bool
    flat: bool
    packed: bool
    capacity: int | None  # rows beyond it are dropped
    alignment: int
    zeroes_unused_rows: bool
    column_major_scales: bool
    masks: bool
    stages_whole_batch: bool

    def experts_of(self, rank: int) -> range:
        """Return a rank's experts if they are dealt in order, where the first ranks take one more."""
        fewest, fuller_ranks = divmod(self.experts, self.ranks)
        start = rank * fewest + min(rank, fuller_ranks)
        return range(start, start + fewest + (rank < fuller_ranks))

    @property
    def slots(self) -> int:
        """This rank's. Without tables it has no use for an empty one."""
        return len(self.experts_of(0)) + self.spare_slots if self.tables else len(self.experts_of(self.rank))

    @property
    def has_blocks(self) -> bool:
        """Whether each slot has rows of its own for every token of every rank."""
        return self.low_latency and not self.packed

    @property
    def fixed_rows(self) -> int:
        """The rows of a dispatch that cannot wait for their count: the capacity, or enough for any routing."""
        local = self.slots
        per_token = local if self.has_blocks else min(self.topk, 1 if self.flat else local)
        return self.capacity or self.ranks * self.max_tokens * per_token + local * (self.alignment - 1)

    @property
    def has_few_unused_rows(self) -> bool:
        """Whether a dispatch zeroes just those sooner, on its few SMs, than a kernel of its own zeroes all rows."""
        even = self.max_tokens * (min(self.topk, self.ranks) if self.flat else self.topk)
        return 2 * self.fixed_rows <= 3 * even or self.fixed_rows * self.row_bytes <= _BYTES_IN_A_LAUNCH


class Connection:
    """A group and its own communicator. Making it is collective."""

    def __init__(self, members: dist.ProcessGroup, shape: Shape, sms: int, timeout_ns: int) -> None:
        self.shape, self.members = shape, weakref.ref(members)
        self.fixed_rows, self.slots = shape.fixed_rows, shape.slots
        self.dispatch_zeroes = shape.zeroes_unused_rows and shape.has_few_unused_rows
        self.followed_inputs: object = None
        """Those of the latest dispatch with a signal. A kernel that runs beside it must not get their memory."""
        self.device = find_device()
        self.stream, self.allocator = stream_finder(self.device), allocator_finder(self.device)
        self._communicator = connect(members, self.device, timeout_ns)
        with contextlib.ExitStack() as undo:
            undo.callback(_binding.disconnect, self._communicator)
            self.group = _binding.new_group(
                self._communicator,
                _explain,
                low_latency=shape.low_latency,
                experts=shape.experts,
                slots=shape.slots,
                tables=shape.tables,
                spare_slots=shape.spare_slots,
                sum=SUMS[shape.sum],
                topk=shape.topk,
                max_tokens=shape.max_tokens,
                row_bytes=shape.row_bytes,
                capacity=shape.capacity,
                sms=sms,
                timeout_ns=timeout_ns,
                masks=shape.masks,
                stage_whole_batch=shape.stages_whole_batch,
            )
            undo.callback(_binding.close, self.group)
            self.sms, self.watch = _binding.sms(self.group), Watch(*_binding.watch(self.group))
            self.is_one_team = _binding.team_size(self.group) == shape.ranks
            self.kind, self.routing_bytes = _binding.new_handle_kind(
                self.group,
                flat=shape.flat,
                topk=shape.topk,
                alignment=shape.alignment,
                max_tokens=0,
                packed=shape.packed,
            )
            routing = torch.empty(self.routing_bytes, dtype=torch.uint8, device=self.device)
            _binding.allocate_buffers(self.group, self.kind, routing=routing)
            self.close = undo.pop_all().close


_connections: dict[str, Connection] = {}
_numbers = itertools.count()


def register(connection: Connection) -> str:
    """Return its name. PyTorch caches compiled graphs on disk, so the name covers all that shapes a result."""
    shape = connection.shape
    sizes = (shape.fixed_rows, shape.slots, shape.topk, connection.routing_bytes)
    modes = (shape.low_latency, shape.flat, shape.packed, shape.column_major_scales)
    name = "_".join(map(str, (next(_numbers), *modes, *sizes)))
    _connections[name] = connection
    return name


def connection_of(group: str) -> Connection:
    try:
        return _connections[group]
    except KeyError:
        raise Error("the group is closed.") from None


def unregister(group: str) -> Connection | None:
    return _connections.pop(group, None)
