"""Train one mixture-of-experts layer whose experts are split over the ranks.

torchrun --standalone --nproc-per-node 2 layer.py
laneway run --emulate -- torchrun --standalone --nproc-per-node 2 layer.py   # without a GPU
"""

import os

import torch
import torch.distributed as dist
from laneway.torch import Group

EXPERTS, TOPK, HIDDEN, TOKENS = 8, 2, 64, 32


class Layer(torch.nn.Module):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group
        self.router = torch.nn.Linear(HIDDEN, EXPERTS)
        self.experts = torch.nn.ModuleList(torch.nn.Linear(HIDDEN, HIDDEN) for _ in group.local_experts)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        weights, ids = self.router(tokens).softmax(-1).topk(TOPK)
        received = self.group.dispatch(tokens, ids, weights)
        parts = received.tokens.split(received.counts.tolist())  # type: ignore[no-untyped-call]
        results = torch.cat([expert(part) for expert, part in zip(self.experts, parts, strict=True)])
        return self.group.combine(results, received)


def main() -> None:
    dist.init_process_group("gloo")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.manual_seed(dist.get_rank())
    with Group(experts=EXPERTS, topk=TOPK, hidden=HIDDEN, max_tokens=TOKENS, dtype=torch.float32) as group:
        layer = Layer(group).to(group.device)
        tokens = torch.randn(TOKENS, HIDDEN, device=group.device)
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.02)
        losses = []
        for _ in range(10):
            loss = torch.nn.functional.mse_loss(layer(tokens), tokens)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            losses.append(loss.item())
    print(f"rank {dist.get_rank()}: the loss went from {losses[0]:.2f} to {losses[-1]:.2f}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
