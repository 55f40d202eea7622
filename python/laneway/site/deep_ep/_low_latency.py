"""V1's low-latency mode."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from laneway import Error, _binding
from laneway._checks import TOKEN_DTYPES, require_tensor
from laneway._communicator import count
from laneway._formats import DISPATCHED
from laneway._streams import device_module, lend
from laneway._tensors import Allocate, dense, new_matrix
from torch import Tensor

from deep_ep._arguments import Rows, require_ids, require_weights
from deep_ep._call import Order
from deep_ep._transport import Group, Shape, Transport
from deep_ep.utils import EventOverlap

Hook = Callable[[], None] | None


class LowLatencyHandle(NamedTuple):
    """Where one dispatch has put its rows."""

    group: Group
    kind: _binding.HandleKind
    routing: Tensor
    stream: int  # on which the routing was allocated


class Quantization(NamedTuple):
    use_fp8: bool
    round_scale: bool
    use_ue8m0: bool

    @property
    def number(self) -> int:
        return DISPATCHED["fp8_ue8m0" if self.use_ue8m0 else "fp8"].number if self.use_fp8 else 0

    def new_rows(self, new: Allocate, x: Tensor, experts: int, rows: int) -> tuple[Tensor, Tensor | None]:
        """The scales have their last two dimensions transposed, as DeepGEMM wants them."""
        hidden = x.shape[1]
        blocks = new(
            (experts, rows, hidden), (rows * hidden, hidden, 1), torch.float8_e4m3fn if self.use_fp8 else x.dtype
        )
        if not self.use_fp8:
            return blocks, None
        columns, dtype = DISPATCHED["fp8"].scales_in(hidden), torch.float32
        if self.use_ue8m0:
            columns, dtype = (columns + 3) // 4, torch.int32
        return blocks, new((experts, rows, columns), (rows * columns, 1, rows), dtype)


class LowLatency:
    """A group is made by its first dispatch, so the ranks that the caller has masked are also noted here."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._kinds: dict[Group, tuple[_binding.HandleKind, int]] = {}
        self._masked: set[int] = set()

    def dispatch(
        self, x: Tensor, topk_idx: Tensor, max_tokens: int, experts: int,
        quantization: Quantization, asynchronous: bool, hooked: bool,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, EventOverlap, Hook]:  # fmt: skip
        transport = self._transport
        require_tensor("x", x, transport.device, (torch.bfloat16,) if quantization.use_fp8 else TOKEN_DTYPES)
        batch, topk = require_ids(topk_idx, x).shape
        if batch > count("num_max_dispatch_tokens_per_rank", max_tokens):
            raise Error(f"x has {batch} rows, but num_max_dispatch_tokens_per_rank is {max_tokens}.")
        shape = Shape(count("num_experts", experts), count("the number of columns of topk_idx", topk), max_tokens)
        group = transport.group_for(shape, x.shape[1] * x.element_size(), max_tokens, sms=0)
        kind, size = self._kinds.get(group) or self._prepare(group)
        with Order(asynchronous=asynchronous and not hooked).call(transport, (x, topk_idx)) as call:
            new = transport.allocator()
            rows, scales = quantization.new_rows(new, x, group.local_experts, transport.ranks * max_tokens)
            counts, routing = new((group.local_experts,), (1,), torch.int32), new((size,), (1,), torch.uint8)
            call.launch(
                _binding.dispatch, group, kind, routing=routing, ids=dense(topk_idx), tokens=dense(x),
                rows=rows, row_scales=scales, counts=counts, send_only=hooked,
                quantization=quantization.number, round_scales=bool(quantization.round_scale),
            )  # fmt: skip
        handle = LowLatencyHandle(group, kind, routing, transport.current_stream())
        return rows if scales is None else (rows, scales), counts, handle, call.event, self._hook(group, hooked)

    def combine(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, handle: LowLatencyHandle,
        out: Tensor | None, asynchronous: bool, hooked: bool,
    ) -> tuple[Tensor, EventOverlap, Hook]:  # fmt: skip
        transport = self._transport
        if not isinstance(handle, LowLatencyHandle) or handle.group not in self._kinds:
            raise Error("handle must be what this buffer's low_latency_dispatch has returned.")
        hidden = require_tensor("x", x, transport.device, TOKEN_DTYPES, dimensions=3).shape[2]
        batch = len(require_tensor("topk_idx", topk_idx, transport.device, (torch.int64, torch.int32)))
        require_weights(topk_weights, topk_idx.shape, transport.device)
        if out is not None and not require_tensor("out", out, transport.device, (x.dtype,)).is_contiguous():
            raise Error(f"out has the strides {out.stride()}, but must be contiguous.")
        with Order(asynchronous=asynchronous and not hooked).call(transport, (x, topk_idx, topk_weights)) as call:
            if call.stream != handle.stream:
                lend((handle.routing,), device_module().current_stream())
            sums = new_matrix(transport.allocator(), batch, hidden, x.dtype) if out is None else out
            call.launch(
                _binding.combine, handle.group, handle.kind, routing=handle.routing, ids=dense(topk_idx),
                rows=dense(x), weights=dense(topk_weights), sums=sums, send_only=hooked,
            )  # fmt: skip
        return sums, call.event, self._hook(handle.group, hooked)

    def query_mask(self, masked: Tensor) -> None:
        transport = self._require_masks()
        if (
            require_tensor("mask_status", masked, transport.device, (torch.int32,), dimensions=1).shape[0]
            != transport.ranks
        ):
            raise Error(f"mask_status has {len(masked)} entries, but there are {transport.ranks} ranks.")
        if not self._kinds:
            masked.copy_(torch.tensor([rank in self._masked for rank in range(transport.ranks)], device="cpu"))
            return
        torch.sub(1, functools.reduce(torch.minimum, map(self._active_in, self._kinds)), out=masked)

    def update_mask(self, rank: int, masked: bool) -> None:
        transport = self._require_masks()
        if rank not in range(transport.ranks):
            raise Error(f"the rank is {rank!r}, but the buffer has the ranks 0 to {transport.ranks - 1}.")
        self._masked = self._masked | {rank} if masked else self._masked - {rank}
        for group in self._kinds:
            self._set(group, {rank}, active=not masked)

    def clean_mask(self) -> None:
        transport = self._require_masks()
        self._masked = set()
        for group in self._kinds:
            _binding.clean_mask(group.made, transport.current_stream())

    def _prepare(self, group: Group) -> tuple[_binding.HandleKind, int]:
        kind, size = _binding.new_handle_kind(group.made, flat=False, topk=group.shape.topk, alignment=1, max_tokens=0)
        _binding.allocate_buffers(
            group.made, kind, routing=torch.empty(size, dtype=torch.uint8, device=self._transport.device)
        )
        self._kinds[group] = kind, size
        if self._masked:
            self._set(group, self._masked, active=False)
        return kind, size

    def _hook(self, group: Group, wanted: bool) -> Hook:
        if not wanted:
            return None
        transport, send = self._transport, _binding.sends(group.made)
        return lambda: _binding.complete(group.made, transport.current_stream(), send)

    def _require_masks(self) -> Transport:
        if not self._transport.masks:
            raise Error("masks need a Buffer with enable_shrink=True.")
        return self._transport

    def _active_in(self, group: Group) -> Tensor:
        active = torch.empty(self._transport.ranks, dtype=torch.int32, device=self._transport.device)
        _binding.query_mask(group.made, self._transport.current_stream(), active=active)
        return active

    def _set(self, group: Group, ranks: set[int], *, active: bool) -> None:
        """Kernels mask ranks too, so this waits for the group's present mask."""
        mask = self._active_in(group).cpu()
        mask[list(ranks)] = int(active)
        _binding.update_mask(group.made, self._transport.current_stream(), active=mask)
