"""One batch on each rank, and what DeepEP's interface promises for it, worked out in plain PyTorch."""

import plain_layer as plain
import torch
import torch.distributed as dist

EXPERTS, TOPK, HIDDEN, MAX_TOKENS = plain.EXPERTS, plain.TOPK, 384, plain.MAX_TOKENS


def device():
    return torch.device("cuda" if torch.cuda.is_available() and not plain.emulated() else "cpu")


def same(found, wanted):
    assert found.dtype == wanted.dtype
    if found.dtype == torch.float8_e4m3fn:
        found, wanted = found.view(torch.uint8), wanted.view(torch.uint8)
    torch.testing.assert_close(found.cpu(), wanted.cpu(), rtol=0, atol=0)


def quantized(tokens):
    """Return E4M3 rows and FP32 scales."""
    blocks = tokens.float().unflatten(1, (-1, 128))
    scales = blocks.abs().amax(2).clamp_min(1e-4) / 448
    return (blocks / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def dequantized(rows, scales):
    if scales.dtype == torch.int32:
        scales = torch.exp2(
            scales.clone(memory_format=torch.contiguous_format).view(torch.uint8)[..., : rows.shape[-1] // 128].float()
            - 127
        )
    return (rows.float() * scales.repeat_interleave(128, -1)).bfloat16()


def gain(experts):
    """All that an expert does is multiply by this."""
    return 1 + experts / 4


class Case:
    def __init__(self, counts=(24, 17), seed=0, hidden=HIDDEN):
        self.rank, self.local = dist.get_rank(), EXPERTS // len(counts)
        self.first = self.rank * self.local
        batches = [plain.batch(seed + 10 * rank, count) for rank, count in enumerate(counts)]
        self.all_tokens = [plain.numbers(seed + rank, count, hidden).bfloat16() for rank, count in enumerate(counts)]
        self.all_ids, self.all_weights = [batch.ids for batch in batches], [batch.weights.float() for batch in batches]
        self.inputs = self.x, self.ids, self.weights = [
            own[self.rank].to(device(), copy=True) for own in (self.all_tokens, self.all_ids, self.all_weights)
        ]

        ids = torch.cat(self.all_ids) - self.first
        self.local_ids = torch.where((ids >= 0) & (ids < self.local), ids, -1)
        self.arrives = (self.local_ids >= 0).any(1)
        self.counts = [int((self.local_ids == expert).sum()) for expert in range(self.local)]

    def flat(self, parts):
        """Return the rows of all ranks' `parts` that come here."""
        return torch.cat(list(parts))[self.arrives]

    def of_expert(self, expert, parts):
        return torch.cat(list(parts))[(self.local_ids == expert).any(1)]

    def check_flat(self, rows, ids, weights):
        count = int(self.arrives.sum())
        same(rows[:count], self.flat(self.all_tokens))
        same(ids[:count], self.local_ids[self.arrives])
        same(weights[:count], torch.where(self.local_ids >= 0, torch.cat(self.all_weights), 0)[self.arrives])

    def run_flat(self, rows, ids, weights):
        factors = torch.where(ids >= 0, weights * gain(ids + self.first), 0).sum(1, keepdim=True)
        return (rows * factors).bfloat16()

    def run_expanded(self, rows, weights, handle):
        ends, alignment = handle.psum_num_recv_tokens_per_expert, handle.expert_alignment
        experts = torch.searchsorted(ends + -ends % alignment, torch.arange(len(rows), device=rows.device), right=True)
        return (rows * (weights * gain(experts + self.first))[:, None]).bfloat16()

    def run_blocks(self, rows):
        rows = dequantized(*rows) if isinstance(rows, tuple) else rows
        return (rows * gain(torch.arange(self.local, device=rows.device) + self.first)[:, None, None]).bfloat16()

    def check_sums(self, sums, without=(), tolerance=2e-2):
        tokens, ids, weights = self.all_tokens[self.rank], self.all_ids[self.rank], self.all_weights[self.rank]
        kept = (ids >= 0) & ~torch.isin(ids // self.local, torch.tensor(without, dtype=torch.int64))
        terms = torch.where(kept, weights * gain(ids), 0).double()
        error = (sums.cpu().double() - tokens * terms.sum(1, keepdim=True)).abs()
        assert sums.shape == tokens.shape
        assert (error <= tolerance * (tokens.abs() + 0.01) * terms.abs().sum(1, keepdim=True)).all()
