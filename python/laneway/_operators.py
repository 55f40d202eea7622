"""Dispatch and combine as PyTorch's custom operators, with their shapes for tracing and their gradients.

All that one call must know of another is in tensors, so the compiler and autograd may keep, move and free them.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.utils.checkpoint import CheckpointPolicy

from laneway._calls import BACKWARD, Connection, combine_config, describe, layout_info, rows
from laneway._library import Error

Context = Any  # autograd's has no type
Dispatched = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]  # rows, weights, counts, offsets, total, routing

NO_BACKWARD = "a low-latency group has no backward pass. Train with low_latency=False."

_connections: dict[str, Connection] = {}
_numbers = itertools.count()


def register(connection: Connection) -> str:
    """Return the name by which operators find it. PyTorch caches compiled graphs on disk, so it covers every shape."""
    shape = connection.shape
    sizes = (shape.low_latency, shape.fixed_rows, shape.local_experts, connection.routing_bytes)
    name = "_".join(map(str, (next(_numbers), *sizes)))
    _connections[name] = connection
    return name


def connection_of(group: str) -> Connection:
    if group not in _connections:
        raise Error("the group is closed.")
    return _connections[group]


def unregister(group: str) -> Connection | None:
    return _connections.pop(group, None)


def dense(tensor: Tensor) -> Tensor:
    """The kernels need rows that start at multiples of 16 bytes."""
    ready = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if ready else tensor.clone(memory_format=torch.contiguous_format)


def new_rows(like: Tensor, shape: Sequence[int], connection: Connection) -> Tensor:
    """Return room for an entry for each received row. Unless it is sized to the routing, some stay unused."""
    has_unused = connection.shape.zeroes_unused_rows and shape[0] == connection.shape.fixed_rows
    return like.new_zeros(shape) if has_unused else like.new_empty(shape)


def require_batch(tokens: Tensor, connection: Connection) -> None:
    """This is no part of the traced code, so that batches of any size share a graph."""
    if len(tokens) > connection.shape.max_tokens:
        raise Error(f"tokens has {len(tokens)} rows, but the group's max_tokens is {connection.shape.max_tokens}.")


def forbid_recomputing() -> None:
    """For the operator that is being traced. Under a checkpoint the compiler would repeat it in the backward pass.

    It cannot do that for one with effects, and an idle rank's graph might not need the repeat that the others wait for.
    """
    if "recompute" in (notes := torch.fx.traceback.get_current_meta()):
        notes["recompute"] = CheckpointPolicy.MUST_SAVE


def new_counters(ids: Tensor, connection: Connection) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return room for the counts, the offsets, the total and the routing."""
    counts, offsets = (ids.new_empty(connection.shape.local_experts, dtype=torch.int32) for _ in range(2))
    routing = ids.new_empty(connection.routing_bytes, dtype=torch.uint8)
    return counts, offsets, ids.new_empty(1, dtype=torch.int32), routing


def blocks(received: Tensor, connection: Connection) -> Tensor:
    """Low latency has a block of rows for each expert."""
    return received.view(connection.shape.local_experts, -1, received.shape[1])


@torch.library.custom_op("laneway::dispatch", mutates_args=())
def dispatch(tokens: Tensor, ids: Tensor, weights: Tensor, exact: bool, group: str) -> Dispatched:
    connection = connection_of(group)
    require_batch(tokens, connection)
    tokens, ids, weights = dense(tokens), dense(ids), dense(weights)
    counts, offsets, total, routing = new_counters(ids, connection)
    with connection.handle(routing) as handle:
        info = layout_info(
            expert_counters=describe(counts), expert_offsets=describe(offsets), recv_total_counter=describe(total)
        )
        connection.queue("ncclEpUpdateHandle", handle, describe(ids), info)
        count = int(total) if exact else connection.shape.fixed_rows
        connection.expect_rows(handle, count)
        received = new_rows(tokens, (count, tokens.shape[1]), connection)
        row_weights = new_rows(weights, (count,), connection)
        connection.queue("ncclEpDispatch", handle, rows(tokens, weights), rows(received, row_weights), None, None)
    return received, row_weights, counts, offsets, total, routing


@dispatch.register_fake
def _(tokens: Tensor, ids: Tensor, weights: Tensor, exact: bool, group: str) -> Dispatched:
    forbid_recomputing()
    connection = connection_of(group)
    count = torch.library.get_ctx().new_dynamic_size() if exact else connection.shape.fixed_rows
    return tokens.new_empty(count, tokens.shape[1]), weights.new_empty(count), *new_counters(ids, connection)


