"""Routing, dispatch and combine as operators.

All that one call must know of another is in tensors, so the compiler and autograd may keep, move and free them.
"""

from typing import cast

import torch
from torch import Tensor, float32, int32, int64, uint8

from laneway import _binding
from laneway._connection import Connection
from laneway._formats import COMBINED, DISPATCHED
from laneway._library import Error
from laneway._operator import operator
from laneway._tensors import Allocate, dense, new_matrix

Maybe = Tensor | None


def require_batch(batch: Tensor, connection: Connection) -> None:
    """This is no part of the traced code, so that batches of any size share a graph."""
    if batch.shape[0] > connection.shape.max_tokens:
        raise Error(f"tokens has {len(batch)} rows, but the group's max_tokens is {connection.shape.max_tokens}.")


def clear_unused(connection: Connection, count: int, *tensors: Maybe, row_ids: Maybe = None) -> None:
    """They have an entry for each of `count` rows. Unless that is sized to the routing, some stay unused."""
    if connection.shape.zeroes_unused_rows and count == connection.fixed_rows:
        for tensor in tensors:
            if tensor is not None:
                tensor.zero_()
        if row_ids is not None:
            row_ids.fill_(-1)


def new_rows(
    connection: Connection, new: Allocate, count: int, tokens: Tensor, scales: Maybe, quantization: str
) -> tuple[Tensor, Maybe]:
    """Return room for the rows and for their scales."""
    hidden = tokens.shape[1]
    rows = new((count, hidden), (hidden, 1), torch.float8_e4m3fn if quantization else tokens.dtype)
    if quantization:
        columns, dtype = DISPATCHED[quantization].scales_in(hidden), DISPATCHED[quantization].scale_dtype
    elif scales is not None:
        columns, dtype = scales.shape[1], scales.dtype
    else:
        return rows, None
    return rows, new_matrix(new, count, columns, dtype, connection.shape.column_major_scales)


@operator(
    "(Tensor ids, Tensor? table, int split, str group) -> "
    "(Tensor? counts, Tensor? offsets, Tensor total, Tensor routing)"
)
def route(
    connection: Connection, new: Allocate, launches: bool, ids: Tensor, table: Maybe, split: int
) -> tuple[Maybe, ...]:
    total, routing = new((1,), (1,), int32), new((connection.routing_bytes,), (1,), uint8)
    counts = offsets = None
    if not connection.shape.flat:
        counts, offsets = new((connection.slots,), (1,), int32), new((connection.slots,), (1,), int32)
    if launches:
        require_batch(ids, connection)
        _binding.route(
            connection.group, connection.stream(), connection.kind,
            routing=routing, ids=ids.contiguous(), table=table, split=split, counts=counts, offsets=offsets,
            total=total,
        )  # fmt: skip
    return counts, offsets, total, routing


@operator(
    "(Tensor tokens, Tensor? scales, Tensor? weights, Tensor? total, Tensor routing, Tensor? flags, int granularity, "
    "SymInt? count, str quantization, bool anchored, str group) -> (Tensor rows, Tensor? row_scales, Tensor? anchor, "
    "Tensor? row_weights, Tensor? row_ids, Tensor? counts)"
)
def dispatch(
    connection: Connection, new: Allocate, launches: bool, tokens: Tensor, scales: Maybe, weights: Maybe,
    total: Tensor, routing: Tensor, flags: Maybe, granularity: int, count: int | None, quantization: str,
    anchored: bool,
) -> tuple[Maybe, ...]:  # fmt: skip
    """Without a `count` it waits for the `total`. Without `weights` it moves only the rows."""
    if count is None:
        count = int(total) if launches else cast(int, torch.library.get_ctx().new_dynamic_size())
    rows, row_scales = new_rows(connection, new, count, tokens, scales, quantization)
    anchor = new(tuple(rows.shape), (0, 0), tokens.dtype) if anchored else None
    row_weights = row_ids = counts = None
    if weights is not None and connection.shape.flat:
        row_weights, row_ids = (new_matrix(new, count, connection.shape.topk, dtype) for dtype in (float32, int64))
        # Only a dispatch knows which flat rows it has kept.
        counts = new((connection.slots,), (1,), int32)
    elif weights is not None:
        row_weights = new((count,), (1,), float32)
    if launches:
        if not connection.dispatch_zeroes:
            clear_unused(connection, count, rows, row_scales, row_weights, row_ids=row_ids)
        if anchor is not None:
            anchor[:1, :1].zero_()
        tokens, weights = dense(tokens), None if weights is None else weights.contiguous()
        if flags is not None:
            connection.followed_inputs = [tensor.detach() for tensor in (tokens, scales, weights) if tensor is not None]
        _binding.dispatch(
            connection.group, connection.stream(), connection.kind, routing=routing,
            tokens=tokens, scales=scales, weights=weights, flags=flags, granularity=granularity,
            rows=rows, row_scales=row_scales, row_weights=row_weights, row_ids=row_ids, counts=counts,
            quantization=DISPATCHED[quantization].number if quantization else 0,
            backward=weights is None, zero_unused_rows=connection.dispatch_zeroes,
        )  # fmt: skip
    return rows, row_scales, anchor, row_weights, row_ids, counts


