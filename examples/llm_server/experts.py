"""A Hugging Face MoE model in which each rank holds only its own experts, and Laneway brings it their tokens."""

import contextlib
import functools
import importlib
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from laneway.torch import Group, Placement
from safetensors import safe_open
from steps import FAMILIES
from torch import Tensor
from torch.nn.functional import grouped_mm, silu
from transformers import AutoModelForCausalLM


class SplitExperts(torch.nn.Module):
    """One layer's experts. It has no parameters, so transformers reads none of their weights."""

    group: Group
    """Set before each step: one of high throughput for prefill, and one of low latency for decoding."""
    _is_hf_initialized = True

    def __init__(self, _config: object) -> None:
        super().__init__()

    def load(self, group: Group, read: Callable[[int], tuple[Tensor, Tensor]]) -> None:
        """Fill this rank's first slots with its experts, whose two matrices `read` gives."""
        self.placement = Placement(group)
        self.counts = torch.zeros(group.slots, dtype=torch.int64, device=group.device)
        self.gate_up, self.down = (
            torch.zeros(group.slots, *matrix.shape, dtype=group.dtype, device=group.device) for matrix in read(0)
        )
        for slot, expert in enumerate(group.local_experts):
            self.gate_up[slot], self.down[slot] = read(expert)

    def forward(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        received = self.group.dispatch(tokens, ids, weights, placement=self.placement)
        self.counts += received.counts
        ends = (received.offsets + received.counts).int()
        gate, up = grouped_mm(received.tokens, self.gate_up.mT, offs=ends).chunk(2, dim=-1)
        return self.group.combine(grouped_mm(silu(gate) * up, self.down.mT, offs=ends), received)

    def rebalance(self) -> list[int]:
        """Collective. Place the experts by their rows since the last time, and return those that have replicas."""
        table = self.placement.choose(self.counts)
        self.placement.move(table, [self.gate_up, self.down])
        self.counts.zero_()
        return [expert for expert, copies in Counter(table.flatten().tolist()).items() if expert >= 0 and copies > 1]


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
            layer.load(group, functools.partial(checkpoint.expert, number))
    return model.to(group.device), list(layers.values())
