"""The scenarios of `laneway.torch` for layouts, formats, reuse, started calls, statistics and masks."""

import functools
from datetime import timedelta

import plain_layer as plain
import pytest
import torch
import torch.distributed as dist
from laneway import Error
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch_case import PACKED, Case, check_in_graph, make_group, run_experts, split_layer

traced = torch.compile(fullgraph=True, backend="aot_eager")


def flat_layer(group, placement=None):
    def layer(tokens, ids, weights, matrices):
        received = group.dispatch(tokens, ids, weights, placement=placement)
        experts = torch.arange(len(matrices), device=matrices.device)[:, None, None]
        factors = (received.weights * (received.experts == experts)).sum(2, keepdim=True)
        return group.combine((factors * torch.tanh(received.tokens @ matrices)).sum(0).to(tokens.dtype), received)

    return layer


def flat_layout():
    for options in ({}, {"capacity": 40}, {"capacity": 70000}):
        with make_group(layout="flat", **options) as group:
            for counts in ((24, 17), (0, 5)):
                Case(group, counts).check(flat_layer(group))
            Case(group).check(traced(functools.partial(checkpoint, flat_layer(group), use_reentrant=False)))
            received = group.dispatch(*Case(group).inputs[:3])
            assert received.counts.tolist() == [(received.experts == expert).sum() for expert in range(4)]
    with make_group(layout="flat", capacity=plain.MAX_TOKENS) as group:
        received = group.dispatch(*Case(group, (24, 24)).inputs[:3])
        assert received.total > plain.MAX_TOKENS
        assert received.counts.sum() == (received.experts >= 0).sum()


def packed_layout():
    with make_group(**PACKED) as group:
        for counts in ((24, 17), (0, 5), (0, 0)):
            case = Case(group, counts)
            case.check(split_layer(group), backward=False)
            received = group.dispatch(*case.inputs[:3])
            assert len(received.tokens) == 2 * plain.MAX_TOKENS * plain.TOPK + group.slots * 7
            assert received.counts.tolist() == [case.picks[expert] for expert in group.local_experts]
            padded = received.counts + -received.counts % 8
            assert torch.equal(received.offsets, padded.cumsum(0) - padded)
            assert torch.equal(group.redispatch(-case.batch.tokens, received).tokens, -received.tokens)
        case = Case(group)
        tokens, ids, weights, matrices = case.inputs
        with torch.no_grad():
            case.check(traced(split_layer(group)), backward=False)
            repeats = ids[:, [0, 1, 0]]
            wanted = plain.layer(tokens.cpu().double(), repeats.cpu(), weights.cpu(), plain.matrices())
            plain.assert_close(split_layer(group)(tokens, repeats, weights, matrices), wanted, torch.float32)


def quantized_dispatch():
    """With experts that do nothing, the gradients are exact whatever has been rounded."""

    def layer(tokens, ids, weights, quantization):
        received = group.dispatch(tokens, ids, weights, quantization=quantization)
        return group.combine(received.dequantize(), received), received

    hidden = 264
    for options in (
        {},
        {"capacity": 150, "column_major_scales": True},
        {"low_latency": True, "column_major_scales": True},
        PACKED | {"column_major_scales": True},
    ):
        with make_group(hidden=hidden, dtype=torch.bfloat16, **options) as group:
            _, ids, weights, _ = Case(group).inputs
            tokens = (plain.numbers(dist.get_rank(), len(ids), hidden) * 900).to(group.device, torch.bfloat16)
            tokens.requires_grad_()
            factors = (weights * (ids >= 0)).sum(1, keepdim=True).detach()
            for quantization, columns, wrap in (("fp8", 3, traced), ("fp8_ue8m0", 3, None), ("mxfp8", 9, None)):
                with torch.set_grad_enabled("low_latency" not in options):
                    output, received = (wrap or (lambda same: same))(layer)(tokens, ids, weights, quantization)
                assert received.tokens.dtype == torch.float8_e4m3fn
                assert received.scales.shape == (len(received.tokens), columns)
                assert (received.scales.stride(0) == 1) == ("column_major_scales" in options)
                assert (
                    (output - tokens * factors).abs() <= 0.07 * (tokens.abs() + 1) * weights.abs().sum(1, keepdim=True)
                ).all()
                if output.requires_grad:
                    (found,) = torch.autograd.grad(output.sum(), tokens)
                    plain.assert_close(found, factors.cpu().double().expand(-1, hidden), torch.bfloat16)
        torch.compiler.reset()


