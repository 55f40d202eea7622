"""Attention for pieces of several sequences that are packed into one row, so that they share each dispatch."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

PACKED = "packed"


@dataclass
class History:
    """A sequence so far: its length, and each layer's keys stacked on its values."""

    length: int = 0
    layers: dict[torch.nn.Module, Tensor] = field(default_factory=dict)


def attend(
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    packing: list[tuple[History, int]],
    scaling: float,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """The tensors are [1, heads, tokens, width]. `packing` has each piece's history and its number of tokens."""
    sizes = [size for _, size in packing]
    pieces = zip(packing, torch.split(query, sizes, 2), torch.split(torch.stack([key, value]), sizes, 3), strict=True)
    outputs = []
    for (history, size), queries, new in pieces:
        both = history.layers[layer] = torch.cat([history.layers.get(layer, new[:, :, :, :0]), new], 3)
        seen = torch.ones(size, both.shape[3], dtype=torch.bool, device=query.device).tril(history.length)
        if sliding_window is not None:
            seen = seen.triu(history.length - sliding_window + 1)
        outputs.append(scaled_dot_product_attention(queries, both[0], both[1], seen, scale=scaling, enable_gqa=True))
    return torch.cat(outputs, 2).transpose(1, 2), None


AttentionInterface.register(PACKED, attend)
