"""Routing, dispatch and combine for V1's normal mode and for V2."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from laneway import Error, _binding
from laneway._checks import TOKEN_DTYPES, require_tensor, require_whole_vectors
from laneway._communicator import count
from laneway._streams import device_module, is_capturing, lend
from laneway._tensors import dense, new_matrix
from torch import Tensor

from deep_ep._arguments import Payload, Rows, require_ids, require_weights
from deep_ep._call import Call, Order
from deep_ep._transport import FEWEST_ROUTING_TOKENS, Group, Shape, Transport
from deep_ep.utils import EventOverlap


class Request(NamedTuple):
    """What a new routing is to be like."""

    experts: int
    alignment: int
    sms: int
    expanded: bool = False
    max_tokens: int | None = None
    """With this, nothing waits for the count, and the outputs have room for any routing of such batches."""


@dataclass(eq=False)
class EPHandle:
    """One routing. It serves any number of calls, with any buffer of the same ranks."""

    num_recv_tokens_per_expert_list: list[int]
    """Each local expert's rows, rounded up to the alignment. Empty unless the dispatch waited for them."""
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    """[R], int32: the running sum of the tokens that came from each rank."""
    expert_alignment: int
    do_expand: bool
    num_experts: int
    num_sms: int
    _transport: Transport
    _shape: Shape
    _kind: _binding.HandleKind
    _routing: Tensor
    _stream: int  # on which the routing was allocated
    _expert_ends: Tensor
    _tokens: int
    _max_tokens: int
    _rows: int

    @property
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        """[L], int32. Expanded: the row after each expert's last. Else the running sum of the aligned counts."""
        if self.do_expand or self.expert_alignment == 1:
            return self._expert_ends
        counts = self._expert_ends.diff(prepend=self._expert_ends.new_zeros(1))
        return (counts + -counts % self.expert_alignment).cumsum(0, dtype=torch.int32)

    def group_for(self, row_bytes: int, call: Call) -> Group:
        """Also keeps the routing from the allocator until the call has used it."""
        if call.stream != self._stream:
            lend((self._routing,), device_module().current_stream())
        return self._transport.group_for(self._shape, row_bytes, self._max_tokens, self.num_sms)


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
    local, alignment = group.local_experts, request.alignment
    rows = transport.ranks * max_tokens
    if request.expanded:
        rows = rows * min(group.shape.topk, local) + local * (alignment - 1)
        rows += -rows % alignment
    return EPHandle(
        [], rank_ends, alignment, request.expanded, request.experts, group.sms,
        transport, group.shape, kind, routing, transport.current_stream(), expert_ends,
        ids.shape[0], max_tokens, rows,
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


class Dispatched(NamedTuple):
    rows: Rows
    ids: Tensor | None
    weights: Tensor | None
    handle: EPHandle
    event: EventOverlap


def deliver(
    call: Call, handle: EPHandle, payload: Payload, weights: Tensor | None, column_major: bool
) -> tuple[Rows, Tensor | None, Tensor | None]:
    """Return the rows, their ids and their weights. Without `weights` only the rows move."""
    tokens, scales, rows = payload.tokens, payload.scales, handle._rows
    group = handle.group_for(payload.row_bytes, call)
    new, topk = handle._transport.allocator(), group.shape.topk
    received = new_matrix(new, rows, tokens.shape[1], tokens.dtype)
    row_scales = row_ids = row_weights = None
    if scales is not None:
        row_scales = new_matrix(new, rows, scales.shape[1], scales.dtype, column_major)
    if weights is not None:
        weights = dense(weights)
        row_weights = (
            new((rows,), (1,), torch.float32) if handle.do_expand else new_matrix(new, rows, topk, torch.float32)
        )
        row_ids = None if handle.do_expand else new_matrix(new, rows, topk, torch.int64)
    call.launch(
        _binding.dispatch, group, handle._kind, routing=handle._routing,
        tokens=dense(tokens), scales=scales, weights=weights,
        rows=received, row_scales=row_scales, row_ids=row_ids, row_weights=row_weights,
        skip_padding=True, backward=weights is None,
    )  # fmt: skip
    return received if row_scales is None else (received, row_scales), row_ids, row_weights


def dispatch(
    transport: Transport, x: Rows, topk_idx: object, topk_weights: Tensor | None,
    request: Request, order: Order, column_major: bool = False,
) -> Dispatched:  # fmt: skip
    payload = Payload.of(x, transport.device)
    ids = require_ids(topk_idx, payload.tokens)
    if topk_weights is not None:
        require_weights(topk_weights, ids.shape, transport.device)
    count("expert_alignment", request.alignment)
    shape = Shape(count("num_experts", request.experts), count("the number of columns of topk_idx", ids.shape[1]))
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


def require_handle(handle: object) -> EPHandle:
    if not isinstance(handle, EPHandle):
        raise Error(f"handle is {type(handle).__name__}, but must be what dispatch has returned.")
    return handle


def redispatch(
    x: Rows, handle: EPHandle, topk_weights: Tensor | None, order: Order, column_major: bool = False
) -> Dispatched:
    transport = require_handle(handle)._transport
    payload = Payload.of(x, transport.device)
    if len(payload.tokens) != handle._tokens:
        raise Error(f"x has {len(payload.tokens)} rows, but the handle's batch has {handle._tokens}.")
    if topk_weights is not None:
        require_weights(topk_weights, (handle._tokens, handle._shape.topk), transport.device)
    with order.call(transport, (*payload, topk_weights)) as call:
        delivered = deliver(call, handle, payload, topk_weights, column_major)
    return Dispatched(*delivered, handle, call.event)


def combine(
    x: Tensor, handle: EPHandle, topk_weights: Tensor | None, order: Order
) -> tuple[Tensor, Tensor | None, EventOverlap]:
    transport, topk = require_handle(handle)._transport, handle._shape.topk
    rows, hidden = require_tensor("x", x, transport.device, TOKEN_DTYPES).shape
    require_whole_vectors("x", hidden * x.element_size())
    # Without a count on the host, the kernel checks that x has every row that came.
    if handle.num_recv_tokens_per_expert_list and rows < handle._rows:
        raise Error(f"x has {rows} rows, but the handle's dispatch received {handle._rows}.")
    if topk_weights is not None:
        require_weights(topk_weights, (rows,) if handle.do_expand else (rows, topk), transport.device)
    with order.call(transport, (x, topk_weights)) as call:
        group = handle.group_for(hidden * x.element_size(), call)
        sums = new_matrix(transport.allocator(), handle._tokens, hidden, x.dtype)
        weights = None if topk_weights is None else topk_weights.new_empty((handle._tokens, topk))
        call.launch(
            _binding.combine, group, handle._kind, routing=handle._routing,
            rows=dense(x), row_weights=None if topk_weights is None else dense(topk_weights),
            sums=sums, weights=weights, backward=weights is not None,
        )  # fmt: skip
    return sums, weights, call.event