def a_lost_gradient_is_refused():
    with make_group(dtype=torch.bfloat16) as group:
        tokens, ids, weights, _ = Case(group, dtype=torch.bfloat16).inputs
        received = group.dispatch(tokens, ids, weights, quantization="mxfp8")
        with pytest.raises(Error, match="no gradient has reached"):
            group.combine(received.tokens.bfloat16(), received).sum().backward()
        received = group.dispatch(tokens.detach(), ids, weights, quantization="mxfp8")
        group.combine(torch.ones_like(received.tokens, dtype=torch.bfloat16), received).sum().backward()
        assert torch.equal(weights.grad, (ids >= 0) * float(plain.HIDDEN))


def own_scales_and_quantized_combine():
    for options in ({}, {"low_latency": True}, PACKED):
        with make_group(**options) as group, torch.no_grad():
            with torch.enable_grad():
                tokens, ids, weights, _ = Case(group, dtype=torch.bfloat16).inputs
            codes, scales = tokens.to(torch.float8_e4m3fn), weights[:, :1].T.repeat(3, 1).T
            received = group.dispatch(codes, ids, weights, scales=scales)
            results = (received.tokens.float() * received.scales[:, 2:]).bfloat16()
            terms = (weights * (ids >= 0))[:, :, None] * (codes.float() * scales[:, 2:])[:, None]
            for quantization, tolerance in ((None, 0.02), ("mxfp8", 0.08), ("nvfp4", 0.2)):
                error = group.combine(results, received, quantization=quantization) - terms.sum(1)
                assert (error.abs() <= tolerance * terms.abs().amax(2).sum(1, keepdim=True)).all()


def a_routing_is_used_again():
    def layer(tokens, ids, weights, matrices):
        received = group.redispatch(tokens, group.dispatch(tokens.detach() + 1, ids, weights))
        return group.combine(run_experts(received, matrices), received)

    for low in (False, True):
        with make_group(low_latency=low) as group:
            case = Case(group)
            case.check(layer, backward=not low)
            if not low:
                named = group.statistics().expert_tokens
                assert torch.equal(named, group.dispatch(*case.inputs[:3]).counts.long())
                case.check(traced(layer))


def started_layer(group):
    def layer(tokens, ids, weights, matrices):
        pending = group.start_dispatch(tokens + 0, ids, weights + 0)
        shared = tokens.sin()
        received = pending.wait()
        pending = group.start_combine(run_experts(received, matrices), received)
        del received
        shared = shared - tokens.sin()
        return pending.wait() + shared

    return layer


def started_calls():
    for options in ({}, {"capacity": 150}, {"low_latency": True}):
        with make_group(**options) as group:
            cases = [Case(group), Case(group, (0, 9), seed=40)]
            cases[0].check(started_layer(group), backward="low_latency" not in options)
            started = [group.start_dispatch(*case.inputs[:3]) for case in cases]
            received = [pending.wait() for pending in started]
            started = [
                group.start_combine(run_experts(rows, case.matrices), rows)
                for case, rows in zip(cases, received, strict=True)
            ]
            for case, pending in zip(cases, started, strict=True):
                case.compare([pending.wait()])
            with pytest.raises(Error, match="waited for already"):
                started[0].wait()
    with make_group() as group:
        Case(group).check(traced(started_layer(group)))


def check_that_a_start_waits_for_no_peer(**options):
    with make_group(timeout=timedelta(seconds=20), **options) as group:
        case = Case(group)
        case.check(started_layer(group), backward=False)
        # The first use of a kernel loads it, which waits for the whole GPU.
        total = case.batch.tokens.sum().item()
        if dist.get_rank() == 1:
            dist.barrier()
        pending = group.start_dispatch(*case.inputs[:3])
        if dist.get_rank() == 0:
            assert case.batch.tokens.sum().item() == total
            dist.barrier()
        received = pending.wait()
        case.compare([group.combine(run_experts(received, case.matrices), received)])


def a_low_latency_start_waits_for_no_peer():
    check_that_a_start_waits_for_no_peer(low_latency=True)


def two_low_latency_calls_are_in_flight():
    def ahead_of_rank_1(starts):
        if dist.get_rank() == 1:
            dist.barrier()
        started = [start() for start in starts]
        if dist.get_rank() == 0:
            if group.device.type == "cuda":
                torch.cuda.synchronize()
            dist.barrier()
        return started

    for options in ({"low_latency": True}, PACKED):
        with make_group(timeout=timedelta(seconds=20), **options) as group:
            cases = [Case(group), Case(group, (0, 9), seed=40), Case(group, (7, 1), seed=80)]
            dispatches = [functools.partial(group.start_dispatch, *case.inputs[:3]) for case in cases]
            received = [pending.wait() for pending in ahead_of_rank_1(dispatches[:2])[::-1]][::-1]
            combines = [
                functools.partial(group.start_combine, run_experts(rows, case.matrices), rows)
                for case, rows in zip(cases, received, strict=False)
            ]
            for case, pending in zip(cases, ahead_of_rank_1(combines), strict=False):
                case.compare([pending.wait()])

            # The third call completes the first, though the second is complete, and a plain call completes the third.
            first = dispatches[0]()
            dispatches[1]().wait()
            third = dispatches[2]()
            cases[1].check(split_layer(group), backward=False)
            for case, rows in ((cases[2], third.wait()), (cases[0], first.wait())):
                case.compare([group.combine(run_experts(rows, case.matrices), rows)])


