"""Routing, dispatch and combine as operators, with their shapes for tracing and their gradients.

All that one call must know of another is in tensors, so the compiler and autograd may keep, move and free them.
"""

from typing import cast

import torch
from torch import Tensor

from laneway import _binding
from laneway._connection import Connection, connection_of
from laneway._formats import COMBINED, DISPATCHED, new_scales
from laneway._library import Error
from laneway._operator import Context, operator
from laneway._streams import dense

Maybe = Tensor | None

NO_BACKWARD = "a low-latency group has no backward pass. Train with low_latency=False."
NO_GRADIENT = (
    "no gradient has reached the quantized rows. Compute on received.dequantize(), or give the gradient to "
    "received.anchor."
)


def require_batch(batch: Tensor, connection: Connection) -> None:
    """This is no part of the traced code, so that batches of any size share a graph."""
    if batch.shape[0] > connection.shape.max_tokens:
        raise Error(f"tokens has {len(batch)} rows, but the group's max_tokens is {connection.shape.max_tokens}.")


def clear_unused(connection: Connection, *tensors: Maybe, row_ids: Maybe = None) -> None:
    """They have an entry for each received row. Unless they are sized to the routing, some stay unused."""
    if connection.shape.zeroes_unused_rows:
        for tensor in tensors:
            if tensor is not None and tensor.shape[0] == connection.fixed_rows:
                tensor.zero_()
        if row_ids is not None and row_ids.shape[0] == connection.fixed_rows:
            row_ids.fill_(-1)


def new_rows(
    tokens: Tensor, scales: Maybe, count: int, quantization: str, connection: Connection
) -> tuple[Tensor, Maybe]:
    """Return room for the rows and for their scales."""
    hidden, column_major = tokens.shape[1], connection.shape.column_major_scales
    if quantization:
        form = DISPATCHED[quantization]
        row_scales = new_scales(tokens, count, form.scales_in(hidden), form.scale_dtype, column_major=column_major)
        return tokens.new_empty((count, hidden), dtype=torch.float8_e4m3fn), row_scales
    if scales is None:
        return tokens.new_empty((count, hidden)), None
    return tokens.new_empty((count, hidden)), new_scales(
        scales, count, scales.shape[1], scales.dtype, column_major=column_major
    )


def route_outputs(ids: Tensor, group: str) -> tuple[Maybe, Maybe, Tensor, Tensor]:
    connection = connection_of(group)
    total = ids.new_empty(1, dtype=torch.int32)
    routing = ids.new_empty(connection.routing_bytes, dtype=torch.uint8)
    if connection.shape.flat:
        return None, None, total, routing
    return total.new_empty(connection.local_experts), total.new_empty(connection.local_experts), total, routing


def run_route(ids: Tensor, group: str) -> tuple[Maybe, Maybe, Tensor, Tensor]:
    connection = connection_of(group)
    require_batch(ids, connection)
    outputs = counts, offsets, total, routing = route_outputs(ids, group)
    _binding.route(
        connection.group, connection.stream(), connection.kind,
        routing=routing, ids=dense(ids), counts=counts, offsets=offsets, total=total,
    )  # fmt: skip
    return outputs


route = operator(
    "route",
    "(Tensor ids, str group) -> (Tensor? counts, Tensor? offsets, Tensor total, Tensor routing)",
    run_route,
    route_outputs,
)

Dispatched = tuple[Tensor, Maybe, Maybe, Maybe, Maybe, Maybe]


def dispatch_outputs(
    tokens: Tensor, scales: Maybe, weights: Maybe, total: Maybe, routing: Tensor,
    count: int | None, quantization: str, anchored: bool, group: str,
) -> Dispatched:  # fmt: skip
    connection = connection_of(group)
    count = cast(int, torch.library.get_ctx().new_dynamic_size()) if count is None else count
    rows, row_scales = new_rows(tokens, scales, count, quantization, connection)
    anchor = tokens.new_empty_strided(rows.shape, (0, 0)) if anchored else None
    if weights is None:
        return rows, row_scales, anchor, None, None, None
    if not connection.shape.flat:
        return rows, row_scales, anchor, weights.new_empty(count), None, None
    # Only a dispatch knows which flat rows it has kept.
    counts = weights.new_empty(connection.local_experts, dtype=torch.int32)
    columns = (count, connection.shape.topk)
    return rows, row_scales, anchor, weights.new_empty(columns), weights.new_empty(columns, dtype=torch.int64), counts