@torch.library.custom_op("laneway::dispatch_low_latency", mutates_args=())
def dispatch_low_latency(tokens: Tensor, ids: Tensor, group: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows, the counts and the routing."""
    connection = connection_of(group)
    require_batch(tokens, connection)
    tokens, ids = dense(tokens), dense(ids)
    received, counts, routing = low_latency_outputs(tokens, ids, group)
    with connection.handle(routing) as handle:
        connection.queue("ncclEpUpdateHandle", handle, describe(ids), None)
        info = layout_info(expert_counters=describe(counts))
        connection.queue("ncclEpDispatch", handle, rows(tokens), rows(blocks(received, connection)), info, None)
    return received, counts, routing


def low_latency_outputs(tokens: Tensor, ids: Tensor, group: str) -> tuple[Tensor, Tensor, Tensor]:
    connection = connection_of(group)
    counts, _, _, routing = new_counters(ids, connection)
    return new_rows(tokens, (connection.shape.fixed_rows, tokens.shape[1]), connection), counts, routing


dispatch_low_latency.register_fake(low_latency_outputs)


@torch.library.custom_op("laneway::combine", mutates_args=())
def combine(results: Tensor, weights: Tensor, ids: Tensor, routing: Tensor, group: str) -> Tensor:
    connection = connection_of(group)
    results, weights, ids = dense(results), dense(weights), dense(ids)
    sums = results.new_empty(ids.shape[0], results.shape[1])
    if connection.shape.low_latency:
        with connection.handle(routing) as handle:
            connection.queue("ncclEpUpdateHandle", handle, describe(ids), None)
            connection.queue("ncclEpCombine", handle, rows(blocks(results, connection)), rows(sums, weights), None)
    else:
        with connection.handle(routing, len(ids)) as handle:
            connection.queue("lanewayCombineWeighted", handle, rows(results, weights), rows(sums), None)
    return sums


@combine.register_fake
def _(results: Tensor, weights: Tensor, ids: Tensor, routing: Tensor, group: str) -> Tensor:
    forbid_recomputing()
    return results.new_empty(ids.shape[0], results.shape[1])


def training_connection(group: str) -> Connection:
    connection = connection_of(group)
    if connection.shape.low_latency:
        raise Error(NO_BACKWARD)
    return connection


@torch.library.custom_op("laneway::dispatch_backward", mutates_args=())
def dispatch_backward(
    row_grads: Tensor, row_weight_grads: Tensor, ids: Tensor, routing: Tensor, group: str
) -> tuple[Tensor, Tensor]:
    connection = training_connection(group)
    row_grads, row_weight_grads = dense(row_grads), dense(row_weight_grads)
    grads = dispatch_grads(row_grads, row_weight_grads, ids, routing, group)
    with connection.handle(routing, len(ids)) as handle:
        config = combine_config(pass_direction=BACKWARD)
        connection.queue("ncclEpCombine", handle, rows(row_grads, row_weight_grads), rows(*grads), config)
    return grads


def dispatch_grads(
    row_grads: Tensor, row_weight_grads: Tensor, ids: Tensor, routing: Tensor, group: str
) -> tuple[Tensor, Tensor]:
    return row_grads.new_empty(ids.shape[0], row_grads.shape[1]), row_weight_grads.new_empty(ids.shape)


@torch.library.custom_op("laneway::combine_backward", mutates_args=())
def combine_backward(
    sum_grads: Tensor, results: Tensor, weights: Tensor, routing: Tensor, group: str
) -> tuple[Tensor, Tensor]:
    connection = training_connection(group)
    sum_grads, results, weights = dense(sum_grads), dense(results), dense(weights)
    grads = new_rows(results, results.shape, connection), new_rows(weights, weights.shape, connection)
    with connection.handle(routing, len(sum_grads)) as handle:
        connection.expect_rows(handle, len(results))
        connection.queue(
            "lanewayCombineWeightedBackward", handle, rows(results, weights), describe(sum_grads), rows(*grads)
        )
    return grads


def combine_grads(
    sum_grads: Tensor, results: Tensor, weights: Tensor, routing: Tensor, group: str
) -> tuple[Tensor, Tensor]:
    return results.new_empty(results.shape), weights.new_empty(weights.shape)


dispatch_backward.register_fake(dispatch_grads)
combine_backward.register_fake(combine_grads)


def keep_for_dispatch(ctx: Context, inputs: tuple[Tensor, Tensor, Tensor, bool, str], output: Dispatched) -> None:
    ctx.save_for_backward(inputs[1], output[-1])
    ctx.group = inputs[-1]


def differentiate_dispatch(ctx: Context, *grads: Tensor) -> tuple[Tensor, None, Tensor, None, None]:
    token_grads, weight_grads = dispatch_backward(grads[0], grads[1], *ctx.saved_tensors, ctx.group)
    return token_grads, None, weight_grads, None, None


def keep_for_combine(ctx: Context, inputs: tuple[Tensor, Tensor, Tensor, Tensor, str], output: Tensor) -> None:
    results, weights, _, routing, ctx.group = inputs
    ctx.save_for_backward(results, weights, routing)


def differentiate_combine(ctx: Context, sum_grads: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
    result_grads, weight_grads = combine_backward(sum_grads, *ctx.saved_tensors, ctx.group)
    return result_grads, weight_grads, None, None, None


def refuse_gradients(ctx: Context, *grads: Tensor) -> None:
    raise Error(NO_BACKWARD)


dispatch_low_latency.register_autograd(refuse_gradients)
dispatch.register_autograd(differentiate_dispatch, setup_context=keep_for_dispatch)
combine.register_autograd(differentiate_combine, setup_context=keep_for_combine)

# The other ranks need each call, also where this rank's result is empty or unused. So the compiler may not drop, repeat
# or reorder any.
for operator in (dispatch, dispatch_low_latency, combine, dispatch_backward, combine_backward):
    operator.register_effect(EffectType.ORDERED)
