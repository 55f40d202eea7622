"""Time a layer of experts on recorded routing, with the experts in order and with a table fitted on another trace.

It models a node of 8 GPUs on one, as overlap.py does, and prints a line of JSON for each pair of traces.

laneway run -- python balance.py FIT.csv RUN.csv [FIT.csv RUN.csv ...]
laneway run --emulate -- python balance.py FIT.csv RUN.csv   # no GPU: checks a tiny layer, and gives no times
"""

import argparse
import functools
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from overlap_layers import Layers, Shape
from scale_model import (
    RANKS,
    SCALE,
    TRANSFER_SMS,
    Json,
    Step,
    device_name,
    gathered,
    layer_sms,
    load_kernels,
    microseconds,
    model_streams,
)
from thread_ranks import VARIABLES, Rank, run_threads
from torch import Tensor

SCHEDULES = {"series": False, "overlapped": True}
SUMS = ("invariant", "by_rank")


class Pair(NamedTuple):
    paths: tuple[Path, Path]
    fitted: Tensor
    """[tokens, topk]: the ids on which the table is fitted."""
    batches: Tensor
    """[ranks, tokens, topk]: those that are timed."""


class Run(NamedTuple):
    output: Tensor
    """Some of its rows, on the CPU."""
    figures: Json


def read_trace(path: Path) -> Tensor:
    lines = [line for line in path.read_text().splitlines() if line.strip() and not line.startswith("#")]
    ids = [[int(word) for word in line.split(",")] for line in lines]
    if len({len(row) for row in ids}) != 1:
        raise ValueError(f"{path} must have lines with equally many expert ids")
    return torch.tensor(ids)


def read_pair(paths: tuple[Path, Path], tokens: int) -> Pair:
    """The ranks take consecutive tokens of the trace, which starts again at its end."""
    fitted, timed = map(read_trace, paths)
    return Pair(paths, fitted, timed[torch.arange(RANKS * tokens) % len(timed)].view(RANKS, tokens, -1))


def count_picks(ids: Tensor, experts: int) -> Tensor:
    return ids[ids >= 0].bincount(minlength=experts)


def shape_for(pairs: list[Pair]) -> Shape:
    """DeepSeek-V3's experts, or tiny ones, with room for the busiest rank of any trace."""
    _, tokens, topk = pairs[0].batches.shape
    if any(pair.batches.shape[2] != topk for pair in pairs):
        raise ValueError("the timed traces differ in their top-k")
    experts = 1 + max(int(ids.max()) for pair in pairs for ids in (pair.fitted, pair.batches))
    hidden, inner, alignment = (7168, 2048, 128) if torch.cuda.is_available() else (64, 16, 1)
    loads = (part.sum() for pair in pairs for part in count_picks(pair.batches, experts).tensor_split(RANKS))
    rows = int(max(loads)) + experts * alignment
    return Shape(hidden, experts, topk, inner, tokens, alignment, headroom=math.ceil(4 * rows / (tokens * topk)) / 4)


@torch.no_grad()
def prepare(rank: Rank, layers: Layers, pair: Pair) -> None:
    """Give the layer the pair's batch and table. An expert's matrices follow from its number, so none need move."""
    group, placement, number = layers.group, layers.experts.placement, rank.members.rank()
    tokens, _, weights = layers.batch
    layers.batch = tokens, pair.batches[number].to(group.device), weights
    if placement is not None:
        picks = count_picks(pair.fitted[number::RANKS], layers.shape.experts)
        placement.table.copy_(placement.choose(picks, per="expert"))
    for slot, expert in enumerate(group.local_experts if placement is None else placement.local_experts):
        random = torch.Generator(group.device).manual_seed(RANKS + expert)
        for matrices in layers.experts.parameters():
            matrices[slot].normal_(0, matrices.shape[2] ** -0.5, generator=random)


