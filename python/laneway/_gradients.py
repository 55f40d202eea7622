"""The gradients of the operators."""

import torch
from torch import Tensor

from laneway import _operators
from laneway._connection import connection_of
from laneway._library import Error
from laneway._operator import Context
from laneway._operators import Maybe

NO_BACKWARD = "a low-latency group has no backward pass. Train with low_latency=False."
NO_GRADIENT = (
    "no gradient has reached the quantized rows. Compute on received.dequantize(), or give the gradient to "
    "received.anchor."
)


def keep_for_dispatch(ctx: Context, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    tokens, _, weights, _, routing, *_, anchored, group = inputs
    rows, row_scales = output[:2]
    ctx.save_for_backward(routing)
    ctx.set_materialize_grads(False)
    ctx.call = group, tokens.shape[0], rows.shape, tokens.dtype, weights is not None, row_scales is not None, anchored
    if row_scales is not None:
        ctx.mark_non_differentiable(rows, row_scales)


def differentiate_dispatch(ctx: Context, *grads: Maybe) -> tuple[Maybe, ...]:
    (routing,) = ctx.saved_tensors
    group, batch, (count, hidden), dtype, weighted, scaled, anchored = ctx.call
    row_grads, weight_grads = grads[2 if scaled else 0], grads[3]
    only_weights = scaled and not anchored
    if only_weights:
        row_grads = routing.new_zeros((count, 4), dtype=torch.float32)  # the shortest rows that a call takes
    elif row_grads is None:
        if anchored and count != 0:
            raise Error(NO_GRADIENT)
        row_grads = routing.new_zeros((count, hidden), dtype=dtype)
    if weighted and weight_grads is None:
        shape = connection_of(group).shape
        weight_grads = routing.new_zeros((count, shape.topk) if shape.flat else (count,), dtype=torch.float32)
    token_grads, weight_grads = _operators.dispatch_backward(row_grads, weight_grads, routing, batch, group)
    return None if only_weights else token_grads, None, weight_grads, *[None] * 8


def keep_for_combine(ctx: Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    results, weights, _, routing, *_, group = inputs
    ctx.call = group, results.shape[0]
    ctx.save_for_backward(routing, *(() if weights is None else (results, weights)))


def differentiate_combine(ctx: Context, sum_grads: Tensor) -> tuple[Maybe, ...]:
    group, count = ctx.call
    if connection_of(group).shape.low_latency:
        raise Error(NO_BACKWARD)
    routing, *weighed = ctx.saved_tensors
    if weighed:
        return *_operators.combine_backward(sum_grads, *weighed, routing, group), *[None] * 7
    return _operators.dispatch(sum_grads, None, None, None, routing, None, 0, count, "", False, group)[0], *[None] * 8


def refuse_gradients(ctx: Context, *grads: Maybe) -> None:
    raise Error(NO_BACKWARD)


def register() -> None:
    _operators.dispatch.register_autograd(differentiate_dispatch, keep_for_dispatch)
    _operators.combine.register_autograd(differentiate_combine, keep_for_combine)
    _operators.dispatch_low_latency.register_autograd(refuse_gradients)
