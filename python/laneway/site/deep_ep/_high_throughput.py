"""New routings in high throughput, for V1's normal mode and for V2."""

from typing import NamedTuple

import torch
from laneway import Error, _binding
from laneway._streams import is_capturing
from laneway._tensors import dense
from torch import Tensor

from deep_ep._arguments import Batch
from deep_ep._call import Call, Order
from deep_ep._handle import Dispatched, EPHandle, deliver
from deep_ep._transport import FEWEST_ROUTING_TOKENS, Group, Shape, Transport


class Request(NamedTuple):
    """What a new routing is to be like."""

    alignment: int
    sms: int
    expanded: bool = False
    max_tokens: int | None = None
    """With this, nothing waits for the count, and the outputs have room for any routing of such batches."""

    def most_rows(self, group: Group, tokens: int) -> int:
        """Return the rows that hold any routing of that many tokens of all ranks."""
        if not self.expanded:
            return tokens
        rows = tokens * min(group.shape.topk, group.local_experts) + group.local_experts * (self.alignment - 1)
        return rows + -rows % self.alignment


def route_once(
    call: Call, transport: Transport, group: Group, ids: Tensor, request: Request, max_tokens: int
) -> EPHandle:
    """Unless the request has `max_tokens`, the routing leaves its counters in `group.counters`."""
    kind, size = _binding.new_handle_kind(
        group.made, flat=not request.expanded, topk=group.shape.topk, alignment=request.alignment, max_tokens=max_tokens
    )
    new = transport.allocator()
    routing = new((size,), (1,), torch.uint8)
    expert_ends, rank_ends = new((group.local_experts,), (1,), torch.int32), new((transport.ranks,), (1,), torch.int32)
    longest, total, counts = group.counters.tensor_split((1, 2)) if request.max_tokens is None else (None,) * 3
    call.launch(
        _binding.route, group, kind, routing=routing, ids=ids,
        longest_batch=longest, total=total, counts=counts, expert_ends=expert_ends, rank_ends=rank_ends,
    )  # fmt: skip
    return EPHandle(
        [], request.alignment, request.expanded, group.shape.experts, group.sms,
        transport, group.shape, kind, routing, transport.current_stream(), expert_ends, rank_ends,
        ids.shape[0], max_tokens, request.most_rows(group, transport.ranks * max_tokens),
    )  # fmt: skip


def route_and_wait(
    call: Call, transport: Transport, shape: Shape, row_bytes: int, ids: Tensor, request: Request
) -> EPHandle:
    """A handle must hold the longest batch of any rank, which only the routing finds out.

    So it is sized like the last, and routed again if that was too small or far too large. All ranks decide alike.
    """
    if is_capturing(transport.device):
        raise Error("a dispatch that waits for its counts cannot be captured. Use do_cpu_sync=False, or low latency.")
    while True:
        group = transport.group_for(shape, row_bytes, transport.routing_tokens, request.sms)
        room = transport.max_tokens or transport.routing_tokens
        handle = route_once(call, transport, group, ids, request, room)
        _binding.wait(group.made, call.stream)
        _binding.check(group.made)
        longest, handle._rows, *counts = group.counters.tolist()
        fitting = max(1 << max(longest - 1, 0).bit_length(), FEWEST_ROUTING_TOKENS)
        if longest <= room and (transport.max_tokens or room <= 2 * fitting):
            handle.num_recv_tokens_per_expert_list = [rows + -rows % request.alignment for rows in counts]
            return handle
        if transport.max_tokens:
            raise Error(f"a rank has {longest} tokens, but the buffer's num_max_tokens_per_rank is {room}.")
        transport.routing_tokens = fitting


def dispatch(
    transport: Transport, batch: Batch, request: Request, order: Order, column_major: bool = False
) -> Dispatched:
    payload, ids, topk_weights, shape = batch
    with order.call(transport, (*payload, ids, topk_weights)) as call:
        if request.max_tokens is None:
            handle = route_and_wait(call, transport, shape, payload.row_bytes, dense(ids), request)
        else:
            group = transport.group_for(shape, payload.row_bytes, request.max_tokens, request.sms)
            handle = route_once(call, transport, group, dense(ids), request, request.max_tokens)
        # The ids travel with the weights.
        needs_weights = topk_weights is None and not request.expanded
        weights = torch.zeros_like(ids, dtype=torch.float32) if needs_weights else topk_weights
        rows, row_ids, row_weights = deliver(call, handle, payload, weights, column_major)
    return Dispatched(rows, row_ids, None if needs_weights else row_weights, handle, call.event)
