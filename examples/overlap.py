"""Time a layer of SwiGLU experts with its transfers beside its matrix products, and in series.

laneway run -- python overlap.py --scale-model                # a node of 8 GPUs, modelled on one
laneway run -- torchrun --nproc-per-node 8 overlap.py         # a real node
laneway run --emulate -- python overlap.py --scale-model      # no GPU: checks a tiny layer, and gives no times
"""

import argparse
import functools
import json
import os

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from laneway.triton import nanoseconds
from overlap_layers import Layers, Shape
from scale_model import (
    MODEL_SMS,
    RANKS,
    SCALE,
    TRANSFER_SMS,
    Json,
    Step,
    device_name,
    gathered,
    give_head_start,
    layer_sms,
    load_kernels,
    microseconds,
    model_streams,
)
from thread_ranks import VARIABLES, Rank, run_threads
from torch import Tensor

PRESETS = {
    "deepseek-v3": Shape(7168, 256, 8, 2048),
    "qwen3-235b": Shape(4096, 128, 8, 1536),
    "qwen3-30b": Shape(2048, 128, 8, 768),
    "tiny": Shape(320, 16, 2, 64, tokens=24, alignment=1),
}


@triton.jit
def stamp(time: tl.tensor) -> None:
    tl.store(time, nanoseconds())


def digests(results: tuple[Tensor, ...]) -> Tensor:
    """Sums of the bits of each row, since two sets of gradients would not fit the GPU."""
    return torch.cat([result.view(torch.int32).sum(-1, dtype=torch.int32).flatten() for result in results])


def has_same_bits(layers: Layers) -> Tensor:
    found = [digests((layers.forward(overlap), *layers.training(overlap))) for overlap in (False, True)]
    return (found[0] == found[1]).all()


def timeline(layers: Layers) -> Tensor:
    """The GPU's nanoseconds before and after the layer, and then those of its tiles."""
    ends = torch.zeros(4, dtype=torch.int64, device="cuda")
    give_head_start()
    layers.forward(overlap=True)
    stamp[(1,)](ends)
    tiles = layers.experts.time_tiles(*layers.batch)
    stamp[(1,)](ends[2:])
    return torch.cat([ends, tiles.flatten()])


def forward_steps(rank: Rank, layers: Layers) -> dict[str, Step]:
    received = layers.dispatch()
    inner = received.tokens[:, : layers.shape.inner].contiguous()
    return {
        "series_us": functools.partial(layers.forward, False),
        "overlapped_us": functools.partial(layers.forward, True),
        "grouped_mm_series_us": layers.grouped_mm_layer,
        "two_halves_us": functools.partial(layers.two_halves, rank.streams),
        "gemms_us": functools.partial(layers.products, received),
        "grouped_mm_gemms_us": functools.partial(layers.grouped_mm, received, inner),
    }


def measure(rank: Rank, layers: Layers, rounds: int, scale: int, with_timeline: bool) -> Json:
    shape, margin = layers.shape, 1 << 28
    rows, inner = 2 * shape.capacity * shape.hidden, 2 * shape.capacity * shape.inner
    rank.reserve(3 * rows + 5 * inner + 2 * sum(map(torch.numel, layers.experts.parameters())) + 2 * margin, 0)
    same = has_same_bits(layers)
    rank.meet()
    if not all(gathered(rank, bool(same))):
        raise RuntimeError("the overlap has changed a result")
    if not rank.streams:
        return {"verified": True}
    steps: dict[str, Step] = {
        "training_series_us": functools.partial(layers.training, False),
        "training_overlapped_us": functools.partial(layers.training, True),
    }
    times = microseconds(rank, steps, rounds)
    rank.reserve(3 * rows + 6 * inner + margin, 2 * rows + margin)
    times = microseconds(rank, forward_steps(rank, layers), rounds) | times
    result: Json = {"verified": True} | {name: round(time / scale, 1) for name, time in times.items()}
    if with_timeline:
        rank.meet()
        stamps = timeline(layers)
        rank.meet()
        before, _, after, _ = stamps[:4].tolist()
        products = [
            [
                [program, *(round((time - before) / 1000 / scale, 1) for time in rest)]
                for program, *rest in tiles
                if rest[0]
            ]
            for tiles in stamps[4:].view(2, -1, 4).tolist()
        ]
        result["timeline"] = {
            "end_us": round((after - before) / 1000 / scale, 1),
            "transfer_sms": layers.group.sms,
            "tiles": products,
        }
    layers.group.check()
    return result


def report(preset: str, result: Json, options: argparse.Namespace) -> None:
    device = device_name()
    if options.json:
        print(json.dumps({"preset": preset, "device": device, "scale_model": options.scale_model} | result), flush=True)
        return
    modelled = " These times are modelled, and no real link was used." * (options.scale_model and len(result) > 1)
    print(f"{preset} on {device}: the overlap changes no bit.{modelled}")
    for name, time in result.items():
        if name.endswith("_us"):
            print(f"  {name:24}{time:10}", flush=True)


def run(rank: Rank, options: argparse.Namespace, preset: str, sms: int, scale: int) -> None:
    layers = Layers(rank.members, PRESETS[preset], sms, TRANSFER_SMS // scale)
    with layers.group:
        result = measure(rank, layers, options.rounds, scale, options.timeline)
        rank.meet()
    if rank.members.rank() == 0:
        report(preset, result, options)


def run_alone(rank: Rank, shape: Shape, with_timeline: bool) -> None:
    layers = Layers(rank.members, shape._replace(experts=shape.experts // RANKS), MODEL_SMS, TRANSFER_SMS // SCALE)
    with layers.group:
        measure(rank, layers, 1, SCALE, with_timeline)


def run_model(options: argparse.Namespace) -> None:
    streams = model_streams()
    for preset in options.preset:
        load_kernels(streams[0], functools.partial(run_alone, shape=PRESETS[preset], with_timeline=options.timeline))
        run_threads(streams, functools.partial(run, options=options, preset=preset, sms=layer_sms(), scale=SCALE))


def run_launched(options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    assert dist.group.WORLD is not None
    rank = Rank(dist.group.WORLD, [torch.cuda.current_stream(), torch.cuda.Stream(priority=-1)])  # type: ignore[no-untyped-call]
    for preset in options.preset:
        run(rank, options, preset, torch.cuda.get_device_properties().multi_processor_count, 1)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--scale-model", action="store_true", help="run 8 ranks as threads on one GPU, with a paced link"
    )
    parser.add_argument(
        "--preset", choices=PRESETS, nargs="+", help="by default the three models, or without a GPU tiny"
    )
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N", help="timed rounds")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each preset")
    parser.add_argument("--timeline", action="store_true", help="add the times of rank 0's tiles to the JSON")
    options = parser.parse_args()
    if options.scale_model:
        os.environ.update(VARIABLES | dict(os.environ))
    elif "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
        parser.error("start it with torchrun on GPUs, or pass --scale-model.")
    options.preset = options.preset or (list(PRESETS)[:-1] if torch.cuda.is_available() else ["tiny"])
    (run_model if options.scale_model else run_launched)(options)


if __name__ == "__main__":
    main()
