"""Refusing bad arguments before a call's first kernel, which leaves the group usable."""

from collections.abc import Collection

import torch
from torch import Tensor

from laneway._communicator import count
from laneway._connection import Shape
from laneway._formats import COMBINED, DISPATCHED
from laneway._library import Error
from laneway._placement import Placement, split_number
from laneway._received import Received
from laneway._signals import Signal

TOKEN_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
ID_DTYPES = (torch.int64, torch.int32)
QUANTIZED_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2, torch.uint8)
SCALE_DTYPES = (torch.float32, torch.int32, torch.float8_e8m0fnu, torch.float8_e4m3fn, torch.uint8, *TOKEN_DTYPES[:2])

Placed = tuple[Tensor | None, int]
"""A table and the number of its split."""
IN_ORDER: Placed = None, 0


def require_tensor(
    name: str, tensor: object, device: torch.device, dtypes: tuple[torch.dtype, ...], dimensions: int = 2
) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise Error(f"{name} is {type(tensor).__name__}, but must be a {dimensions}D tensor.")
    if tensor.dim() != dimensions or tensor.dtype not in dtypes or tensor.device != device:
        found = f"a {tensor.dim()}D {tensor.dtype} tensor on {tensor.device}"
        raise Error(f"{name} is {found}, but must be {dimensions}D, on {device}, and one of {dtypes}.")
    return tensor


def require_whole_vectors(name: str, row_bytes: int) -> None:
    if row_bytes == 0 or row_bytes % 16 != 0:
        raise Error(f"{name} has rows of {row_bytes} bytes, but they must be a positive multiple of 16.")


def scale_bytes(name: str, scales: object, tokens: Tensor) -> int:
    """Return the bytes of one token's scales."""
    scales = require_tensor(name, scales, tokens.device, SCALE_DTYPES)
    if scales.shape[0] != tokens.shape[0] or scales.shape[1] == 0:
        raise Error(f"{name} is {list(scales.shape)}, but must have some columns for each of {tokens.shape[0]} tokens.")
    return scales.shape[1] * scales.element_size()


class Checks:
    """Those of `laneway.torch`."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self._shape, self._device = shape, device

    def dispatch(
        self, tokens: Tensor, ids: Tensor, weights: Tensor, quantization: object, scales: Tensor | None,
        placement: object,
    ) -> Placed:  # fmt: skip
        batch = self._rows("tokens", tokens, quantization, DISPATCHED, scales)
        columns = require_tensor("ids", ids, self._device, ID_DTYPES).shape
        if columns[0] != batch or require_tensor("weights", weights, self._device, TOKEN_DTYPES).shape != columns:
            shapes = f"{list(tokens.shape)}, {list(ids.shape)} and {list(weights.shape)}"
            raise Error(f"tokens, ids and weights are {shapes}, but must be [B, hidden], [B, topk] and [B, topk].")
        if columns[1] != self._shape.topk:
            raise Error(f"ids has {columns[1]} columns, but the group's topk is {self._shape.topk}.")
        return IN_ORDER if placement is None and not self._shape.tables else self.placement(placement)

    def placement(self, placement: object) -> Placed:
        shape = self._shape
        if not shape.tables:
            raise Error("a placement needs a group with spare_slots or tables=True.")
        # Taking the experts to be in order would give wrong results without a sign, once they have been moved.
        if not isinstance(placement, Placement):
            raise Error(f"placement is {type(placement).__name__}, but a group with tables needs a Placement.")
        table = require_tensor("placement.table", placement.table, self._device, (torch.int32,))
        if table.shape != (shape.ranks, shape.slots) or not table.is_contiguous():
            wanted = f"contiguous, with the group's {shape.ranks} ranks and {shape.slots} slots"
            raise Error(f"placement.table is {list(table.shape)}, but must be {wanted}.")
        if shape.low_latency and placement.split == "by_batch":
            raise Error("split='by_batch' needs low_latency=False. Use 'first', 'even' or None.")
        return table, split_number(placement.split)

    def redispatch(self, tokens: Tensor, received: Received, quantization: object, scales: Tensor | None) -> None:
        batch = self._rows("tokens", tokens, quantization, DISPATCHED, scales)
        if batch != self._received(received).ids.shape[0]:
            raise Error(f"tokens has {batch} rows, but the batch of received has {received.ids.shape[0]}.")

    def combine(self, results: Tensor, received: Received, quantization: object) -> None:
        rows = self._rows("results", results, quantization, COMBINED, None)
        if rows != self._received(received).tokens.shape[0]:
            raise Error(f"results has {rows} rows, but received.tokens has {received.tokens.shape[0]}.")

    def signal(self, signal: object) -> Signal:
        if not isinstance(signal, Signal):
            raise Error(f"signal is {type(signal).__name__}, but must be a Signal.")
        if self._shape.low_latency or self._shape.flat or torch.compiler.is_compiling():
            raise Error("a signal needs the expert-major layout of high throughput, and code that is not compiled.")
        if not require_tensor("signal.flags", signal.flags, self._device, (torch.int32,), 1).is_contiguous():
            raise Error("signal.flags must be contiguous.")
        count("signal.granularity", signal.granularity)
        return signal

    @staticmethod
    def _received(received: object) -> Received:
        if not isinstance(received, Received):
            raise Error(f"received is {type(received).__name__}, but must be what dispatch has returned.")
        return received

    def _rows(
        self, name: str, tensor: Tensor, quantization: object, known: Collection[str], scales: Tensor | None
    ) -> int:
        """Return their number."""
        dtypes: tuple[torch.dtype, ...] = TOKEN_DTYPES if scales is None else QUANTIZED_DTYPES
        if quantization is not None:
            if not isinstance(quantization, str) or quantization not in known:
                raise Error(f"quantization is {quantization!r}, but this call takes one of {list(known)}.")
            if scales is not None:
                raise Error("scales are for tokens that are quantized already. Pass them or a quantization.")
            dtypes = (torch.bfloat16,)
        rows, columns = require_tensor(name, tensor, self._device, dtypes).shape
        room, size = self._shape.row_bytes, tensor.element_size()
        if scales is not None:
            room -= scale_bytes("scales", scales, tensor)
            if tensor.requires_grad and torch.is_grad_enabled():
                raise Error("tokens with scales get no gradient. Detach them, or pass BF16 tokens and a quantization.")
        if columns * size > room:
            raise Error(f"{name} has {columns} columns, but the group's hidden and dtype allow {max(room, 0) // size}.")
        if not self._shape.low_latency:
            require_whole_vectors(name, columns * size)
        return rows
