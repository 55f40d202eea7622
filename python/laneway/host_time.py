"""Measure what a call of `laneway.torch` or `deep_ep` costs the host, with fixed shapes on one GPU.

One rank queues runs of a call without waiting for the GPU. A figure is the median run's time for one call.
"""

import argparse
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

import laneway
from laneway.torch import Group

EXPERTS, TOPK, HIDDEN, TOKENS = 32, 8, 7168, 16
# A run must fit the stream's queue, or the host would wait for the GPU.
CALLS, RUNS = 50, 101

Batch = tuple[Tensor, Tensor, Tensor]
Pair = tuple[str, Callable[[], object], Callable[[], object]]


def microseconds(calls: list[Callable[[], object]]) -> list[float]:
    """The calls take turns, so that a change in the host's speed hits them all alike."""
    runs: list[list[float]] = [[] for _ in calls]
    for _ in range(RUNS):
        for call, times in zip(calls, runs, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            times.append((time.perf_counter() - start) / CALLS * 1e6)
    return [round(statistics.median(times), 1) for times in runs]


def pair_of(name: str, group: Group, batch: Batch) -> Pair:
    received = group.dispatch(*batch)
    return name, lambda: group.dispatch(*batch), lambda: group.combine(received.tokens, received)


def torch_pairs(batch: Batch) -> Iterator[Pair]:
    tokens, ids, weights = batch
    new_group = functools.partial(Group, experts=EXPERTS, topk=TOPK, hidden=HIDDEN, max_tokens=TOKENS)
    yield pair_of("laneway.torch, low_latency=True", new_group(low_latency=True), batch)
    group = new_group(capacity=2 * TOKENS * TOPK)
    yield pair_of("laneway.torch, capacity=N", group, batch)
    leaves = tokens.detach().requires_grad_(), ids, weights.detach().requires_grad_()
    yield pair_of("laneway.torch, capacity=N, with gradients", group, leaves)


def deep_ep_pairs(batch: Batch) -> Iterator[Pair]:
    laneway.activate()
    import deep_ep

    tokens, ids, weights = batch
    buffer = deep_ep.Buffer(None, low_latency_mode=True)
    blocks, _, sent, _, _ = buffer.low_latency_dispatch(tokens, ids, TOKENS, EXPERTS, use_fp8=False)
    assert isinstance(blocks, Tensor)
    yield (
        "deep_ep, low latency with FP8",
        lambda: buffer.low_latency_dispatch(tokens, ids, TOKENS, EXPERTS),
        lambda: buffer.low_latency_combine(blocks, ids, weights, sent),
    )
    elastic = deep_ep.ElasticBuffer(None, num_max_tokens_per_rank=TOKENS, explicitly_destroy=True)
    rows, _, _, handle, _ = elastic.dispatch(*batch, num_experts=EXPERTS, do_cpu_sync=False)
    assert isinstance(rows, Tensor)
    yield (
        "deep_ep, V2 without a wait",
        lambda: elastic.dispatch(*batch, num_experts=EXPERTS, do_cpu_sync=False),
        lambda: elastic.combine(rows, handle),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m laneway.host_time", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each line of the table")
    as_json = parser.parse_args().json
    if not torch.cuda.is_available():
        sys.exit("The host's time needs a GPU, since on the emulator each call waits for its kernel.")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    tokens = torch.randn(TOKENS, HIDDEN, device="cuda", dtype=torch.bfloat16)
    weights, ids = torch.rand(TOKENS, EXPERTS, device="cuda").topk(TOPK)
    batch = tokens, ids, weights
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    pairs = [*torch_pairs(batch), *deep_ep_pairs(batch)]
    addition, *times = microseconds([lambda: tokens + tokens, *(call for _, *calls in pairs for call in calls)])
    if not as_json:
        print(f"{machine['gpu']}, PyTorch {machine['torch']}. x + x costs the host {addition} us.")
        print(f"{'Host time, us':48} Dispatch  Combine")
    for (name, _, _), dispatch, combine in zip(pairs, times[::2], times[1::2], strict=True):
        figures = {"calls": name, "dispatch_us": dispatch, "combine_us": combine, "addition_us": addition}
        print(json.dumps(machine | figures) if as_json else f"{name:48} {dispatch:8} {combine:8}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
