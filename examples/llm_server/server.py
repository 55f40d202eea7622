"""Serve a Hugging Face mixture-of-experts model, with its experts split over the ranks, to OpenAI's clients."""

import argparse
import asyncio
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from aiohttp import web
from api import Api
from cluster import Cluster, ClusterError
from limits import limited_runner
from scheduler import Scheduler
from steps import FAMILIES, Setup


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub name or a folder")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="bfloat16 on a GPU, else float32")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    numbers = {
        "port": (8000, 0, 65535, "0 takes a free one"),
        "ranks": (4, 1, 64, "processes, which are dealt over the GPUs"),
        "batch": (16, 1, 256, "the sequences that a rank runs at once"),
        "spare-slots": (1, 0, 64, "the room on each rank for replicas of hot experts"),
        "rebalance": (64, 0, 1 << 20, "the steps after which the next layer's experts are placed anew; 0 is never"),
        "queue": (256, 1, 65536, "the requests that may wait or run; more get 429"),
        "context": (8192, 2, 1 << 20, "the most tokens of a prompt and its completion, if the model has as many"),
    }
    for name, (usual, _, _, meaning) in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=usual, help=meaning)
    args = parser.parse_args()
    for name, (_, least, most, _) in numbers.items():
        if not least <= getattr(args, name.replace("-", "_")) <= most:
            parser.error(f"--{name} must be from {least} to {most}")
    return args


def find_model(name: str) -> tuple[Path, Any, Any, set[int]]:
    """Return the model's folder, config, tokenizer and end tokens. Weights are fetched only if they can be used."""
    # The ranks import this file too, and must be able to end with the front before they spend seconds on these.
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    config = AutoConfig.from_pretrained(name)
    if config.model_type not in FAMILIES or config.hidden_act != "silu" or hasattr(config, "quantization_config"):
        raise ValueError(
            f"{name} is a {config.model_type} model, but must be one of {', '.join(FAMILIES)}, unquantized."
        )
    wanted = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=wanted))
    has_own = (folder / "generation_config.json").exists()
    ends = (GenerationConfig.from_pretrained(folder) if has_own else config).eos_token_id
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return folder, config, tokenizer, set(ends if isinstance(ends, list) else [ends])


async def serve(args: argparse.Namespace, cluster: Cluster, api: Api) -> None:
    runner = limited_runner(api.app)
    await runner.setup()
    try:
        await cluster.await_start()
        await web.TCPSite(runner, args.host, args.port).start()
        print(f"llm_server: listening on http://{args.host}:{runner.addresses[0][1]}", file=sys.stderr)
        await api.scheduler.drive()
    finally:
        cluster.end()
        await runner.cleanup()


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        folder, config, tokenizer, end_tokens = find_model(args.model)
        with tempfile.TemporaryDirectory() as scratch:
            shape = (config.num_local_experts, config.num_experts_per_tok, config.hidden_size)
            options = (args.batch, args.spare_slots, args.rebalance, args.dtype)
            cluster = Cluster(Setup(folder, args.ranks, *shape, *options, f"file://{scratch}/store"))
            scheduler = Scheduler(cluster, args.batch, args.queue)
            context = min(args.context, config.max_position_embeddings)
            api = Api(scheduler, tokenizer, args.model, config.vocab_size, context, end_tokens)
            asyncio.run(serve(args, cluster, api))
    except (ClusterError, OSError, ValueError) as error:
        sys.exit(f"llm_server: {error}")
    except KeyboardInterrupt:
        print("llm_server: the server has stopped", file=sys.stderr)


if __name__ == "__main__":
    main()
