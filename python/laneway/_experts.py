"""The two passes of a layer of SwiGLU experts, as operators.

Each queues its kernels on one stream, in an order that is right without any overlap. They overlap where a kernel lets
the next one start early. Kernels that run at once must not share memory, so each pass keeps all of its tensors to its
end.
"""

import torch
from torch import Tensor, bfloat16, float32, int32, uint8

from laneway import _binding, _swiglu
from laneway._connection import Connection
from laneway._gemm import TILE_COLUMNS, TILE_ROWS, Feeds, Follows, Queue, Zones, sum_over_rows
from laneway._operator import Context, operator
from laneway._operators import Maybe, require_batch
from laneway._tensors import Allocate, dense, new_matrix

_MOST_PRODUCTS = 4
# A combine is quickest in blocks that are multiples of this many columns.
_QUICK_BLOCK = 512
# Triton compiles again for a tensor that starts off a multiple of 16 bytes.
_WORDS_IN_VECTOR = 4


class Schedule:
    """The queues and the flags of one pass. Without `block_columns` it has no flags, and so runs in series."""

    def __init__(self, connection: Connection, new: Allocate, sms: int, hidden: int, block_columns: int) -> None:
        room = -(-hidden // (TILE_COLUMNS.value * _WORDS_IN_VECTOR)) * _WORDS_IN_VECTOR
        sizes = [_WORDS_IN_VECTOR] * _MOST_PRODUCTS + [room, -(-connection.fixed_rows // TILE_ROWS.value)]
        *taken, block_flags, tile_flags = new((sum(sizes),), (1,), int32).fill_(-1).split_with_sizes(sizes)
        self.queues = [Queue(sms, word) for word in taken]
        self.follows = self.feeds = self.tile_flags = self.block_flags = None
        if block_columns != 0:
            self.tile_flags, self.block_flags = tile_flags, block_flags
            self.follows = Follows(tile_flags, connection.watch)
            self.feeds = Feeds(block_flags, block_columns // TILE_COLUMNS.value, min(connection.sms, sms - 1))


@operator(
    "(Tensor tokens, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, Tensor? times, Tensor? table, int split, "
    "bool trains, int sms, int block_columns, str group) -> (Tensor sums, Tensor rows, Tensor row_weights, "
    "Tensor? kept, Tensor inner, Tensor starts, Tensor ends, Tensor routing)"
)
def swiglu_experts(
    connection: Connection, new: Allocate, launches: bool, tokens: Tensor, ids: Tensor, weights: Tensor,
    gate_up: Tensor, down: Tensor, times: Maybe, table: Maybe, split: int, trains: bool, sms: int, block_columns: int,
) -> tuple[Maybe, ...]:  # fmt: skip
    count, (experts, hidden, width) = connection.fixed_rows, down.shape
    sums, rows = new_matrix(new, tokens.shape[0], hidden, bfloat16), new_matrix(new, count, hidden, bfloat16)
    row_weights, inner = new((count,), (1,), float32), new_matrix(new, count, width, bfloat16)
    kept = new_matrix(new, count, 2 * width, bfloat16) if trains else None
    zones = Zones(new((experts,), (1,), int32), new((experts,), (1,), int32), count)
    routing = new((connection.routing_bytes,), (1,), uint8)
    if launches:
        require_batch(tokens, connection)
        tokens, weights, gate_up, down = dense(tokens), weights.contiguous(), dense(gate_up), dense(down)
        # The first product has ended when the second starts, so without a backward pass their rows can be the same.
        results = new_matrix(new, count, hidden, bfloat16) if trains else rows
        schedule = Schedule(connection, new, sms, hidden, block_columns)
        first, second = schedule.queues[:2]
        if times is not None:
            first, second = first._replace(times=times[0]), second._replace(times=times[1])
        call = connection.group, connection.stream(), connection.kind
        _binding.route(
            *call, routing=routing, ids=ids.contiguous(), table=table, split=split, offsets=zones.starts,
            expert_ends=zones.ends,
        )  # fmt: skip
        _binding.dispatch(
            *call, routing=routing, tokens=tokens, weights=weights, rows=rows, row_weights=row_weights,
            skip_padding=True, flags=schedule.tile_flags, granularity=TILE_ROWS.value,
        )  # fmt: skip
        _swiglu.activate(rows, gate_up, row_weights, inner, kept, zones, first, schedule.follows)
        _swiglu.project(inner, down.mT, results, zones, second, schedule.feeds)
        _binding.combine(
            *call, routing=routing, rows=results, sums=sums, flags=schedule.block_flags, granularity=block_columns
        )
    return sums, rows, row_weights, kept, inner, zones.starts, zones.ends, routing


@operator(
    "(Tensor sum_grads, Tensor gate_up, Tensor down, Tensor rows, Tensor row_weights, Tensor kept, Tensor inner, "
    "Tensor starts, Tensor ends, Tensor routing, bool learns, int sms, bool overlap, str group) -> "
    "(Tensor token_grads, Tensor weight_grads, Tensor? gate_up_grads, Tensor? down_grads)"
)
def swiglu_experts_backward(
    connection: Connection, new: Allocate, launches: bool, sum_grads: Tensor, gate_up: Tensor, down: Tensor,
    rows: Tensor, row_weights: Tensor, kept: Tensor, inner: Tensor, starts: Tensor, ends: Tensor, routing: Tensor,
    learns: bool, sms: int, overlap: bool,
) -> tuple[Maybe, ...]:  # fmt: skip
    """If the layer `learns`, the gradients of its matrices hide the combine, which then takes its columns at once."""
    (batch, hidden), (count, width) = sum_grads.shape, inner.shape
    token_grads, weight_grads = (
        new_matrix(new, batch, hidden, bfloat16),
        new_matrix(new, batch, connection.shape.topk, float32),
    )
    gate_up_grads = down_grads = None
    if learns:
        gate_up_grads, down_grads = (sum_grads.new_empty(matrices.shape) for matrices in (gate_up, down))
    if launches:
        sum_grads, gate_up, down, zones = dense(sum_grads), dense(gate_up), dense(down), Zones(starts, ends, count)
        result_grads, row_grads = new_matrix(new, count, hidden, bfloat16), new_matrix(new, count, hidden, bfloat16)
        kept_grads, parts = torch.empty_like(kept), new_matrix(new, _swiglu.weight_grad_parts(width), count, float32)
        block_columns = (whole_row(hidden) if learns else usual_block(hidden)) if overlap else 0
        schedule = Schedule(connection, new, sms, hidden, block_columns)
        queues, feeds = schedule.queues, schedule.feeds
        call = connection.group, connection.stream(), connection.kind
        _binding.dispatch(
            *call, routing=routing, tokens=sum_grads, rows=result_grads, backward=True, skip_padding=True,
            flags=schedule.tile_flags, granularity=TILE_ROWS.value,
        )  # fmt: skip
        _swiglu.differentiate(
            result_grads, down, kept, row_weights, kept_grads, parts, zones, queues[0], schedule.follows
        )
        row_weight_grads = parts.sum(0)
        _swiglu.project(kept_grads, gate_up, row_grads, zones, queues[1], feeds)
        _binding.combine(
            *call, routing=routing, rows=row_grads, row_weights=row_weight_grads, sums=token_grads,
            weights=weight_grads, backward=True, flags=schedule.block_flags, granularity=block_columns,
        )  # fmt: skip
        if gate_up_grads is not None and down_grads is not None:
            sum_over_rows(kept_grads, rows, gate_up_grads, zones, queues[2], early=overlap)
            sum_over_rows(result_grads, inner, down_grads, zones, queues[3], early=False)
    return token_grads, weight_grads, gate_up_grads, down_grads


def whole_row(hidden: int) -> int:
    return -(-hidden // _QUICK_BLOCK) * _QUICK_BLOCK


def usual_block(hidden: int) -> int:
    """The last block's transfer is not hidden, but for each block the product reads all of its rows again."""
    return max(round(hidden / _QUICK_BLOCK / 7), 1) * _QUICK_BLOCK


def _keep(ctx: Context, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    _, _, _, gate_up, down, *_, sms, block_columns, group = inputs
    ctx.save_for_backward(gate_up, down, *output[1:])
    ctx.mark_non_differentiable(*output[1:5])
    ctx.set_materialize_grads(False)
    ctx.call = gate_up.requires_grad or down.requires_grad, sms, block_columns != 0, group


def _differentiate(ctx: Context, sum_grads: Tensor, *_: Maybe) -> tuple[Maybe, ...]:
    token_grads, weight_grads, *matrix_grads = swiglu_experts_backward(sum_grads, *ctx.saved_tensors, *ctx.call)
    return token_grads, None, weight_grads, *matrix_grads, *[None] * 7


swiglu_experts.register_autograd(_differentiate, _keep)
