"""What each rank of test_torch.py runs. It prints the name of each scenario that it has passed."""

import contextlib
import functools
import sys
from datetime import timedelta

import plain_layer as plain
import pytest
import torch
import torch.distributed as dist
from laneway import Error
from laneway.torch import Group
from torch.nn.functional import rms_norm
from torch.utils.checkpoint import checkpoint

SHAPE = {"experts": plain.EXPERTS, "topk": plain.TOPK, "hidden": plain.HIDDEN, "max_tokens": plain.MAX_TOKENS}


def make_group(process_group=None, **options):
    usual = {"dtype": torch.float32, "sms": 3, "timeout": timedelta(seconds=120)}
    return Group(process_group, **SHAPE | usual | options)


def run_experts(received, matrices):
    """It has static shapes and never waits for the GPU, so that it can be traced and captured."""
    rows = torch.arange(received.tokens.shape[0], device=matrices.device)[:, None]
    belongs = (rows >= received.offsets) & (rows < received.offsets + received.counts)
    tokens = torch.where(belongs.any(1, keepdim=True), received.tokens, 0)
    results = (torch.tanh(tokens @ matrices) * belongs.T[:, :, None]).sum(0)
    return torch.where(belongs.any(1, keepdim=True), results, torch.nan)


def split_layer(group):
    def layer(tokens, ids, weights, matrices):
        received = group.dispatch(tokens, ids, weights)
        return group.combine(run_experts(received, matrices), received)

    return layer


class Case:
    """One batch on each rank, and what the plain layer makes of them all."""

    def __init__(self, group, counts=(24, 17), dtype=torch.float32, seed=0, repeats=1, rank=None):
        rank = dist.get_rank() if rank is None else rank
        batches = [plain.batch(seed + 10 * index, count) for index, count in enumerate(counts)]
        own = slice(group.local_experts.start, group.local_experts.stop)
        self.dtype = dtype
        self.batch = batches[rank].to(group.device, dtype)
        self.matrices = plain.matrices()[own].to(group.device, dtype).requires_grad_()
        self.inputs = (*self.batch[:3], self.matrices)
        self.leaves = (self.batch.tokens, self.batch.weights, self.matrices)

        matrices = plain.matrices().requires_grad_()
        for index, batch in enumerate(batches):
            tokens, ids, weights, output_grads = batch.to("cpu", torch.float64)
            output = tokens
            for _ in range(repeats):
                output = plain.layer(output, ids, weights, matrices)
            output.backward(output_grads)
            if index == rank:
                self.wanted = [output, tokens.grad, weights.grad]
        self.wanted.append(matrices.grad[own])

    def step(self, layer, backward=True):
        output = layer(*self.inputs)
        return [output, *(torch.autograd.grad(output, self.leaves, self.batch.output_grads) if backward else [])]

    def compare(self, found):
        for tensor, wanted in zip(found, self.wanted, strict=False):
            plain.assert_close(tensor, wanted, self.dtype)

    def check(self, layer, backward=True):
        self.compare(self.step(layer, backward))


def outputs_and_gradients():
    for options in ({}, {"capacity": "exact"}, {"alignment": 8}, {"capacity": 150, "zero_unused_rows": False}):
        with make_group(**options) as group:
            for dtype in (torch.float32, torch.bfloat16, torch.float16):
                Case(group, dtype=dtype).check(split_layer(group))
            for counts in ((0, 5), (1, 0), (0, 0)):
                Case(group, counts).check(split_layer(group))
            group.check()


def normed_layer(group, gain):
    """It computes on every row, as a layer would whose author never thought of unused ones."""

    def layer(tokens, ids, weights):
        received = group.dispatch(tokens, ids, weights)
        return group.combine(rms_norm(received.tokens, (plain.HIDDEN,), gain, eps=1e-3), received)

    return layer


def check_normed_layer(group, wrap=lambda layer: layer):
    gain = plain.numbers(5, plain.HIDDEN).to(group.device, torch.float32).requires_grad_()
    wanted_gain = plain.numbers(5, plain.HIDDEN).requires_grad_()
    layer = wrap(normed_layer(group, gain))
    for seed in (0, 100, 200):
        batches = [plain.batch(seed + 10 * rank, 17) for rank in range(dist.get_world_size())]
        wanted_gain.grad = gain.grad = None
        for batch in batches:
            weights = (batch.weights * (batch.ids >= 0)).sum(1, keepdim=True)
            (weights * rms_norm(batch.tokens, (plain.HIDDEN,), wanted_gain, eps=1e-3)).backward(batch.output_grads)
        own = batches[dist.get_rank()].to(group.device, torch.float32)
        layer(*own[:3]).backward(own.output_grads)
        total = gain.grad.cpu()
        dist.all_reduce(total)
        plain.assert_close(total, wanted_gain.grad, torch.float32)


