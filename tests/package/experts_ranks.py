"""What each rank of test_experts.py runs: `laneway.experts` and `laneway.triton` beside a plain layer."""

from datetime import timedelta

import plain_layer as plain
import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from laneway import Error
from laneway.experts import SwiGluExperts
from laneway.torch import Signal
from laneway.triton import mark_block, wait_for_tile
from programs import IS_FULL
from torch.utils.checkpoint import checkpoint
from torch_case import Case, in_slots, make_group, shuffled_table

# Two tiles of columns in each product, of which the second is short.
HIDDEN, INNER, TOKENS = 328, 264, 200


def make_experts(overlap=True, **options):
    group = make_group(**{"hidden": HIDDEN, "max_tokens": TOKENS, "dtype": torch.bfloat16} | options)
    experts = SwiGluExperts(group, INNER, overlap=overlap, sms=8)
    with torch.no_grad():
        for parameter, whole in zip(experts.parameters(), all_matrices(), strict=True):
            parameter.copy_(in_slots(whole, group, experts.placement))
    return experts


def all_matrices():
    return plain.numbers(1, plain.EXPERTS, 2 * INNER, HIDDEN) / 16, plain.numbers(2, plain.EXPERTS, HIDDEN, INNER) / 16


def batch_of(seed, count):
    """Expert 1 gets more than a tile of rows, and expert 2 none."""
    _, ids, weights, _ = plain.batch(seed, count)
    ids[ids == 2] = 1
    return plain.Batch(plain.numbers(seed + 1, count, HIDDEN), ids, weights, plain.numbers(seed + 3, count, HIDDEN))


def reference(experts, counts, seed):
    matrices = [matrix.requires_grad_() for matrix in all_matrices()]
    for rank, count in enumerate(counts):
        tokens, ids, weights, output_grads = batch_of(seed + 10 * rank, count).to("cpu", torch.float64)
        output = torch.zeros_like(tokens)
        for expert, (gate_up, down) in enumerate(zip(*matrices, strict=True)):
            gate, up = (tokens @ gate_up.T).chunk(2, 1)
            output = output + (weights * (ids == expert)).sum(1, keepdim=True) * (
                torch.nn.functional.silu(gate) * up @ down.T
            )
        output.backward(output_grads)
        if rank == dist.get_rank():
            wanted = [output, tokens.grad, weights.grad]
    return wanted + [in_slots(matrix.grad, experts.group, experts.placement).cpu() for matrix in matrices]


def own_batch(experts, counts, seed=0):
    return batch_of(seed + 10 * dist.get_rank(), counts[dist.get_rank()]).to(experts.group.device, torch.bfloat16)


def step(experts, batch, layer=None):
    # Whatever the layer allocates then starts as NaN.
    [torch.full((size,), torch.nan, device=experts.group.device) for size in (1 << 12, 1 << 16, 1 << 18) * 8]
    output = (experts if layer is None else layer)(*batch[:3])
    leaves = [leaf for leaf in (batch.tokens, batch.weights, *experts.parameters()) if leaf.requires_grad]
    return [output, *torch.autograd.grad(output, leaves, batch.output_grads)]


def compare(found, wanted):
    for tensor, value in zip(found, wanted, strict=False):
        plain.assert_close(tensor, value, torch.bfloat16)


def check(experts, counts, layer=None):
    found = step(experts, own_batch(experts, counts), layer)
    if experts.placement is not None:
        experts.placement.sum_gradients(found[3:])
    compare(found, reference(experts, counts, 0))
    return found


def outputs_and_gradients_with_the_bits_of_the_series():
    experts = make_experts(capacity=700)
    with experts.group:
        overlapped = check(experts, (TOKENS, 37))
        experts.overlap = False
        assert all(map(torch.equal, overlapped, step(experts, own_batch(experts, (TOKENS, 37)))))
        experts.overlap = True
        with torch.no_grad():
            assert torch.equal(overlapped[0], experts(*own_batch(experts, (TOKENS, 37))[:3]))


def padding_and_empty_batches():
    experts = make_experts(alignment=128, stage_whole_batch=True)
    with experts.group:
        for counts in ((20, 0), (0, 0)):
            check(experts, counts)


def frozen_and_recomputed():
    experts = make_experts(capacity=TOKENS).requires_grad_(False)
    with experts.group:
        assert len(check(experts, (9, 12), lambda *batch: checkpoint(experts, *batch, use_reentrant=False))) == 3


def rows_beyond_the_capacity_are_dropped():
    experts = make_experts(max_tokens=30, capacity=30)
    with experts.group as group:
        batch = own_batch(experts, (30, 30))
        found = step(experts, batch)
        assert all(tensor.isfinite().all() for tensor in found)
        with torch.no_grad():
            received = group.dispatch(*batch[:3])
            compare(found, [group.combine(experts.compute(received), received).cpu().double()])
        assert group.statistics().dropped_rows > 0


