"""The reference: a mixture-of-experts layer in plain PyTorch, on one process and in float64."""

import ctypes
import os
import sys
from typing import NamedTuple

import torch
import torch.distributed as dist

EXPERTS, TOPK, HIDDEN, MAX_TOKENS = 8, 3, 32, 24


def join_ranks():
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=os.environ["STORE"], rank=rank, world_size=ranks)
    return rank, ranks


def emulated():
    return hasattr(ctypes.CDLL(None), "lanewayEmulatorSetSeed")


def run_scenarios(scenarios, gpu_scenarios):
    """Run those that the command line names after the target, or else all, and print the name of each that passes."""
    join_ranks()
    for scenario in (gpu_scenarios if sys.argv[1] == "gpu" else []) + scenarios:
        if scenario.__name__ in sys.argv[2:] or not sys.argv[2:]:
            scenario()
            print(f"passed {scenario.__name__}\n", end="", flush=True)
    dist.destroy_process_group()


class Batch(NamedTuple):
    tokens: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    output_grads: torch.Tensor

    def to(self, device, dtype):
        """Return new leaves."""

        def leaf(tensor, kind):
            return tensor.to(device, kind, copy=True).requires_grad_()

        weights = leaf(self.weights, torch.promote_types(dtype, torch.float32))
        return Batch(leaf(self.tokens, dtype), self.ids.to(device), weights, self.output_grads.to(device, dtype))


def numbers(seed, *shape):
    """Every dtype holds these exactly."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).bfloat16().double()


def batch(seed, count, experts=EXPERTS):
    ids = numbers(seed, count, experts).argsort()[:, :TOPK].contiguous()
    ids[1::5, 1] = -1
    ids[2::11] = -1
    return Batch(
        numbers(seed + 1, count, HIDDEN), ids, numbers(seed + 2, count, TOPK), numbers(seed + 3, count, HIDDEN)
    )


def matrices(experts=EXPERTS):
    return numbers(7, experts, HIDDEN, HIDDEN) / 8


def layer(tokens, ids, weights, experts):
    output = torch.zeros_like(tokens)
    for expert, matrix in enumerate(experts):
        output = output + (weights * (ids == expert)).sum(1, keepdim=True) * torch.tanh(tokens @ matrix)
    return output


def assert_close(found, wanted, dtype):
    """Allows a few roundings of the largest values."""
    scale = max(wanted.abs().max().item(), 1) if wanted.numel() else 1
    tolerance = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype] * scale
    torch.testing.assert_close(found.detach().cpu().double(), wanted.detach(), rtol=0, atol=tolerance)