def no_start_waits_for_a_peer():
    for options in ({}, {"capacity": 150}):
        check_that_a_start_waits_for_no_peer(**options)


def started_calls_in_graphs():
    for options in ({}, {"low_latency": True}, PACKED):
        with make_group(**options) as group:
            check_in_graph(group, started_layer(group), backward=not options)


def a_selective_checkpoint_sees_the_calls():
    seen = []

    def policy(_, operator, *arguments, **keywords):
        seen.append(operator.namespace)
        return CheckpointPolicy.MUST_SAVE if operator.namespace == "laneway" else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    with make_group() as group:
        case = Case(group)
        case.check(functools.partial(checkpoint, split_layer(group), use_reentrant=False, context_fn=contexts))
        assert "laneway" in seen
        assert group.statistics().expert_tokens.sum() == group.dispatch(*case.inputs[:3]).total


def statistics():
    with make_group(capacity=plain.MAX_TOKENS) as group:
        before = group.statistics()
        tokens = torch.ones(20, plain.HIDDEN, device=group.device)
        ids = torch.tensor([[0, 5, -1]] * 20, device=group.device)
        group.dispatch(tokens, ids, torch.ones_like(ids, dtype=torch.float32))
        after = group.statistics()
        assert (after.expert_tokens - before.expert_tokens).tolist() == [[40, 0, 0, 0], [0, 40, 0, 0]][dist.get_rank()]
        assert (after.dropped_rows.item(), after.wait_ns.shape) == (40 - plain.MAX_TOKENS, (2,))


def masks():
    def check_alone():
        tokens, ids, weights, matrices = case.inputs
        own = torch.where(ids // len(matrices) == rank, ids - group.local_experts.start, -1)
        wanted = plain.layer(tokens, own, weights, matrices).cpu().double()
        plain.assert_close(split_layer(group)(*case.inputs), wanted, torch.float32)
        assert group.active_ranks().tolist() == [rank == 0, rank == 1]
        group.check()

    rank = dist.get_rank()
    with make_group(low_latency=True, masks=True) as group:
        case = Case(group)
        with pytest.raises(Error, match="ranks has 2"):
            group.set_active_ranks([0, 2])
        group.set_active_ranks([rank])
        check_alone()
        dist.barrier()
        group.readmit_ranks()
        dist.barrier()
        case.check(split_layer(group), backward=False)
        if rank == 0:
            check_alone()


def mistakes_with_features_are_named():
    for options, words in (
        ({"layout": "rows"}, "layout is 'rows'"),
        ({"layout": "flat", "alignment": 8}, "flat layout takes neither"),
        ({"layout": "packed"}, "needs low_latency=True"),
        ({"low_latency": True, "alignment": 8}, "only with layout='packed'"),
        ({"masks": True}, "masks need low_latency"),
    ):
        with pytest.raises(Error, match=words):
            make_group(**options)
    with make_group() as group:
        tokens, ids, weights, _ = Case(group).inputs
        received = group.dispatch(tokens, ids, weights)
        codes = tokens.detach().to(torch.float8_e4m3fn)
        for words, call in {
            "quantization is 'int4'": lambda: group.dispatch(tokens, ids, weights, quantization="int4"),
            "torch.float32 tensor": lambda: group.dispatch(tokens, ids, weights, quantization="fp8"),
            "scales is": lambda: group.dispatch(codes, ids, weights, scales=weights[1:]),
            "multiple of 16": lambda: group.dispatch(tokens[:, :3], ids, weights),
            "batch of received": lambda: group.redispatch(tokens[1:], received),
            "quantization is 'fp8'": lambda: group.combine(received.tokens, received, quantization="fp8"),
            "with a quantization": received.dequantize,
            "masks": group.active_ranks,
        }.items():
            with pytest.raises(Error, match=words):
                call()
        Case(group).check(split_layer(group))


SCENARIOS = [
    flat_layout,
    packed_layout,
    quantized_dispatch,
    a_lost_gradient_is_refused,
    own_scales_and_quantized_combine,
    a_routing_is_used_again,
    started_calls,
    a_low_latency_start_waits_for_no_peer,
    two_low_latency_calls_are_in_flight,
    a_selective_checkpoint_sees_the_calls,
    statistics,
    masks,
    mistakes_with_features_are_named,
]
GPU_SCENARIOS = [no_start_waits_for_a_peer, started_calls_in_graphs]