def run_dispatch(
    tokens: Tensor, scales: Maybe, weights: Maybe, total: Maybe, routing: Tensor,
    count: int | None, quantization: str, anchored: bool, group: str,
) -> Dispatched:  # fmt: skip
    """Without a `count` it waits for the `total`. Without `weights` it moves only the rows."""
    connection = connection_of(group)
    if count is None and total is not None:
        count = int(total)
    outputs = dispatch_outputs(tokens, scales, weights, total, routing, count, quantization, anchored, group)
    rows, row_scales, anchor, row_weights, row_ids, counts = outputs
    if not connection.dispatch_zeroes:
        clear_unused(connection, rows, row_scales, row_weights, row_ids=row_ids)
    if anchor is not None:
        anchor[:1, :1].zero_()
    _binding.dispatch(
        connection.group, connection.stream(), connection.kind,
        routing=routing, tokens=dense(tokens), scales=scales, weights=None if weights is None else dense(weights),
        rows=rows, row_scales=row_scales, row_weights=row_weights, row_ids=row_ids, counts=counts,
        quantization=DISPATCHED[quantization].number if quantization else 0, backward=weights is None,
        zero_unused_rows=connection.dispatch_zeroes,
    )  # fmt: skip
    return outputs


def keep_for_dispatch(ctx: Context, inputs: tuple[Tensor, ...], output: Dispatched) -> None:
    tokens, _, _, _, routing, _, _, ctx.anchored, ctx.group = inputs
    rows, row_scales, _, row_weights, _, _ = output
    ctx.save_for_backward(routing)
    ctx.set_materialize_grads(False)
    ctx.batch, ctx.shape, ctx.dtype, ctx.scaled = tokens.shape[0], rows.shape, tokens.dtype, row_scales is not None
    ctx.weights_shape = None if row_weights is None else row_weights.shape
    if row_scales is not None:
        ctx.mark_non_differentiable(rows, row_scales)


def differentiate_dispatch(ctx: Context, *grads: Maybe) -> tuple[Maybe, ...]:
    (routing,) = ctx.saved_tensors
    row_grads, weight_grads = grads[2 if ctx.scaled else 0], grads[3]
    only_weights = ctx.scaled and not ctx.anchored
    if only_weights:
        row_grads = routing.new_zeros((ctx.shape[0], 4), dtype=torch.float32)  # the shortest rows that a call takes
    elif row_grads is None:
        if ctx.anchored and ctx.shape[0] != 0:
            raise Error(NO_GRADIENT)
        row_grads = routing.new_zeros(ctx.shape, dtype=ctx.dtype)
    if weight_grads is None and ctx.weights_shape is not None:
        weight_grads = routing.new_zeros(ctx.weights_shape, dtype=torch.float32)
    token_grads, weight_grads = dispatch_backward(row_grads, weight_grads, routing, ctx.batch, ctx.group)
    return None if only_weights else token_grads, None, weight_grads, *[None] * 6


dispatch = operator(
    "dispatch",
    "(Tensor tokens, Tensor? scales, Tensor? weights, Tensor? total, Tensor routing, SymInt? count, str quantization, "
    "bool anchored, str group) -> (Tensor rows, Tensor? row_scales, Tensor? anchor, Tensor? row_weights, "
    "Tensor? row_ids, Tensor? counts)",
    run_dispatch,
    dispatch_outputs,
    keep_for_dispatch,
    differentiate_dispatch,
)


def dispatch_grads(
    row_grads: Tensor, weight_grads: Maybe, routing: Tensor, batch: int, group: str
) -> tuple[Tensor, Maybe]:
    columns = None if weight_grads is None else weight_grads.new_empty((batch, connection_of(group).shape.topk))
    return row_grads.new_empty((batch, row_grads.shape[1])), columns


def run_dispatch_backward(
    row_grads: Tensor, weight_grads: Maybe, routing: Tensor, batch: int, group: str
) -> tuple[Tensor, Maybe]:
    connection = connection_of(group)
    grads = dispatch_grads(row_grads, weight_grads, routing, batch, group)
    _binding.combine(
        connection.group, connection.stream(), connection.kind,
        routing=routing, rows=dense(row_grads), row_weights=None if weight_grads is None else dense(weight_grads),
        sums=grads[0], weights=grads[1], backward=weight_grads is not None,
    )  # fmt: skip
    return grads


dispatch_backward = operator(
    "dispatch_backward",
    "(Tensor row_grads, Tensor? weight_grads, Tensor routing, SymInt batch, str group) -> (Tensor, Tensor?)",
    run_dispatch_backward,
    dispatch_grads,
)


