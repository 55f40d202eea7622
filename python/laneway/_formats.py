"""The quantized forms of rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from laneway import _binding


class Format(NamedTuple):
    """E4M3 values, with a scale for each block of a row."""

    number: int
    block: int
    scale_dtype: torch.dtype

    def scales_in(self, hidden: int) -> int:
        return (hidden + self.block - 1) // self.block

    def dequantize(self, values: Tensor, scales: Tensor) -> Tensor:
        factors = torch.exp2(scales.float() - 127) if self.scale_dtype == torch.uint8 else scales
        return (values.float() * factors.repeat_interleave(self.block, dim=1)[:, : values.shape[1]]).bfloat16()


DISPATCHED = {
    "fp8": Format(_binding.FP8_BLOCK128, 128, torch.float32),
    "fp8_ue8m0": Format(_binding.FP8_BLOCK128_UE8M0, 128, torch.uint8),
    "mxfp8": Format(_binding.MXFP8, 32, torch.uint8),
}
COMBINED = {"mxfp8": _binding.MXFP8, "nvfp4": _binding.NVFP4}
