"""A Hugging Face MoE model in which each rank holds only its own experts, and Laneway brings it their tokens."""

import contextlib
import importlib
import re
from pathlib import Path
from typing import Any

import torch
from laneway.torch import Group
from safetensors import safe_open
from steps import FAMILIES
from torch import Tensor
from torch.nn.functional import linear, silu
from transformers import AutoModelForCausalLM


class SplitExperts(torch.nn.Module):
    """One layer's experts. It has no parameters, so transformers reads none of their weights."""

    group: Group
    """Set before each step: one of high throughput for prefill, and one of low latency for decoding."""
    _is_hf_initialized = True

    def __init__(self, _config: object) -> None:
        super().__init__()
        self.matrices: list[tuple[Tensor, Tensor]] = []

    def forward(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        received = self.group.dispatch(tokens, ids, weights)
        offsets, counts = torch.stack([received.offsets, received.counts]).tolist()
        for (gate_up, down), offset, count in zip(self.matrices, offsets, counts, strict=True):
            if count:
                rows = received.tokens[offset : offset + count]
                gate, up = linear(rows, gate_up).chunk(2, dim=-1)
                rows.copy_(linear(silu(gate) * up, down))
        return self.group.combine(received.tokens, received)


class Checkpoint:
    """Reads single experts from safetensors files, which have a tensor for each layer's experts or for each expert."""

    def __init__(self, folder: Path, opened: contextlib.ExitStack) -> None:
        self.slices: dict[str, Any] = {}
        for path in folder.glob("*.safetensors"):
            file = opened.enter_context(safe_open(path, "pt"))
            for key in file.keys():  # noqa: SIM118 - it is no dict
                self.slices[re.sub(r".*layers\.(\d+)\.\w+\.", r"\1.", key)] = file.get_slice(key)

    def expert(self, layer: int, expert: int) -> tuple[Tensor, Tensor]:
        """Return the gate's matrix stacked on the up projection's, and the down projection's."""
        for names in (("input_linear.weight", "output_linear.weight"), ("experts.gate_up_proj", "experts.down_proj")):
            if f"{layer}.{names[0]}" in self.slices:
                return self.slices[f"{layer}.{names[0]}"][expert], self.slices[f"{layer}.{names[1]}"][expert]
        for parts in (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")):
            keys = [f"{layer}.experts.{expert}.{part}.weight" for part in parts]
            if keys[0] in self.slices:
                gate, up, down = (self.slices[key][:] for key in keys)
                return torch.cat([gate, up]), down
        raise ValueError(f"the safetensors files have no weights for expert {expert} of layer {layer}.")


def load_split_model(folder: Path, group: Group, dtype: torch.dtype, attention: str) -> tuple[Any, list[SplitExperts]]:
    """Return the model on the group's device, and its layers of experts."""
    # transformers' own `register_patch_mapping` imports parts of other models, which need torchvision.
    for family, name in FAMILIES.items():
        setattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name, SplitExperts)
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation=attention, output_loading_info=True
    )
    model, report = loaded
    if report["missing_keys"]:
        raise ValueError(f"the safetensors files lack {min(report['missing_keys'])}.")
    layers = {name: module for name, module in model.named_modules() if isinstance(module, SplitExperts)}
    with contextlib.ExitStack() as opened:
        checkpoint = Checkpoint(folder, opened)
        for name, layer in layers.items():
            number = int(re.findall(r"layers\.(\d+)", name)[0])
            for expert in group.local_experts:
                gate_up, down = checkpoint.expert(number, expert)
                layer.matrices.append((gate_up.to(group.device, dtype), down.to(group.device, dtype)))
    return model.to(group.device), list(layers.values())
