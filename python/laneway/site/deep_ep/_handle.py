"""The handle of V1's normal mode and of V2, and the calls that follow its routing."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from laneway import Error, _binding
from laneway._checks import TOKEN_DTYPES, require_tensor, require_whole_vectors
from laneway._streams import device_module, lend
from laneway._tensors import dense, new_matrix
from torch import Tensor

from deep_ep._arguments import Payload, Rows, require_weights
from deep_ep._call import Call, Order
from deep_ep._transport import Group, Shape, Transport
from deep_ep.utils import EventOverlap

Route = tuple[Group, _binding.HandleKind, Tensor, Tensor | None]
"""What a call is made with: a group, a kind of handle, its routing, and in low latency the ids."""


@dataclass(eq=False)
class EPHandle:
    """One routing. It serves any number of calls, with any buffer of the same ranks."""

    num_recv_tokens_per_expert_list: list[int]
    """Each local expert's rows, rounded up to the alignment. Empty unless the dispatch waited for them."""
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
    _rank_ends: Tensor
    _tokens: int
    _max_tokens: int
    _rows: int

    @property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        """[R], int32: the running sum of the tokens that came from each rank."""
        return self._rank_ends

    @property
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        """[L], int32. Expanded: the row after each expert's last. Else the running sum of the aligned counts."""
        if self.do_expand or self.expert_alignment == 1:
            return self._expert_ends
        counts = self._expert_ends.diff(prepend=self._expert_ends.new_zeros(1))
        return (counts + -counts % self.expert_alignment).cumsum(0, dtype=torch.int32)

    def route_for(self, row_bytes: int, call: Call) -> Route:
        """Also keeps the routing from the allocator until the call has used it."""
        if call.stream != self._stream:
            lend((self._routing,), device_module().current_stream())
        group = self._transport.group_for(self._shape, row_bytes, self._max_tokens, self.num_sms)
        return group, self._kind, self._routing, None


class Dispatched(NamedTuple):
    rows: Rows
    ids: Tensor | None
    weights: Tensor | None
    handle: EPHandle
    event: EventOverlap


def deliver(
    call: Call, handle: EPHandle, payload: Payload, weights: Tensor | None, column_major: bool,
    expert_ends: Tensor | None = None, rank_tokens: Tensor | None = None,
) -> tuple[Rows, Tensor | None, Tensor | None]:  # fmt: skip
    """Return the rows, their ids and their weights. Without `weights` only the rows move.

    The two counters are for low latency, which routes as it dispatches.
    """
    tokens, scales, rows = payload.tokens, payload.scales, handle._rows
    group, kind, routing, ids = handle.route_for(payload.row_bytes, call)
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
        _binding.dispatch, group, kind, routing=routing, ids=ids,
        tokens=dense(tokens), scales=scales, weights=weights,
        rows=received, row_scales=row_scales, row_ids=row_ids, row_weights=row_weights,
        expert_ends=expert_ends, rank_tokens=rank_tokens, skip_padding=True, backward=weights is None and ids is None,
    )  # fmt: skip
    return received if row_scales is None else (received, row_scales), row_ids, row_weights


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
        group, kind, routing, ids = handle.route_for(hidden * x.element_size(), call)
        sums = new_matrix(transport.allocator(), handle._tokens, hidden, x.dtype)
        weights = None if topk_weights is None else topk_weights.new_empty((handle._tokens, topk))
        call.launch(
            _binding.combine, group, kind, routing=routing, ids=ids,
            rows=dense(x), row_weights=None if topk_weights is None else dense(topk_weights),
            sums=sums, weights=weights, backward=weights is not None,
        )  # fmt: skip
    return sums, weights, call.event
