"""The call sequences of vLLM and SGLang, with their streams, events, hooks and graphs.

On a GPU each input is made late and dropped early, and freed memory is overwritten at once. So a missing wait, or a
tensor that dies too soon, gives wrong sums.
"""

import itertools

import deep_ep
import pytest
import torch
import torch.distributed as dist
from deep_ep_case import EXPERTS, MAX_TOKENS, Case, dequantized, quantized
from deep_ep_steps import buffer, dispatch, elastic_buffer, layer, low_latency_layer
from laneway import Error

FP8_TOLERANCE = 0.09


def late(*tensors):
    """Return copies that the current stream writes only after a while."""
    if tensors[0].is_cuda:
        torch.cuda._sleep(2_000_000)
    return [tensor.clone() for tensor in tensors]


def litter(*tensors):
    """Overwrite the freed memory of tensors like these."""
    return [torch.full_like(tensor, 3) for tensor in tensors for _ in range(4)]


def asynchronous_calls_in_every_order():
    with buffer() as made:
        for seed, (event, asynchronous, aside) in enumerate(itertools.product((False, True), repeat=3)):
            case = Case(seed=seed)

            def order(event=event, asynchronous=asynchronous, aside=aside):
                previous = made.capture() if event else None
                return {"previous_event": previous, "async_finish": asynchronous, "allocate_on_comm_stream": aside}

            *received, _, handle, done = dispatch(made, *late(*case.inputs), **order())
            assert (done.event is not None) == asynchronous
            with done:
                litter(*case.inputs)
            results = case.run_flat(*received)
            sums, _, done = made.combine(*late(results), handle, **order())
            del handle, received
            litter(results, *case.inputs)
            done.current_stream_wait()
            case.check_sums(sums)


def two_micro_batches_in_normal_mode():
    """Each is captured early and sent while the other computes, with FP8 and an alignment of 128, as in SGLang."""
    cases = [Case(), Case((7, 24), seed=30)]
    order = {"async_finish": True, "allocate_on_comm_stream": True}
    with buffer() as made:
        ready = [(quantized(*late(case.x)), made.capture()) for case in cases]
        sent = [
            dispatch(made, x, case.ids, case.weights, previous_event=event, expert_alignment=128, **order)
            for case, (x, event) in zip(cases, ready, strict=True)
        ]
        del ready
        returned = []
        for case, (rows, ids, weights, _, handle, done) in zip(cases, sent, strict=True):
            done.current_stream_wait()
            results = late(case.run_flat(dequantized(*rows), ids, weights))
            returned.append(made.combine(*results, handle, previous_event=made.capture(), **order))
        for case, (sums, _, done) in zip(cases, returned, strict=True):
            done.current_stream_wait()
            case.check_sums(sums, tolerance=FP8_TOLERANCE)


def a_process_group_of_nccl():
    made = deep_ep.Buffer(dist.new_group(backend="nccl"), low_latency_mode=True)
    layer(made, Case())
    low_latency_layer(made, Case())
    made.destroy()


def dual_batch_overlap():
    """As in vLLM, the caller switches to a stream of its own for the transfers."""
    cases, compute, transfers = [Case(), Case((7, 24), seed=30)], torch.cuda.current_stream(), torch.cuda.Stream()
    with buffer() as made:
        sent = []
        for case in cases:
            inputs, event = late(*case.inputs), made.capture()
            transfers.wait_stream(compute)
            with torch.cuda.stream(transfers):
                sent.append(dispatch(made, *inputs, previous_event=event))
            del inputs
            litter(*case.inputs)
        for case, (*received, _, handle, _) in zip(cases, sent, strict=True):
            compute.wait_stream(transfers)
            results, event = late(case.run_flat(*received)), made.capture()
            with torch.cuda.stream(transfers):
                case.check_sums(made.combine(*results, handle, previous_event=event)[0])


def calls_on_unordered_streams_take_turns():
    cases, streams = [Case(seed=seed) for seed in range(4)], [torch.cuda.Stream() for _ in range(4)]
    with elastic_buffer() as made:
        decode(made, cases[0], expand=False)
        torch.cuda.synchronize()
        found = []
        for case, stream in zip(cases, streams, strict=True):
            with torch.cuda.stream(stream):
                found.append(decode(made, case, expand=False))
        torch.cuda.synchronize()
        for case, sums in zip(cases, found, strict=True):
            case.check_sums(sums)


def check_graph(step, tolerance, batches=((24, 17),), between=lambda: None):
    """`step` takes a case for each micro-batch, and gives their sums."""
    captured, graph = [Case(counts, seed=index) for index, counts in enumerate(batches)], torch.cuda.CUDAGraph()
    step(*captured)
    with torch.cuda.graph(graph):
        found = step(*captured)
    for seed in (100, 200, 300):
        cases = [Case(counts, seed=seed + index) for index, counts in enumerate(batches)]
        for static, new in zip(captured, cases, strict=True):
            for tensor, values in zip(static.inputs, new.inputs, strict=True):
                tensor.copy_(values)
        graph.replay()
        between()
        for case, sums in zip(cases, found, strict=True):
            case.check_sums(sums, tolerance=tolerance)