def compiled():
    experts = make_experts(capacity=TOKENS)
    with experts.group:
        check(experts, (9, 12), torch.compile(experts, fullgraph=True, backend="aot_eager"))


def a_move_changes_no_bit_of_a_token():
    experts = make_experts(capacity=TOKENS, spare_slots=2)
    # Triton's interpreter takes long over the matrices' gradients.
    experts.requires_grad_(IS_FULL or not plain.emulated())
    with experts.group as group:
        in_order = step(experts, own_batch(experts, (9, 12)))
        experts.placement.move(shuffled_table(group, 1), experts.parameters())
        assert all(map(torch.equal, in_order[:3], check(experts, (9, 12))))


def mistakes_are_named():
    experts = make_experts(capacity=TOKENS)
    with experts.group as group:
        tokens, ids, weights, _ = own_batch(experts, (3, 3))
        with pytest.raises(Error, match="multiples of 8"):
            SwiGluExperts(group, 12)
        with pytest.raises(Error, match="hidden is 328"):
            experts(tokens[:, :8], ids, weights)
        with pytest.raises(Error, match="max_tokens is 200"):
            experts(*(tensor.repeat(70, 1) for tensor in (tokens, ids, weights)))
        with pytest.raises(Error, match=r"gate_up is a 3D torch\.float32"):
            SwiGluExperts(group, 8).float()(tokens, ids, weights)
        flags = torch.full((1,), -1, dtype=torch.int32, device=group.device)
        with pytest.raises(Error, match="must be a Signal"):
            group.dispatch(tokens, ids, weights, signal=flags)
        with pytest.raises(Error, match=r"signal\.flags has 1 entries"):
            group.dispatch(tokens, ids, weights, signal=Signal(flags, 4))
        check(experts, (3, 3))
    with make_group() as group, pytest.raises(Error, match="a group in bfloat16"):
        SwiGluExperts(group, 8)


@triton.jit
def double(rows, results, total, tile_flags, block_flags, watch, came, hidden: tl.constexpr):
    """A program for each tile of 4 rows."""
    tile, count = tl.program_id(0), tl.load(total)
    if tile * 4 < count:
        tl.store(came + tile, wait_for_tile(tile_flags, tile, watch))
        row = tile * 4 + tl.arange(0, 4)[:, None]
        at = row * hidden + tl.arange(0, hidden)[None, :]
        tl.store(results + at, 2 * tl.load(rows + at, row < count), row < count)
        mark_block(block_flags, 0, 1, tl.cdiv(count, 4))


def double_between(group, signalled):
    tokens, ids, weights = (tensor.detach() for tensor in Case(group).inputs[:3])
    tile_flags, block_flags = torch.full((2, 40), -1, dtype=torch.int32, device=group.device)
    came = torch.zeros(40, dtype=torch.bool, device=group.device)
    received = group.dispatch(tokens, ids, weights, signal=Signal(tile_flags, 4) if signalled else None)
    results = torch.empty_like(received.tokens)
    double[(40,)](received.tokens, results, received.total, tile_flags, block_flags, group.watch, came, plain.HIDDEN)
    sums = group.combine(results, received, signal=Signal(block_flags, 128))
    return sums, 2 * (weights * (ids >= 0)).sum(1, keepdim=True) * tokens, came.sum().item(), received.total.item()


def a_triton_kernel_follows_and_feeds():
    with make_group(capacity=160) as group:
        sums, wanted, came, total = double_between(group, signalled=True)
        plain.assert_close(sums, wanted.cpu().double(), torch.float32)
        assert came == -(-total // 4)


def a_triton_kernel_gives_up():
    with make_group(capacity=160, timeout=timedelta(seconds=4)) as group:
        sums, _, came, _ = double_between(group, signalled=False)
        assert came == 0
        assert sums.isnan().all()
        with pytest.raises(Error, match=r"waited 8 s for flag \d+ of signal"):
            group.check()


def in_a_graph():
    experts, counts = make_experts(capacity=700), (TOKENS, 37)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with experts.group, torch.cuda.stream(stream):
        captured = own_batch(experts, counts)
        step(experts, captured)
        with torch.cuda.graph(graph, stream=stream):
            found = step(experts, captured)
        for seed in (100, 200):
            for static, new in zip(captured, own_batch(experts, counts, seed), strict=True):
                static.detach().copy_(new.detach())
            graph.replay()
            compare(found, reference(experts, counts, seed))


SCENARIOS = [
    outputs_and_gradients_with_the_bits_of_the_series,
    padding_and_empty_batches,
    frozen_and_recomputed,
    rows_beyond_the_capacity_are_dropped,
    compiled,
    a_move_changes_no_bit_of_a_token,
    mistakes_are_named,
    a_triton_kernel_follows_and_feeds,
    a_triton_kernel_gives_up,
]
GPU_SCENARIOS = [in_a_graph]

if __name__ == "__main__":
    plain.run_scenarios(SCENARIOS, GPU_SCENARIOS)
