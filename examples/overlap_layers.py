"""One rank's layer of experts, in each of the ways that overlap.py and balance.py compare."""

from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from laneway.experts import SwiGluExperts
from laneway.torch import Group, Received
from torch import Tensor


class Shape(NamedTuple):
    hidden: int
    experts: int
    topk: int
    inner: int
    tokens: int = 4096
    alignment: int = 128
    headroom: float = 1.25
    """The rows that a rank has room for, over their mean."""

    @property
    def capacity(self) -> int:
        return int(self.tokens * self.topk * self.headroom)


class Layers:
    def __init__(self, members: dist.ProcessGroup, shape: Shape, sms: int, transfer_sms: int, **options: Any) -> None:  # noqa: ANN401
        """The `options` are for its group."""
        self.shape, self.sms = shape, sms
        self.group = group = Group(
            members, experts=shape.experts, topk=shape.topk, hidden=shape.hidden, max_tokens=shape.tokens,
            capacity=shape.capacity, alignment=shape.alignment, sms=transfer_sms, zero_unused_rows=False,
            stage_whole_batch=True, timeout=timedelta(seconds=20 if torch.cuda.is_available() else 300), **options,
        )  # fmt: skip
        self.experts = SwiGluExperts(group, shape.inner, sms=sms)
        random = torch.Generator(group.device).manual_seed(members.rank())
        tokens, self.output_grads = torch.randn(
            2, shape.tokens, shape.hidden, generator=random, device=group.device, dtype=torch.bfloat16
        )
        scores = torch.rand(shape.tokens, shape.experts, generator=random, device=group.device)
        weights, ids = scores.topk(shape.topk)
        self.batch = tokens.requires_grad_(), ids, weights.requires_grad_()

    @torch.no_grad()
    def forward(self, overlap: bool) -> Tensor:
        self.experts.overlap, self.experts.sms = overlap, self.sms
        return self.experts.forward(*self.batch)

    def training(self, overlap: bool) -> tuple[Tensor, ...]:
        self.experts.overlap, self.experts.sms = overlap, self.sms
        output = self.experts.forward(*self.batch)
        leaves = self.batch[0], self.batch[2], *self.experts.parameters()
        return output.detach(), *torch.autograd.grad(output, leaves, self.output_grads)

    @torch.no_grad()
    def dispatch(self) -> Received:
        return self.group.dispatch(*self.batch)

    def products(self, received: Received) -> Tensor:
        self.experts.sms = self.sms
        return self.experts.compute(received)

    @torch.no_grad()
    def grouped_mm(self, received: Received, inner: Tensor | None = None) -> Tensor:
        """With `inner`, that stands for the activation's result, which leaves just the two products."""
        ends = received.offsets + received.counts
        gate, up = torch._grouped_mm(received.tokens, self.experts.gate_up.mT, ends).chunk(2, 1)
        return torch._grouped_mm(
            torch.nn.functional.silu(gate) * up if inner is None else inner, self.experts.down.mT, ends
        )

    def grouped_mm_layer(self) -> Tensor:
        received = self.dispatch()
        with torch.no_grad():
            return self.group.combine(self.grouped_mm(received), received)

    @torch.no_grad()
    def two_halves(self, streams: list[torch.cuda.Stream]) -> None:
        """The second stream moves one half of the batch while the first computes on the other."""
        computing, moving = streams
        self.experts.sms = self.sms - self.group.sms
        moving.wait_stream(computing)
        halves = []
        for batch in zip(*(tensor.chunk(2) for tensor in self.batch), strict=True):
            with torch.cuda.stream(moving):
                received = self.group.dispatch(*batch)
            computing.wait_stream(moving)
            halves.append((self.experts.compute(received), received, computing.record_event()))
        for results, received, computed in halves:
            moving.wait_event(computed)
            with torch.cuda.stream(moving):
                self.group.combine(results, received)
        computing.wait_stream(moving)
