"""The keywords that Laneway has no use for, and the tensors of a call."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from laneway import Error
from laneway._checks import (
    ID_DTYPES,
    QUANTIZED_DTYPES,
    TOKEN_DTYPES,
    require_tensor,
    require_whole_vectors,
    scale_bytes,
)
from laneway._communicator import count
from torch import Tensor

from deep_ep._transport import Shape

Rows = Tensor | tuple[Tensor, Tensor]

# These would change the result. Callers may still name them, to say that they are off.
_LACKING = frozenset(
    {
        "bias", "comm", "comp_signal", "cumulative_local_expert_recv_stats", "combine_wait_recv_cost_stats",
        "dispatch_wait_recv_cost_stats", "num_worst_tokens", "overlap", "src_signals", "use_logfmt", "use_nvfp4",
        "x_global_scale", "zero_copy",
    }
)  # fmt: skip


def refuse_others(call: str, others: Mapping[str, object], hints: Collection[str] = ()) -> None:
    """`hints` only tune DeepEP's own kernels and buffers."""
    for name, value in others.items():
        is_off = value is None or (isinstance(value, int) and value == 0)
        if name not in hints and not (name in _LACKING and is_off):
            raise Error(f"{call}: Laneway's deep_ep does not support {name}. Leave it out.")


class Payload(NamedTuple):
    tokens: Tensor
    scales: Tensor | None
    row_bytes: int
    """What a group needs for these rows, and for results of their width in 16 bits."""

    @staticmethod
    def of(x: Rows, device: torch.device) -> "Payload":
        pair = isinstance(x, tuple | list) and len(x) == 2
        tokens, scales = x if pair else (x, None)
        tokens = require_tensor(
            "x", tokens, device, TOKEN_DTYPES if scales is None else TOKEN_DTYPES + QUANTIZED_DTYPES
        )
        size = tokens.shape[1] * tokens.element_size()
        require_whole_vectors("x", size)
        if scales is not None:
            size += scale_bytes("the scales of x", scales, tokens)
        return Payload(tokens, scales, (max(size, 2 * tokens.shape[1]) + 15) // 16 * 16)


def require_ids(topk_idx: object, tokens: Tensor) -> Tensor:
    ids = require_tensor("topk_idx", topk_idx, tokens.device, ID_DTYPES)
    if ids.shape[0] != tokens.shape[0]:
        raise Error(f"topk_idx has {ids.shape[0]} rows, but x has {tokens.shape[0]}.")
    return ids


def require_weights(topk_weights: object, shape: tuple[int, ...], device: torch.device) -> None:
    weights = require_tensor("topk_weights", topk_weights, device, (torch.float32,), len(shape))
    if weights.shape != shape:
        raise Error(f"topk_weights is {list(weights.shape)}, but must be {list(shape)}.")


Batch = tuple[Payload, Tensor, Tensor | None, Shape]
"""The rows, ids and weights of a new routing, and its shape."""


def checked_batch(
    x: Rows, topk_idx: object, topk_weights: Tensor | None, num_experts: object, device: torch.device
) -> Batch:
    payload = Payload.of(x, device)
    ids = require_ids(topk_idx, payload.tokens)
    if topk_weights is not None:
        require_weights(topk_weights, ids.shape, device)
    shape = Shape(count("num_experts", num_experts), count("the number of columns of topk_idx", ids.shape[1]))
    return payload, ids, topk_weights, shape
