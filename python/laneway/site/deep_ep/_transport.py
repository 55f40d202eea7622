"""What stands behind a buffer: a communicator, a stream, and a group for each shape that its calls have had."""

import contextlib
import weakref
from typing import NamedTuple

import torch
import torch.distributed as dist
from laneway import Error, _binding
from laneway._communicator import connect, count, find_device, on_all_ranks
from laneway._messages import explainer
from laneway._streams import is_capturing, new_side_stream, stream_finder
from laneway._tensors import allocator_finder

FEWEST_ROUTING_TOKENS = 64
# A group takes 24 bytes for each of its tokens, columns and teams. One for the library's limit is seldom needed.
GROUP_TOKENS = (1 << 14, 1 << 16, 1 << 18)

_explain = explainer(
    {
        "ncclEpGroupDestroy": "destroy",
        "ncclEpMaskClean": "low_latency_clean_mask_buffer",
        "max_dispatch_tokens_per_rank": "the buffer's most tokens for a rank",
        "options.max_tokens": "num_max_tokens_per_rank",
        "the handle's max_tokens": "num_max_tokens_per_rank",
        "a handle whose max_tokens": "a call whose num_max_tokens_per_rank",
        "max_token_bytes": "the size of a dispatched row",
        "dispatch_output_per_expert_alignment": "expert_alignment",
        "inputs.tokens": "x",
        "handle_mem": "the handle",
        "destroyed its group": "destroyed its buffer",
    }
)


def experts_per_rank(num_experts: int, ranks: int) -> int:
    """The library would deal uneven experts, but DeepEP's callers take every rank to have equally many."""
    if count("num_experts", num_experts) % ranks != 0:
        raise Error(f"num_experts is {num_experts}, which {ranks} ranks cannot share evenly.")
    return num_experts // ranks


class Shape(NamedTuple):
    """All ranks pass the same, so they all need a new group in the same call."""

    experts: int
    topk: int
    low_latency_tokens: int = 0  # 0 in high throughput


class Group:
    def __init__(self, transport: "Transport", shape: Shape, row_bytes: int, max_tokens: int, sms: int) -> None:
        self.shape, self.row_bytes, self.max_tokens = shape, row_bytes, max_tokens
        self.local_experts = experts_per_rank(shape.experts, transport.ranks)
        self.made = _binding.new_group(
            transport.connect(),
            _explain,
            low_latency=shape.low_latency_tokens != 0,
            experts=shape.experts,
            slots=self.local_experts,
            topk=shape.topk,
            max_tokens=max_tokens,
            row_bytes=count("the size of a row in bytes", row_bytes),
            capacity=None,
            sms=count("num_sms", sms, least=0),
            timeout_ns=transport.timeout_ns,
            masks=transport.masks,
        )
        self.sms: int = _binding.sms(self.made)
        # The host reads these: the longest batch, the total of rows, and each expert's count.
        self.counters = torch.empty(
            2 + self.local_experts, dtype=torch.int32, device="cpu", pin_memory=transport.device.type == "cuda"
        )
        self._packed_kinds: dict[int, tuple[_binding.HandleKind, int]] = {}

    def packed_kind(self, alignment: int) -> tuple[_binding.HandleKind, int]:
        """In low latency: return that kind of handle, with the bytes of its routings."""
        if alignment not in self._packed_kinds:
            self._packed_kinds[alignment] = _binding.new_handle_kind(
                self.made, flat=False, topk=self.shape.topk, alignment=alignment, max_tokens=0, packed=True
            )
        return self._packed_kinds[alignment]


class Transport:
    """Making it is local. It is closed when nothing refers to it."""

    def __init__(
        self, members: dist.ProcessGroup, max_tokens: int = 0, timeout_ns: int = 0, masks: bool = False
    ) -> None:
        """Without `max_tokens`, high throughput grows with the batches."""
        self._members = weakref.ref(members)
        self.ranks, self.max_tokens, self.timeout_ns, self.masks = members.size(), max_tokens, timeout_ns, masks
        self.device = find_device()
        self.current_stream, self.allocator = stream_finder(self.device), allocator_finder(self.device)
        self.side_stream = new_side_stream()
        self.groups: dict[Shape, list[Group]] = {}
        self.decoding_groups: dict[tuple[Shape, int], Group | None] = {}
        """By shape and bytes of a row. With None, V2 decodes them in high throughput."""
        self.routing_tokens = FEWEST_ROUTING_TOKENS
        """The longest batch that the next handle has room for, if it can be routed again. All ranks have the same."""
        self._communicator: _binding.Communicator | None = None
        self._to_close = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._to_close.close)
        # The end of the process frees all, and need not wait for a kernel whose peer is gone.
        self.close.atexit = False  # type: ignore[misc]

    def connect(self) -> _binding.Communicator:
        """Collective the first time, which is the only use of the process group."""
        if self._communicator is None:
            if (members := self._members()) is None:
                raise Error("the buffer's process group has been destroyed.")
            self.max_tokens = max(on_all_ranks(members, lambda: self.max_tokens))
            self._communicator = connect(members, self.device, self.timeout_ns)
            self._to_close.callback(_binding.disconnect, self._communicator)
        return self._communicator

    def group_for(self, shape: Shape, row_bytes: int, tokens: int, sms: int) -> Group:
        """Collective if it is new. Older groups stay, since graphs may use them."""
        self.require_open()
        known = self.groups.get(shape, [])
        for group in known:
            if group.row_bytes >= row_bytes and (group.max_tokens >= tokens or self.max_tokens):
                return group
        if is_capturing(self.device):
            raise Error("a buffer's first call of each shape allocates, so make one before capturing a graph.")
        self.connect()
        roomy = next((step for step in GROUP_TOKENS if step >= tokens), tokens)
        max_tokens = shape.low_latency_tokens or self.max_tokens or roomy
        group = Group(self, shape, row_bytes, max_tokens, known[0].sms if known else sms)
        self._to_close.callback(_binding.close, group.made)
        self.groups[shape] = [*known, group]
        return group

    def require_open(self) -> None:
        if not self.close.alive:
            raise Error("the buffer has been destroyed.")

    def is_usable(self) -> bool:
        try:
            for groups in self.groups.values():
                for group in groups:
                    _binding.check(group.made)
        except Error:
            return False
        return self.close.alive