def low_latency_outputs(
    tokens: Tensor, scales: Maybe, ids: Tensor, quantization: str, send_only: bool, group: str
) -> tuple[Tensor, Maybe, Tensor, Tensor]:
    connection = connection_of(group)
    rows, row_scales = new_rows(tokens, scales, connection.fixed_rows, quantization, connection)
    counts = ids.new_empty(connection.local_experts, dtype=torch.int32)
    return rows, row_scales, counts, ids.new_empty(connection.routing_bytes, dtype=torch.uint8)


def run_low_latency(
    tokens: Tensor, scales: Maybe, ids: Tensor, quantization: str, send_only: bool, group: str
) -> tuple[Tensor, Maybe, Tensor, Tensor]:
    connection = connection_of(group)
    require_batch(tokens, connection)
    outputs = rows, row_scales, counts, routing = low_latency_outputs(
        tokens, scales, ids, quantization, send_only, group
    )
    clear_unused(connection, rows, row_scales)
    _binding.dispatch(
        connection.group, connection.stream(), connection.kind,
        routing=routing, ids=dense(ids), tokens=dense(tokens), scales=scales,
        rows=rows, row_scales=row_scales, counts=counts,
        quantization=DISPATCHED[quantization].number if quantization else 0, send_only=send_only,
    )  # fmt: skip
    return outputs


def refuse_gradients(ctx: Context, *grads: Maybe) -> None:
    raise Error(NO_BACKWARD)


dispatch_low_latency = operator(
    "dispatch_low_latency",
    "(Tensor tokens, Tensor? scales, Tensor ids, str quantization, bool send_only, str group) -> "
    "(Tensor rows, Tensor? row_scales, Tensor counts, Tensor routing)",
    run_low_latency,
    low_latency_outputs,
    differentiate=refuse_gradients,
)


def combine_outputs(
    results: Tensor, weights: Maybe, ids: Tensor, routing: Tensor, quantization: str, send_only: bool, group: str
) -> Tensor:
    return results.new_empty((ids.shape[0], results.shape[1]))


def run_combine(
    results: Tensor, weights: Maybe, ids: Tensor, routing: Tensor, quantization: str, send_only: bool, group: str
) -> Tensor:
    connection = connection_of(group)
    sums = results.new_empty((ids.shape[0], results.shape[1]))
    weights = None if weights is None else dense(weights)
    low_latency = connection.shape.low_latency
    _binding.combine(
        connection.group, connection.stream(), connection.kind,
        routing=routing, ids=dense(ids) if low_latency else None, rows=dense(results), sums=sums,
        weights=weights if low_latency else None, row_weights=None if low_latency else weights,
        quantization=COMBINED[quantization] if quantization else 0, send_only=send_only,
    )  # fmt: skip
    return sums


def keep_for_combine(ctx: Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    results, weights, _, routing, _, _, ctx.group = inputs
    ctx.count = results.shape[0]
    ctx.save_for_backward(routing, *(() if weights is None else (results, weights)))


def differentiate_combine(ctx: Context, sum_grads: Tensor) -> tuple[Maybe, ...]:
    if connection_of(ctx.group).shape.low_latency:
        raise Error(NO_BACKWARD)
    routing, *weighed = ctx.saved_tensors
    if weighed:
        return *combine_backward(sum_grads, *weighed, routing, ctx.group), *[None] * 5
    return dispatch(sum_grads, None, None, None, routing, ctx.count, "", False, ctx.group)[0], *[None] * 6


combine = operator(
    "combine",
    "(Tensor results, Tensor? weights, Tensor ids, Tensor routing, str quantization, bool send_only, str group) "
    "-> Tensor",
    run_combine,
    combine_outputs,
    keep_for_combine,
    differentiate_combine,
)


def combine_grads(
    sum_grads: Tensor, results: Tensor, weights: Tensor, routing: Tensor, group: str
) -> tuple[Tensor, Tensor]:
    return results.new_empty(results.shape), weights.new_empty(weights.shape)


def run_combine_backward(
    sum_grads: Tensor, results: Tensor, weights: Tensor, routing: Tensor, group: str
) -> tuple[Tensor, Tensor]:
    connection = connection_of(group)
    grads = combine_grads(sum_grads, results, weights, routing, group)
    clear_unused(connection, *grads)
    _binding.combine_weighted_backward(
        connection.group, connection.stream(), connection.kind,
        routing=routing, rows=dense(results), row_weights=dense(weights), sum_grads=dense(sum_grads),
        row_grads=grads[0], row_weight_grads=grads[1],
    )  # fmt: skip
    return grads


combine_backward = operator(
    "combine_backward",
    "(Tensor sum_grads, Tensor results, Tensor weights, Tensor routing, str group) -> (Tensor, Tensor)",
    run_combine_backward,
    combine_grads,
)
