"""Measure what a call of `laneway.torch` or `deep_ep` costs the host, with fixed shapes on one GPU.

One rank queues runs of a call without waiting for the GPU. A figure is the median run's time for one call.
"""

import argparse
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
CALLS, RUNS = 50, 41

Batch = tuple[Tensor, Tensor, Tensor]
Pair = tuple[str, Callable[[], object], Callable[[], object]]


def microseconds(call: Callable[[], object]) -> float:
    runs = []
    for _ in range(RUNS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        runs.append((time.perf_counter() - start) / CALLS * 1e6)
    return round(statistics.median(runs), 1)


def pair_of(name: str, group: Group, batch: Batch) -> Pair:
    received = group.dispatch(*batch)
    return name, lambda: group.dispatch(*batch), lambda: group.combine(received.tokens, received)


def torch_pairs(batch: Batch) -> Iterator[Pair]:
    tokens, ids, weights = batch
    for name, low_latency, capacity in (("low_latency=True", True, None), ("capacity=N", False, 2 * TOKENS * TOPK)):
        with Group(
            experts=EXPERTS, topk=TOPK, hidden=HIDDEN, max_tokens=TOKENS, low_latency=low_latency, capacity=capacity
        ) as group:
            yield pair_of(f"laneway.torch, {name}", group, batch)
            if not low_latency:
                leaves = tokens.detach().requires_grad_(), ids, weights.detach().requires_grad_()
                yield pair_of(f"laneway.torch, {name}, with gradients", group, leaves)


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
    addition = microseconds(lambda: tokens + tokens)
    if not as_json:
        print(f"{machine['gpu']}, PyTorch {machine['torch']}. x + x costs the host {addition} us.")
        print(f"{'Host time, us':48} Dispatch  Combine")
    for pairs in (torch_pairs, deep_ep_pairs):
        for name, *calls in pairs(batch):
            dispatch, combine = map(microseconds, calls)
            figures = {"calls": name, "dispatch_us": dispatch, "combine_us": combine, "addition_us": addition}
            print(json.dumps(machine | figures) if as_json else f"{name:48} {dispatch:8} {combine:8}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