def measure(rank: Rank, layers: Layers, pair: Pair, rounds: int) -> Run:
    shape, group = layers.shape, layers.group
    rank.meet()
    prepare(rank, layers, pair)
    rank.reserve(2 * shape.capacity * (shape.hidden + shape.inner) + 8 * shape.tokens * shape.hidden + (1 << 27), 0)
    before = group.statistics()
    rank.meet()
    output = layers.forward(overlap=True)
    rank.meet()
    after = group.statistics()
    if after.dropped_rows.item() != 0:
        raise RuntimeError(f"the table for {pair.paths[1]} gives a rank more rows than any has in order")
    loads = gathered(rank, int((after.expert_tokens - before.expert_tokens).sum()))
    figures: Json = {"imbalance": round(max(loads) * len(loads) / sum(loads), 3)}
    if rank.streams:
        steps: dict[str, Step] = {name: functools.partial(layers.forward, on) for name, on in SCHEDULES.items()}
        figures |= {f"{name}_us": round(time / SCALE, 1) for name, time in microseconds(rank, steps, rounds).items()}
    group.check()
    return Run(output[:: 1 + len(output) // 64].cpu().float(), figures)


def measure_all(rank: Rank, shape: Shape, pairs: list[Pair], rounds: int, **options: Any) -> list[Run]:  # noqa: ANN401
    layers = Layers(rank.members, shape, layer_sms(), TRANSFER_SMS // SCALE, **options)
    with layers.group:
        runs = [measure(rank, layers, pair, rounds) for pair in pairs]
        rank.meet()
    rank.meet()
    return runs


def compare(rank: Rank, in_order: Run, placed: Run) -> Json:
    """The sums are rounded at other points, so the outputs differ in their last bits."""
    if not all(gathered(rank, bool(placed.output.dist(in_order.output) <= 0.01 * in_order.output.norm()))):
        raise RuntimeError("the placement has changed a result")
    timed = [name for name in SCHEDULES if f"{name}_us" in placed.figures]
    gains = {f"{name}_gain": round(in_order.figures[f"{name}_us"] / placed.figures[f"{name}_us"], 3) for name in timed}
    return placed.figures | gains


def run(rank: Rank, shape: Shape, pairs: list[Pair], options: argparse.Namespace) -> None:
    measure_with = functools.partial(measure_all, rank, shape, pairs, options.rounds)
    in_order = measure_with()
    placed = {name: measure_with(tables=True, spare_slots=options.spare_slots, sum=name) for name in SUMS}
    for at, pair in enumerate(pairs):
        result = {
            "fitted_on": pair.paths[0].name, "trace": pair.paths[1].name, "device": device_name(), "scale_model": True,
            "hidden": shape.hidden, "inner": shape.inner, "experts": shape.experts, "topk": shape.topk,
            "tokens": shape.tokens, "spare_slots": options.spare_slots, "in_order": in_order[at].figures,
        } | {name: compare(rank, in_order[at], runs[at]) for name, runs in placed.items()}  # fmt: skip
        if rank.members.rank() == 0:
            print(json.dumps(result), flush=True)


def run_alone(rank: Rank, shape: Shape, pair: Pair, spare_slots: int) -> None:
    """The products are compiled for a number of slots, so it has as many as any rank will."""
    fewest, most = shape.experts // RANKS, math.ceil(shape.experts / RANKS)
    for experts in {max(slots, shape.topk) for slots in (fewest, most, most + spare_slots)}:
        measure_all(rank, shape._replace(experts=experts), [pair._replace(batches=pair.batches % experts)], rounds=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", type=Path, nargs="+", help="pairs: one to fit the table on, and one to time")
    usual = 4096 if torch.cuda.is_available() else 8
    parser.add_argument("--tokens", type=int, default=usual, metavar="N", help=f"of each rank; by default {usual}")
    parser.add_argument("--spare-slots", type=int, choices=range(65), default=1, metavar="N", help="on each rank")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="timed rounds")
    options = parser.parse_args()
    if len(options.traces) % 2 != 0 or options.tokens < 1:
        parser.error("it takes traces in pairs, and at least one token.")
    os.environ.update(VARIABLES | dict(os.environ))
    try:
        pairs = [read_pair(paths, options.tokens) for paths in zip(*[iter(options.traces)] * 2, strict=True)]
        shape = shape_for(pairs)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use the traces: {error}")
    streams = model_streams()
    load_kernels(streams[0], functools.partial(run_alone, shape=shape, pair=pairs[0], spare_slots=options.spare_slots))
    run_threads(streams, functools.partial(run, shape=shape, pairs=pairs, options=options))


if __name__ == "__main__":
    main()
