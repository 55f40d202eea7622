"""The reference of the two servers: a wide layer whose experts work element by element, and the formats of FP8."""

from typing import NamedTuple

import plain_layer as plain
import torch
from rank import LOCAL_EXPERTS, OWN_EXPERTS, RANK, compare

# DeepSeek-V3's width, at which a row of packed scales is no multiple of 16 bytes.
HIDDEN, BLOCK, MAX_TOKENS = 7168, 128, 8
E4M3, E4M3_MAX, EXPONENT_BIAS = torch.float8_e4m3fn, 448, 127
SCALE_DTYPES = {"fp8": torch.float32, "ue8m0": torch.int32, "mxfp8": torch.uint8}
GAINS = plain.numbers(7, plain.EXPERTS, HIDDEN).float()
# A batch size for each rank.
STEPS = [(8, 5), (0, 3), (1, 0), (0, 0)]


class Batch(NamedTuple):
    tokens: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor

    def check(self, output, experts=plain.EXPERTS):
        """Only the first `experts` take part."""
        wanted = weighted_sum(self.tokens.double(), self.ids, self.weights, GAINS[:experts])
        assert output.dtype == torch.bfloat16
        compare("output", output, wanted, torch.bfloat16)


def batch(seed, counts):
    """FP8 holds these tokens exactly, so one reference serves all formats. Their scales differ from block to block."""
    seed, count = 100 * seed + 10 * RANK, counts[RANK]
    blocks = (plain.numbers(seed + 4, count, HIDDEN // BLOCK, BLOCK) * 64).round().to(E4M3).float()
    blocks[:, :, 0] = E4M3_MAX
    scales = (plain.numbers(seed + 5, count, HIDDEN // BLOCK, 1).round() - 7).exp2()
    routing = plain.batch(seed, count)
    return Batch((blocks * scales).flatten(1).bfloat16(), routing.ids, routing.weights.float())


def weighted_sum(rows, ids, weights, gains):
    shares = [torch.where(ids == expert, weights, 0).sum(1, keepdim=True) for expert in range(len(gains))]
    return sum(share * torch.tanh(rows * gain) for share, gain in zip(shares, gains, strict=True))


def quantize(tokens, block, column_major_scales=False, scale_tma_aligned=False, scale_ue8m0=False):
    """Stands in for the servers' GPU kernels, whose keywords it takes."""
    blocks = tokens.float().unflatten(1, (-1, block))
    scales = blocks.abs().amax(2).clamp_min(1e-10) / E4M3_MAX
    if scale_ue8m0:
        scales = scales.log2().ceil().exp2()
    rows = (blocks / scales[:, :, None]).flatten(1).to(E4M3)
    if scale_ue8m0:
        scales = (scales.log2() + EXPONENT_BIAS).to(torch.uint8).view(torch.int32)
    if column_major_scales:
        height = len(scales) + (-len(scales) % 4 if scale_tma_aligned else 0)
        scales = scales.new_empty_strided(scales.shape, (1, height)).copy_(scales)
    return rows, scales


def dequantize(rows, scales, form):
    """It also checks that the rows have come in the format that the scenario asked for."""
    if form == "bf16":
        assert (rows.dtype, scales) == (torch.bfloat16, None)
        return rows.float()
    assert (rows.dtype, scales.dtype) == (E4M3, SCALE_DTYPES[form])
    if form != "fp8":
        exponents = scales.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        scales = (exponents.float() - EXPONENT_BIAS).exp2()
    return rows.float() * scales.repeat_interleave(HIDDEN // scales.shape[-1], -1)


def run_flat(rows, local_ids, weights):
    """A row gets the weighted sum of its local experts."""
    return weighted_sum(rows, local_ids, weights, GAINS[OWN_EXPERTS]).bfloat16()


def run_batched(rows, scales, counts, form):
    """Each expert has its own rows. Those beyond its count become NaN, which a combine must not read."""
    assert rows.shape[0] == LOCAL_EXPERTS
    assert scales is None or scales.mT.is_contiguous(), "DeepGEMM reads the scales by column"
    used = torch.arange(rows.shape[1]) < counts[:, None]
    results = torch.tanh(dequantize(rows, scales, form) * GAINS[OWN_EXPERTS, None])
    return torch.where(used[:, :, None], results, torch.nan).bfloat16()
