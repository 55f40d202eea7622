"""What each rank of test_torch.py runs. It prints the name of each scenario that it has passed."""

import contextlib
import functools
from datetime import timedelta

import plain_layer as plain
import pytest
import torch
import torch.distributed as dist
import torch_features
import torch_placement
from laneway import Error
from torch.nn.functional import rms_norm
from torch.utils.checkpoint import checkpoint
from torch_case import PACKED, Case, check_in_graph, make_group, run_experts, split_layer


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
    for options in ({}, {"alignment": 8}, {"capacity": 150}, {"capacity": 70000}):
        with make_group(**options) as group, new_memory_is_nan(), torch.autograd.set_detect_anomaly(True):
            check_normed_layer(group)
    with make_group() as group, new_memory_is_nan():
        check_normed_layer(group, torch.compile(fullgraph=True, backend="aot_eager"))
    for options in ({"low_latency": True}, PACKED):
        with make_group(**options) as group, new_memory_is_nan():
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
    for options in ({}, {"low_latency": True}, PACKED):
        with make_group(**options) as group:
            check_in_graph(group, split_layer(group), backward=not options)


def mistakes_are_named_and_lose_nothing():
    for options, words in (
        ({"topk": -1}, "topk is -1"),
        ({"max_tokens": 2**32 + 5}, "max_tokens is"),
        ({"capacity": "all"}, "capacity is 'all'"),
        ({"alignment": 3}, "power of two"),
        ({"dtype": torch.int8}, "dtype is"),
        ({"low_latency": True, "capacity": 99}, "takes no capacity"),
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
    *torch_features.SCENARIOS,
    *torch_placement.SCENARIOS,
]
GPU_SCENARIOS = [
    graphs_on_a_side_stream,
    compiled_into_graphs,
    *torch_features.GPU_SCENARIOS,
    *torch_placement.GPU_SCENARIOS,
]

if __name__ == "__main__":
    plain.run_scenarios(SCENARIOS, GPU_SCENARIOS)
