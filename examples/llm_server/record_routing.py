"""Print one layer's routing of a Hugging Face MoE model on a text, as a trace for `laneway bench --routing`."""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument("texts", nargs="+", type=Path, help="UTF-8 files, which are joined")
    parser.add_argument("--layer", type=int, default=0, help="counted from 0 among the MoE layers")
    parser.add_argument("--tokens", type=int, default=4096, help="the most to record")
    parser.add_argument("--context", type=int, default=512, help="the text is cut into sequences of this length")
    args = parser.parse_args()
    if min(args.tokens, args.context) < 1:
        parser.error("--tokens and --context must be at least 1")
    try:
        text = "\n".join(path.read_text(encoding="utf-8-sig") for path in args.texts)
        tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[:, : args.tokens]
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"record_routing: {error}")
    layers = [module for name, module in model.named_modules() if name.endswith(".experts")]
    if not 0 <= args.layer < len(layers):
        parser.error(f"--layer is {args.layer}, but the model has {len(layers)} MoE layers")
    if tokens.numel() == 0:
        parser.error("the text is empty")

    def record(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        for ids in inputs[1].tolist():
            print(*ids, sep=",")

    layers[args.layer].register_forward_pre_hook(record)
    print("# laneway routing trace, version 1")
    print(f"# layer {args.layer} of {args.model} in FP32, on sequences of {args.context} tokens")
    with torch.inference_mode():
        for sequence in tokens.split(args.context, dim=1):
            model.base_model(sequence, use_cache=False)


if __name__ == "__main__":
    main()
