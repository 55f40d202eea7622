"""Train a layer while its experts move to even out the ranks, and check that against a run in which they stay.

torchrun --standalone --nproc-per-node 2 rebalance.py
laneway run --emulate -- torchrun --standalone --nproc-per-node 2 rebalance.py   # without a GPU
"""

import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from laneway.torch import Group, Placement
from torch import Tensor, nn

EXPERTS, TOPK, HIDDEN, TOKENS = 7, 2, 32, 24
STEPS, STEPS_BETWEEN_MOVES, LARGEST_NORM = 9, 3, 0.05


class Layer(nn.Module):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group, self.placement = group, Placement(group)
        torch.manual_seed(0)
        self.router = nn.Linear(HIDDEN, EXPERTS)
        self.router.bias.data[:2] += 2  # the first two experts are popular
        every_expert = torch.randn(EXPERTS, HIDDEN, HIDDEN) / HIDDEN**0.5
        self.matrices = nn.Parameter(torch.zeros(group.slots, HIDDEN, HIDDEN))
        self.matrices.data[: len(group.local_experts)] = every_expert[group.local_experts]
        self.counts = torch.zeros(group.slots, dtype=torch.int64, device=group.device)

    def forward(self, tokens: Tensor) -> Tensor:
        weights, ids = self.router(tokens).softmax(-1).topk(TOPK)
        received = self.group.dispatch(tokens, ids, weights, placement=self.placement)
        self.counts += received.counts
        parts = received.tokens.split(received.counts.tolist())  # type: ignore[no-untyped-call]
        results = torch.cat([part @ matrix for part, matrix in zip(parts, self.matrices, strict=True)])
        return self.group.combine(results, received)


class Outcome(NamedTuple):
    losses: Tensor
    matrices: Tensor
    """Those of `group.local_experts`, as a checkpoint would hold them."""
    imbalance: float
    """The rows of the busiest rank over the mean, since the last move."""


def step(layer: Layer, optimizer: torch.optim.Optimizer, tokens: Tensor) -> Tensor:
    loss = nn.functional.mse_loss(layer(tokens), tokens)
    loss.backward()  # type: ignore[no-untyped-call]
    router_gradients = [parameter.grad for parameter in layer.router.parameters() if parameter.grad is not None]
    for gradient in router_gradients:
        dist.all_reduce(gradient)
    layer.placement.sum_gradients([layer.matrices.grad])
    norm = layer.placement.gradient_norm([layer.matrices.grad]).hypot(nn.utils.get_total_norm(router_gradients))
    nn.utils.clip_grads_with_norm_(layer.parameters(), LARGEST_NORM, norm)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def rebalance(layer: Layer, optimizer: torch.optim.Optimizer) -> None:
    table = layer.placement.choose(layer.counts)
    layer.placement.move(table, [layer.matrices], optimizer)
    layer.counts.zero_()


def train(group: Group, moves: bool) -> Outcome:
    layer = Layer(group).to(group.device)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.02, eps=1e-6)
    random, losses = torch.Generator().manual_seed(1 + dist.get_rank()), []
    for number in range(STEPS):
        if moves and number != 0 and number % STEPS_BETWEEN_MOVES == 0:
            rebalance(layer, optimizer)
        losses.append(step(layer, optimizer, torch.randn(TOKENS, HIDDEN, generator=random).to(group.device)))
    loads = [0] * dist.get_world_size()
    dist.all_gather_object(loads, int(layer.counts.sum()))
    return Outcome(torch.stack(losses), layer.placement.in_order(layer.matrices), max(loads) * len(loads) / sum(loads))


def compare(group: Group) -> tuple[float, float]:
    """Return the imbalance without moves and with them."""
    still, moved = train(group, moves=False), train(group, moves=True)
    # With replicas an expert's gradient is added in another order, so the runs differ in their last bits.
    torch.testing.assert_close(moved.losses, still.losses)
    torch.testing.assert_close(moved.matrices, still.matrices)
    return still.imbalance, moved.imbalance


def main() -> None:
    dist.init_process_group("gloo")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    with Group(
        experts=EXPERTS, topk=TOPK, hidden=HIDDEN, max_tokens=TOKENS, dtype=torch.float32, spare_slots=1
    ) as group:
        before, after = compare(group)
    if dist.get_rank() == 0:
        print(f"The runs match. The imbalance went from {before:.2f} to {after:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