def low_latency_in_graphs():
    """Two micro-batches with hooks, and one with events. A prefill in the normal mode comes between the replays."""

    def send(case, **options):
        return made.low_latency_dispatch(*late(case.x, case.ids), MAX_TOKENS, EXPERTS, **options)

    def with_hooks(*cases):
        sums = []
        sent = [send(case, return_recv_hook=True, round_scale=True, use_ue8m0=case is cases[1]) for case in cases]
        for case, (rows, _, handle, _, hook) in zip(cases, sent, strict=True):
            hook()
            inputs = late(case.run_blocks(rows), case.ids, case.weights)
            sums.append(made.low_latency_combine(*inputs, handle, return_recv_hook=True))
            del inputs
            litter(case.weights)
        for _, _, hook in sums:
            hook()
        return [found for found, _, _ in sums]

    def with_events(case):
        rows, _, handle, done, _ = send(case, async_finish=True)
        with done:
            litter(case.x, case.ids)
        inputs = late(case.run_blocks(rows), case.ids, case.weights)
        sums, done, _ = made.low_latency_combine(*inputs, handle, async_finish=True)
        del inputs
        with done:
            litter(case.weights)
        return [sums]

    with buffer(low_latency_mode=True) as made:
        check_graph(with_hooks, FP8_TOLERANCE, ((24, 17), (3, 0)), lambda: layer(made, Case(seed=9)))
        check_graph(with_events, FP8_TOLERANCE, between=lambda: low_latency_layer(made, Case(seed=9)))


def decode(made, case, expand, fp8=False, asynchronous=False):
    options = {"do_expand": expand, "expert_alignment": 128 if expand else 1, "use_tma_aligned_col_major_sf": expand}
    x, ids, weights = late(*case.inputs)
    rows, ids, weights, handle, _ = made.dispatch(
        quantized(x) if fp8 else x, ids, weights, num_experts=EXPERTS, do_cpu_sync=False, **options
    )
    rows = dequantized(*rows) if fp8 else rows
    results = case.run_expanded(rows, weights, handle) if expand else case.run_flat(rows, ids, weights)
    order = {"async_with_compute_stream": asynchronous, "allocate_on_comm_stream": asynchronous}
    sums, _, done = made.combine(*late(results), handle, **order)
    with done:
        litter(results)
    return sums


def elastic_decoding_in_graphs():
    with elastic_buffer() as made:
        for expand, fp8, asynchronous in (
            (False, False, True),
            (False, True, False),
            (True, True, False),
            (True, False, True),
        ):
            check_graph(
                lambda *cases, options=(expand, fp8, asynchronous): [decode(made, case, *options) for case in cases],
                FP8_TOLERANCE if fp8 else 0.02,
                ((24, 17), (0, 2)),
            )


def any_dispatch_prepares_for_graphs_of_decoding():
    for first in (False, True):
        with elastic_buffer() as made:
            case, graph = Case(), torch.cuda.CUDAGraph()
            decode(made, case, expand=first)
            with torch.cuda.graph(graph):
                sums = decode(made, case, expand=not first)
            # A rank that replays a graph may meet one that makes the same calls itself.
            if case.rank == 0:
                graph.replay()
            else:
                sums = decode(made, case, expand=not first)
            case.check_sums(sums)


def what_cannot_be_captured_is_refused():
    case = Case()
    with buffer(low_latency_mode=True) as made:
        layer(made, case)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            with pytest.raises(Error, match="before capturing"):
                low_latency_layer(made, case)
            with pytest.raises(Error, match="cannot be captured"):
                layer(made, case)
        layer(made, case)


def a_transfer_runs_beside_the_callers_work():
    """Rank 1 joins the combine only once rank 0's own stream has finished work that was queued after it."""
    case = Case()
    with buffer() as made:
        *received, _, handle, _ = dispatch(made, *case.inputs)
        results = case.run_flat(*received)
        results.sum().item()
        if case.rank == 1:
            dist.barrier()
        sums, _, done = made.combine(
            results, handle, previous_event=deep_ep.EventOverlap(deep_ep.EventHandle()), async_finish=True
        )
        if case.rank == 0:
            results.sum().item()
            assert not made.get_comm_stream().query()
            dist.barrier()
        done.current_stream_wait()
        case.check_sums(sums)


SCENARIOS = [asynchronous_calls_in_every_order, two_micro_batches_in_normal_mode]
GPU_SCENARIOS = [
    a_process_group_of_nccl,
    dual_batch_overlap,
    calls_on_unordered_streams_take_turns,
    low_latency_in_graphs,
    elastic_decoding_in_graphs,
    any_dispatch_prepares_for_graphs_of_decoding,
    what_cannot_be_captured_is_refused,
    a_transfer_runs_beside_the_callers_work,
]
