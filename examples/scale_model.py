"""A node of 8 GPUs modelled on one: ranks that are threads with SMs of their own, a paced link, and their times."""

import os
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from thread_ranks import Rank, lone_rank, partitioned_streams

# In the model a rank has its whole batch, but an eighth of a GPU and of a link. Its times are divided by 8.
RANKS = SCALE = 8
MODEL_SMS = TRANSFER_SMS = 16
PACED_LINK = dict.fromkeys(("LANEWAY_PACE_GBPS", "LANEWAY_LINK_GBPS"), str(370 / SCALE)) | {
    "LANEWAY_PACE_LATENCY_US": "1.5"
}
CALLS = 2

Json = dict[str, Any]
Step = Callable[[], object]


def model_streams() -> list[list[torch.cuda.Stream]]:
    """Return those of each rank. The emulator has none."""
    if not torch.cuda.is_available():
        return [[] for _ in range(RANKS)]
    streams = partitioned_streams(RANKS, MODEL_SMS)
    torch._C._set_sm_carveout_experimental(torch.cuda.get_device_properties().multi_processor_count - MODEL_SMS)
    return streams


def layer_sms() -> int:
    return MODEL_SMS if torch.cuda.is_available() else 3


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "the emulator"


def load_kernels(streams: list[torch.cuda.Stream], every_step: Callable[[Rank], None]) -> None:
    """On a GPU, run them on one rank, which waits for nobody and has no link. Later groups get the paced link."""
    if not streams:
        return
    for name in PACED_LINK:
        os.environ.pop(name, None)
    with torch.cuda.stream(streams[0]):
        every_step(lone_rank(streams))
    torch.cuda.empty_cache()
    os.environ.update(PACED_LINK)


def give_head_start() -> None:
    """Hold the stream for about 130 ms, so that the time which the host takes to queue the work does not count."""
    torch.cuda._sleep(250_000_000)  # type: ignore[no-untyped-call]


def gathered(rank: Rank, own: Any) -> list[Any]:  # noqa: ANN401
    values = [own] * rank.members.size()
    dist.all_gather_object(values, own, group=rank.members)
    return values


def microseconds(rank: Rank, steps: dict[str, Step], rounds: int) -> dict[str, float]:
    """The median over the rounds of the slowest rank. The steps take turns, and an untimed call aligns the ranks."""
    laps: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            start.record()
            end.record()
            rank.meet()
            give_head_start()
            for call in range(1 + CALLS):
                step()
                (end if call else start).record()
            end.synchronize()
            laps[name].append(max(gathered(rank, start.elapsed_time(end))) * 1000 / CALLS)
    return {name: statistics.median(times) for name, times in laps.items()}
