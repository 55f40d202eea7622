"""V2's decoding, an expanded dispatch of a small batch without a wait, in the packed layout of low latency."""

from dataclasses import dataclass

import torch
from laneway import Error, _binding
from laneway._streams import device_module, is_capturing, lend
from torch import Tensor

from deep_ep._arguments import Batch
from deep_ep._buffer import USUAL_SMS
from deep_ep._call import Call, Order
from deep_ep._handle import Dispatched, EPHandle, Route, deliver
from deep_ep._high_throughput import Request, route_once
from deep_ep._transport import Group, Shape, Transport

_MOST_TOKENS = 256
_MOST_BUFFER_BYTES = 512 << 20


def most_tokens(ranks: int, topk: int, row_bytes: int) -> int:
    """Return the longest batch that counts as decoding. A group's buffers hold 4 max(R, K) rows for each token."""
    return min(_MOST_TOKENS, _MOST_BUFFER_BYTES // (4 * max(ranks, topk) * row_bytes))


def prepared_group(transport: Transport, shape: Shape, row_bytes: int, limit: int, sms: int) -> Group:
    """Collective. The ranks must have agreed on the transport's `max_tokens`."""
    room = min(limit, transport.max_tokens or limit)
    group = transport.group_for(shape._replace(low_latency_tokens=room), row_bytes, room, sms)
    kind, size = group.packed_kind(1)
    _binding.allocate_buffers(group.made, kind, routing=torch.empty(size, dtype=torch.uint8, device=transport.device))
    return group


def group_for(transport: Transport, shape: Shape, row_bytes: int, max_tokens: int, sms: int) -> Group | None:
    """Return the one group that serves all small batches of such rows, or None if the call is to use high throughput.

    That depends only on arguments that all ranks have in common, and never on a rank's own batch.
    """
    limit = most_tokens(transport.ranks, shape.topk, row_bytes)
    if max_tokens > limit:
        return None
    if (shape, row_bytes) not in transport.decoding_groups:
        # Any one dispatch prepares a buffer for the graphs of its shape. So this one also makes the group of the other
        # modes, and if one of those has come before a capture, its group must do.
        transport.group_for(shape, row_bytes, max_tokens, sms or USUAL_SMS)
        made = None if is_capturing(transport.device) else prepared_group(transport, shape, row_bytes, limit, sms)
        transport.decoding_groups[shape, row_bytes] = made
    group = transport.decoding_groups[shape, row_bytes]
    return group if group is not None and max_tokens <= group.max_tokens else None


@dataclass(eq=False)
class DecodingHandle(EPHandle):
    """Its routing serves only the group that made it, and each dispatch routes anew. So it keeps a copy of the ids."""

    _group: Group
    _ids: Tensor
    _is_summed: bool
    """If not, `_rank_ends` has each rank's own tokens. Few callers read their sum, which takes a kernel."""

    @property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        return self._rank_ends if self._is_summed else self._rank_ends.cumsum(0, dtype=torch.int32)

    def route_for(self, row_bytes: int, call: Call) -> Route:
        transport = self._transport
        transport.require_open()
        if call.stream != self._stream:
            lend((self._routing, self._ids), device_module().current_stream())
        if row_bytes <= self._group.row_bytes:
            return self._group, self._kind, self._routing, self._ids
        # High throughput puts the rows in the same places.
        group = transport.group_for(self._shape, row_bytes, self._max_tokens, self.num_sms)
        request = Request(self.expert_alignment, self.num_sms, True, self._max_tokens)
        return route_once(call, transport, group, self._ids, request, self._max_tokens).route_for(row_bytes, call)


def dispatch(
    transport: Transport, group: Group, batch: Batch, request: Request, order: Order, column_major: bool
) -> Dispatched:
    payload, ids, weights, shape = batch
    tokens, max_tokens = ids.shape[0], request.max_tokens or 0
    if tokens > max_tokens:
        raise Error(f"x has {tokens} rows, but num_max_tokens_per_rank is {max_tokens}.")
    kind, size = group.packed_kind(request.alignment)
    with order.call(transport, (*payload, ids, weights)) as call:
        new = transport.allocator()
        routing = new((size,), (1,), torch.uint8)
        expert_ends, from_ranks = (
            new((group.local_experts,), (1,), torch.int32),
            new((transport.ranks,), (1,), torch.int32),
        )
        handle = DecodingHandle(
            [], request.alignment, True, shape.experts, group.sms,
            transport, shape, kind, routing, transport.current_stream(), expert_ends, from_ranks,
            tokens, max_tokens, request.most_rows(group, transport.ranks * max_tokens),
            group, ids.clone(memory_format=torch.contiguous_format), order.asynchronous,
        )  # fmt: skip
        delivered = deliver(call, handle, payload, weights, column_major, expert_ends, from_ranks)
        if order.asynchronous:
            # The caller may take the attribute before it waits for the event.
            with device_module().stream(transport.side_stream):
                from_ranks.cumsum_(0)
    return Dispatched(*delivered, handle, call.event)
