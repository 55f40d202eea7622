"""The products of SwiGLU experts and of their gradients. The activation is part of each tile's last step."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import load_ragged

from laneway._gemm import (
    TILE_COLUMNS,
    TILE_ROWS,
    Feeds,
    Follows,
    Outputs,
    Queue,
    Zones,
    multiply_rows,
    ragged,
    store_rows,
)

_HALF, _QUARTER = TILE_COLUMNS // 2, TILE_COLUMNS // 4


class _Weighing(NamedTuple):
    row_weights: Tensor
    grads: Tensor
    rows: int


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tile.reshape(TILE_ROWS, 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _weights_of(row_weights: tl.tensor, start: tl.tensor, count: tl.tensor, row: tl.tensor) -> tl.tensor:
    own = row + tl.arange(0, TILE_ROWS)
    return tl.load(row_weights + start + own, own < count, 0)[:, None]


@triton.jit
def _store(
    sums: tl.tensor, output: tl.tensor_descriptor, kept: None, more: None, start: tl.tensor, count: tl.tensor,
    row: tl.tensor, column: tl.tensor,
) -> None:  # fmt: skip
    store_rows(output, start, count, row, [column * TILE_COLUMNS], sums)


@triton.jit
def _activate(
    sums: tl.tensor, inner: tl.tensor_descriptor, kept: tl.tensor_descriptor, row_weights: tl.tensor,
    start: tl.tensor, count: tl.tensor, row: tl.tensor, column: tl.tensor,
) -> None:  # fmt: skip
    gate, up = _halves(sums.to(tl.bfloat16))
    if kept is not None:
        store_rows(kept, start, count, row, [0, column * _HALF], gate)
        store_rows(kept, start, count, row, [1, column * _HALF], up)
    gate = gate.to(tl.float32)
    result = gate * tl.sigmoid(gate) * up.to(tl.float32)
    if row_weights is not None:
        result *= _weights_of(row_weights, start, count, row)
    store_rows(inner, start, count, row, [column * _HALF], result)


@triton.jit
def _differentiate_quarter(
    grads: tl.tensor, weights: tl.tensor, kept_grads: tl.tensor_descriptor, kept: tl.tensor_descriptor,
    start: tl.tensor, count: tl.tensor, row: tl.tensor, at: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return its part of the gradient of each row's weight."""
    gate = load_ragged(kept, start, count, [row, 0, at]).reshape(TILE_ROWS, _QUARTER).to(tl.float32)
    up = load_ragged(kept, start, count, [row, 1, at]).reshape(TILE_ROWS, _QUARTER).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu, weighted = gate * sigmoid, grads * weights
    store_rows(kept_grads, start, count, row, [0, at], weighted * up * (sigmoid + silu * (1 - sigmoid)))
    store_rows(kept_grads, start, count, row, [1, at], weighted * silu)
    return tl.sum(grads * silu * up, 1)


@triton.jit
def _differentiate(
    sums: tl.tensor, kept_grads: tl.tensor_descriptor, kept: tl.tensor_descriptor, weighing: tl.tuple,
    start: tl.tensor, count: tl.tensor, row: tl.tensor, column: tl.tensor,
) -> None:  # fmt: skip
    weights = _weights_of(weighing.row_weights, start, count, row)
    left, right = _halves(sums)
    first, second = _halves(left)
    third, fourth = _halves(right)
    at = column * TILE_COLUMNS
    part = _differentiate_quarter(first, weights, kept_grads, kept, start, count, row, at)
    part += _differentiate_quarter(second, weights, kept_grads, kept, start, count, row, at + _QUARTER)
    part += _differentiate_quarter(third, weights, kept_grads, kept, start, count, row, at + 2 * _QUARTER)
    part += _differentiate_quarter(fourth, weights, kept_grads, kept, start, count, row, at + 3 * _QUARTER)
    own = row + tl.arange(0, TILE_ROWS)
    tl.store(weighing.grads + column.to(tl.int64) * weighing.rows + start + own, part, own < count)


def _paired(gate_up: Tensor, width: int) -> object:
    return ragged(gate_up.view(len(gate_up), 2, -1), TILE_ROWS, 1, width)


def weight_grad_parts(inner: int) -> int:
    return triton.cdiv(inner, TILE_COLUMNS.value)


def activate(
    rows: Tensor, gate_up: Tensor, row_weights: Tensor | None, inner: Tensor, kept: Tensor | None, zones: Zones,
    queue: Queue, follows: Follows | None = None,
) -> None:  # fmt: skip
    """Store silu(gate) times up, and times the row's weight, in `inner`, and gate and up themselves in `kept`."""
    outputs = Outputs(ragged(inner, TILE_ROWS, _HALF), None if kept is None else _paired(kept, _HALF), row_weights)
    multiply_rows(rows, gate_up.mT, zones, queue, _activate, outputs, parts=2, follows=follows)


def project(rows: Tensor, weights: Tensor, output: Tensor, zones: Zones, queue: Queue, feeds: Feeds | None) -> None:
    multiply_rows(rows, weights, zones, queue, _store, Outputs(ragged(output, TILE_ROWS, TILE_COLUMNS)), feeds=feeds)


def differentiate(
    result_grads: Tensor, down: Tensor, kept: Tensor, row_weights: Tensor, kept_grads: Tensor, weight_grads: Tensor,
    zones: Zones, queue: Queue, follows: Follows | None,
) -> None:  # fmt: skip
    """Go back through `down` and `activate`. The gradient of a row's weight is the sum of `weight_grads` [parts, N]."""
    weighing = _Weighing(row_weights, weight_grads, zones.rows)
    outputs = Outputs(_paired(kept_grads, _QUARTER), _paired(kept, _QUARTER), weighing)
    multiply_rows(result_grads, down, zones, queue, _differentiate, outputs, follows=follows)