@operator("(Tensor row_grads, Tensor? weight_grads, Tensor routing, SymInt batch, str group) -> (Tensor, Tensor?)")
def dispatch_backward(
    connection: Connection, new: Allocate, launches: bool, row_grads: Tensor, weight_grads: Maybe, routing: Tensor,
    batch: int,
) -> tuple[Tensor, Maybe]:  # fmt: skip
    sums = new_matrix(new, batch, row_grads.shape[1], row_grads.dtype)
    columns = None if weight_grads is None else new_matrix(new, batch, connection.shape.topk, float32)
    if launches:
        _binding.combine(
            connection.group, connection.stream(), connection.kind, routing=routing,
            rows=dense(row_grads), row_weights=None if weight_grads is None else weight_grads.contiguous(),
            sums=sums, weights=columns, backward=columns is not None,
        )  # fmt: skip
    return sums, columns


@operator(
    "(Tensor tokens, Tensor? scales, Tensor ids, Tensor? table, int split, str quantization, bool send_only, "
    "str group) -> (Tensor rows, Tensor? row_scales, Tensor counts, Tensor? offsets, Tensor routing)"
)
def dispatch_low_latency(
    connection: Connection, new: Allocate, launches: bool, tokens: Tensor, scales: Maybe, ids: Tensor, table: Maybe,
    split: int, quantization: str, send_only: bool,
) -> tuple[Maybe, ...]:  # fmt: skip
    rows, row_scales = new_rows(connection, new, connection.fixed_rows, tokens, scales, quantization)
    counts, routing = new((connection.slots,), (1,), int32), new((connection.routing_bytes,), (1,), uint8)
    offsets = new((connection.slots,), (1,), int32) if connection.shape.packed else None
    if launches:
        require_batch(tokens, connection)
        clear_unused(connection, connection.fixed_rows, rows, row_scales)
        _binding.dispatch(
            connection.group, connection.stream(), connection.kind, routing=routing, table=table, split=split,
            ids=ids.contiguous(), tokens=dense(tokens), scales=scales, rows=rows, row_scales=row_scales, counts=counts,
            offsets=offsets, quantization=DISPATCHED[quantization].number if quantization else 0, send_only=send_only,
        )  # fmt: skip
    return rows, row_scales, counts, offsets, routing


@operator(
    "(Tensor results, Tensor? weights, Tensor ids, Tensor routing, Tensor? flags, int granularity, str quantization, "
    "bool send_only, str group) -> Tensor"
)
def combine(
    connection: Connection, new: Allocate, launches: bool, results: Tensor, weights: Maybe, ids: Tensor,
    routing: Tensor, flags: Maybe, granularity: int, quantization: str, send_only: bool,
) -> Tensor:  # fmt: skip
    sums = new_matrix(new, ids.shape[0], results.shape[1], results.dtype)
    if launches:
        weights, low_latency = None if weights is None else weights.contiguous(), connection.shape.low_latency
        _binding.combine(
            connection.group, connection.stream(), connection.kind, routing=routing,
            ids=ids.contiguous() if low_latency else None, rows=dense(results), sums=sums,
            flags=flags, granularity=granularity,
            weights=weights if low_latency else None, row_weights=None if low_latency else weights,
            quantization=COMBINED[quantization] if quantization else 0, send_only=send_only,
        )  # fmt: skip
    return sums


@operator("(Tensor sum_grads, Tensor results, Tensor weights, Tensor routing, str group) -> (Tensor, Tensor)")
def combine_backward(
    connection: Connection, new: Allocate, launches: bool, sum_grads: Tensor, results: Tensor, weights: Tensor,
    routing: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    count, hidden = results.shape
    row_grads, weight_grads = new_matrix(new, count, hidden, results.dtype), new((count,), (1,), float32)
    if launches:
        clear_unused(connection, count, row_grads, weight_grads)
        _binding.combine_weighted_backward(
            connection.group, connection.stream(), connection.kind, routing=routing,
            rows=dense(results), row_weights=weights.contiguous(), sum_grads=dense(sum_grads),
            row_grads=row_grads, row_weight_grads=weight_grads,
        )  # fmt: skip
    return row_grads, weight_grads