@contextlib.contextmanager
def new_memory_is_nan():
    torch.use_deterministic_algorithms(mode=True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(mode=False)


def no_row_or_gradient_holds_garbage():
    for options in ({}, {"alignment": 8}, {"capacity": 150}):
        with make_group(**options) as group, new_memory_is_nan(), torch.autograd.set_detect_anomaly(True):
            check_normed_layer(group)
    with make_group() as group, new_memory_is_nan():
        check_normed_layer(group, torch.compile(fullgraph=True, backend="aot_eager"))
    with make_group(low_latency=True) as group, new_memory_is_nan():
        received = group.dispatch(*Case(group).inputs[:3])
        assert received.tokens.any(1).sum() == received.counts.sum()


def a_dispatch_takes_what_has_arrived():
    with make_group() as group:
        received = group.dispatch(*Case(group, (5, 2)).inputs[:3])
        assert received.tokens.untyped_storage().nbytes() == received.counts.sum() * plain.HIDDEN * 4


def layers_share_a_group_and_are_recomputed():
    with make_group() as group:
        layer = split_layer(group)

        def twice(tokens, *rest):
            return layer(checkpoint(layer, tokens, *rest, use_reentrant=False), *rest)

        Case(group, repeats=2).check(twice)


def views_and_narrow_ids():
    def layer(tokens, ids, weights, matrices):
        shifted = torch.cat([tokens.new_zeros(1), tokens.flatten()])[1:].view_as(tokens)
        return split_layer(group)(shifted, ids.int().T.contiguous().T, weights.bfloat16(), matrices)

    with make_group() as group:
        Case(group).check(layer, backward=False)


def low_latency():
    with make_group(low_latency=True) as group:
        cases = [Case(group), Case(group, (0, 3), torch.bfloat16, seed=50)]
        received = [group.dispatch(*case.inputs[:3]) for case in cases]
        for case, rows in zip(cases, received, strict=True):
            case.compare([group.combine(run_experts(rows, case.matrices), rows)])
        with pytest.raises(Error, match="no backward pass"):
            cases[0].step(split_layer(group))
        with pytest.raises(Error, match="no backward pass"):
            received[0].tokens.sum().backward()


def overflow_is_dropped_and_shown():
    with make_group(capacity=plain.MAX_TOKENS) as group:
        tokens = torch.ones(plain.MAX_TOKENS, plain.HIDDEN, device=group.device)
        ids = torch.tensor([[0, -1, -1]] * plain.MAX_TOKENS, device=group.device)
        received = group.dispatch(tokens, ids, torch.ones_like(tokens[:, : plain.TOPK]))
        first = dist.get_rank() == 0
        assert received.total == (2 * plain.MAX_TOKENS if first else 0)
        assert (group.combine(received.tokens, received) == (1 if first else 0)).all()


def a_group_of_some_ranks():
    own = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
    with make_group(own) as group:
        Case(group, (9,), rank=0).check(split_layer(group))


def compiled():
    with make_group() as group:
        layer = torch.compile(split_layer(group), fullgraph=True, dynamic=True)
        for counts in ((24, 17), (5, 24)):
            Case(group, counts).check(layer)
    with make_group(low_latency=True) as group, torch.no_grad():
        with torch.enable_grad():
            case = Case(group)
        case.check(torch.compile(split_layer(group), fullgraph=True), backward=False)
    with make_group(capacity="exact") as group:
        Case(group).check(torch.compile(split_layer(group), fullgraph=True, backend="aot_eager"))


def compiled_with_an_idle_rank():
    """An empty batch gets a graph of its own, in which nothing reads the sum."""

    def check(group, layer, backward):
        compiled_layer = torch.compile(lambda *inputs: inputs[0] + layer(*inputs), fullgraph=True)
        case = Case(group, (0, 5))
        case.wanted[0] = case.wanted[0] + case.batch.tokens.cpu()
        case.wanted[1] = case.wanted[1] + case.batch.output_grads.cpu()
        with torch.set_grad_enabled(backward):
            case.check(compiled_layer, backward)
        group.check()

    for low in (False, True):
        with make_group(low_latency=low, timeout=timedelta(seconds=90)) as group:
            check(group, split_layer(group), backward=False)
            if not low:
                check(group, split_layer(group), backward=True)
                check(group, functools.partial(checkpoint, split_layer(group), use_reentrant=False), backward=True)
        torch.compiler.reset()


def compiled_into_graphs():
    with make_group() as group:
        check_normed_layer(group, torch.compile(fullgraph=True, mode="reduce-overhead"))
        assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
        assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


def graphs_on_a_side_stream():
    for low in (False, True):
        with make_group(low_latency=low) as group:
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                captured = Case(group)
                captured.check(split_layer(group), backward=not low)
                with torch.cuda.graph(graph, stream=stream):
                    found = captured.step(split_layer(group), backward=not low)
                for seed in (100, 200, 300):
                    case = Case(group, seed=seed)
                    for static, new in zip(captured.batch, case.batch, strict=True):
                        static.detach().copy_(new.detach())
                    graph.replay()
                    case.compare(found)


def mistakes_are_named_and_lose_nothing():
    for options, words in (
        ({"experts": 7}, "cannot share evenly"),
        ({"topk": -1}, "topk is -1"),
        ({"max_tokens": 2**32 + 5}, "max_tokens is"),
        ({"capacity": "all"}, "capacity is 'all'"),
        ({"alignment": 3}, "power of two"),
        ({"dtype": torch.int8}, "dtype is"),
        ({"low_latency": True, "capacity": 99}, "neither capacity"),
        ({"experts": 8 + 2 * dist.get_rank()}, "Group: experts is 8 on rank 0 but 10 on rank 1"),
        ({"topk": 1 - dist.get_rank()}, "topk is 0"),
        ({"timeout": 5}, "a positive timedelta"),
    ):
        with pytest.raises(Error, match=words):
            make_group(**options)
    with make_group() as group:
        tokens, ids, weights, _ = Case(group).inputs
        for arguments, words in (
            ((tokens.double(), ids, weights), "tokens is a 2D torch.float64"),
            ((tokens.to("meta"), ids, weights), "on meta"),
            ((tokens[1:], ids, weights), r"must be \[B, hidden\]"),
            ((tokens, ids[:, 1:], weights[:, 1:]), "topk is 3"),
            ((tokens, ids, None), "weights is NoneType"),
            ((tokens.repeat(2, 1), ids.repeat(2, 1), weights.repeat(2, 1)), "max_tokens is 24"),
            ((tokens.repeat(1, 2), ids, weights), "hidden and dtype allow 32"),
        ):
            with pytest.raises(Error, match=words):
                group.dispatch(*arguments)
        Case(group).check(split_layer(group))
    with pytest.raises(Error, match="closed"):
        group.dispatch(tokens, ids, weights)


def a_failure_reaches_the_other_rank():
    with make_group() as group:
        tokens, ids, weights, _ = Case(group).inputs
        with pytest.raises(Error, match=r"rank 1 .* expert id 8.*-1 means no expert"):
            group.dispatch(tokens, ids + dist.get_rank(), weights)
        with pytest.raises(Error, match="expert id 8"):
            group.check()
    words = ["max_tokens is 24", "rank 0 closed its group"][dist.get_rank()]
    with pytest.raises(Error, match=words), make_group() as group:
        group.dispatch(*(tensor.repeat(2 - dist.get_rank(), 1) for tensor in (tokens, ids, weights)))


def closing_waits_for_no_other_rank():
    group = make_group()
    tokens, ids, weights, _ = Case(group).inputs
    if dist.get_rank() == 0:
        group.close()
    dist.barrier()
    if dist.get_rank() == 1:
        with pytest.raises(Error, match="rank 0 closed its group"):
            group.dispatch(tokens, ids, weights)
        group.close()


SCENARIOS = [
    outputs_and_gradients,
    no_row_or_gradient_holds_garbage,
    a_dispatch_takes_what_has_arrived,
    layers_share_a_group_and_are_recomputed,
    views_and_narrow_ids,
    low_latency,
    overflow_is_dropped_and_shown,
    a_group_of_some_ranks,
    mistakes_are_named_and_lose_nothing,
    a_failure_reaches_the_other_rank,
    closing_waits_for_no_other_rank,
    compiled,
    compiled_with_an_idle_rank,
]
GPU_SCENARIOS = [graphs_on_a_side_stream, compiled_into_graphs]

if __name__ == "__main__":
    plain.join_ranks()
    chosen = [globals()[name] for name in sys.argv[2:]]
    for scenario in chosen or (GPU_SCENARIOS if sys.argv[1] == "gpu" else []) + SCENARIOS:
        scenario()
        print(f"passed {scenario.__name__}\n", end="", flush=True)
    dist.destroy_process_group()
