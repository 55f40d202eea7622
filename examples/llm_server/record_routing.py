"""Record the routing of a Hugging Face MoE model on a text, as traces for `laneway plan` and `laneway bench`."""

import argparse
import functools
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def record(trace: TextIO, _: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    for ids in inputs[1].tolist():
        print(*ids, sep=",", file=trace)


def open_traces(folder: Path, name: str, layers: int, files: ExitStack) -> dict[int, TextIO]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{name}-layer{layer:02}.csv" for layer in range(layers)]
    return {layer: files.enter_context(path.open("w", encoding="utf-8")) for layer, path in enumerate(paths)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument("texts", nargs="+", type=Path, help="UTF-8 files, which are joined")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--layer", type=int, help="the MoE layer to print, counted from 0; the first unless given")
    which.add_argument("--folder", type=Path, help="write every layer there, as NAME-layerNN.csv")
    parser.add_argument("--name", help="NAME in that folder; the first text's unless given")
    parser.add_argument("--tokens", type=int, default=4096, help="the most to record")
    parser.add_argument("--context", type=int, default=512, help="the text is cut into sequences of this length")
    args = parser.parse_args()
    if min(args.tokens, args.context) < 1:
        parser.error("--tokens and --context must be at least 1")
    if args.name and not args.folder:
        parser.error("--name needs --folder")
    try:
        text = "\n".join(path.read_text(encoding="utf-8-sig") for path in args.texts)
        tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[:, : args.tokens]
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"record_routing: {error}")
    layers = [module for name, module in model.named_modules() if name.endswith(".experts")]
    printed = args.layer or 0
    if not layers:
        parser.error("the model has no MoE layers")
    if not 0 <= printed < len(layers):
        parser.error(f"--layer is {printed}, but the model has {len(layers)} MoE layers")
    if tokens.numel() == 0:
        parser.error("the text is empty")

    with ExitStack() as files, torch.inference_mode():
        traces: dict[int, TextIO] = {printed: sys.stdout}
        if args.folder:
            try:
                traces = open_traces(args.folder, args.name or args.texts[0].stem, len(layers), files)
            except OSError as error:
                sys.exit(f"record_routing: {error}")
        for layer, trace in traces.items():
            print("# laneway routing trace, version 1", file=trace)
            print(f"# layer {layer} of {args.model} in FP32, on sequences of {args.context} tokens", file=trace)
            layers[layer].register_forward_pre_hook(functools.partial(record, trace))
        for sequence in tokens.split(args.context, dim=1):
            model.base_model(sequence, use_cache=False)


if __name__ == "__main__":
    main()
