"""What each rank of test_deep_ep.py runs."""

import gc
import itertools
import socket
import threading
import weakref

import deep_ep
import deep_ep_streams
import plain_layer as plain
import pytest
import torch
import torch.distributed as dist
from deep_ep_case import EXPERTS, HIDDEN, MAX_TOKENS, TOPK, Case, dequantized, device, gain, quantized, same
from deep_ep_steps import buffer, dispatch, elastic_buffer, layer, low_latency_layer
from laneway import Error


def normal_mode():
    with buffer() as made:
        for counts in ((24, 17), (0, 5), (0, 0)):
            case = Case(counts)
            per_rank, per_host, per_expert, in_rank, event = made.get_dispatch_layout(case.ids, EXPERTS)
            visits = torch.stack([(case.ids // case.local == rank).any(1) for rank in range(2)], dim=1)
            same(in_rank, visits)
            same(per_rank, visits.sum(0).int())
            same(per_expert, torch.stack([(case.ids == expert).sum() for expert in range(EXPERTS)]).int())
            assert per_host is None
            assert event.event is None

            rows, ids, weights, listed, handle, event = dispatch(made, *case.inputs, expert_alignment=5)
            case.check_flat(rows, ids, weights)
            assert (len(rows), event.event) == (case.arrives.sum(), None)
            assert listed == [-(-count // 5) * 5 for count in case.counts]
            sums, returned, _ = made.combine(case.run_flat(rows, ids, weights), handle, weights)
            case.check_sums(sums)
            same(returned, torch.where(case.ids >= 0, case.weights, 0))

            again, *nothing, _ = made.dispatch(-case.x, handle)
            same(again, -rows)
            assert nothing == [None] * 4
        case = Case()
        rows, ids, weights, *_ = dispatch(made, case.x, case.ids.int(), None)
        same(ids, case.local_ids[case.arrives])
        assert weights is None


def any_batch_on_one_rank():
    """No call but the first may use the process group, and a handle's memory must follow its batch."""

    def bytes_of(handle):
        return sum(value.nbytes for value in vars(handle).values() if isinstance(value, torch.Tensor))

    with buffer() as made:
        layer(made, Case((3, 2), hidden=8))
        kept = []
        with pytest.MonkeyPatch.context() as patch:
            for name in ("all_gather", "all_gather_object", "all_reduce", "barrier", "broadcast"):
                patch.delattr(dist, name)
            for counts in ((3, 3000), (2, 1), (700, 0), (701, 5), (20000, 1), (64, 65)):
                case = Case(counts, hidden=8)
                rows, ids, weights, _, handle, _ = dispatch(made, *case.inputs)
                case.check_flat(rows, ids, weights)
                assert bytes_of(handle) < 300 * max(*counts, 64)
                kept.append((case, case.run_flat(rows, ids, weights), handle))
            for case, results, handle in kept:
                case.check_sums(made.combine(results, handle)[0])


def shapes_change_between_calls():
    with buffer() as made:
        for hidden in (8, 384, 16):
            layer(made, Case(hidden=hidden))
        case = Case()
        rows, _, _, _, handle, _ = dispatch(made, case.x, case.ids[:, :1], case.weights[:, :1])
        with buffer() as later:
            sums = later.combine(rows.float().repeat(1, 2), handle)[0]
        same(sums, torch.where(case.ids[:, :1] >= 0, case.x, 0).float().repeat(1, 2))


def scales_in_every_layout():
    case = Case()
    pairs = [quantized(tokens) for tokens in case.all_tokens]
    with buffer() as made, elastic_buffer() as elastic:
        for packed, column_major in itertools.product((False, True), repeat=2):
            all_scales = [scales[:, :1].view(torch.int32) if packed else scales for _, scales in pairs]
            scales = all_scales[case.rank].to(device())
            x = pairs[case.rank][0].to(device()), scales.T.contiguous().T if column_major else scales
            (rows, row_scales), *_, handle, _ = dispatch(made, x, case.ids, case.weights)
            same(rows, case.flat(codes for codes, _ in pairs))
            same(row_scales, case.flat(all_scales))
            assert row_scales.is_contiguous()
            same(made.dispatch(x, handle)[0][1], row_scales)

            options = {"num_experts": EXPERTS, "use_tma_aligned_col_major_sf": True}
            _, transposed = elastic.dispatch(x, case.ids, case.weights, **options)[0]
            same(transposed, row_scales)
            assert transposed.stride() == (1, -(-len(rows) // 4) * 4)


def low_latency_mode():
    formats = [{"use_fp8": False}, {}, {"round_scale": True}, {"round_scale": True, "use_ue8m0": True}]
    with buffer(low_latency_mode=True) as made:
        for options, counts in zip(formats, ((24, 17), (0, 5), (24, 1), (9, 24)), strict=True):
            case = Case(counts)
            rows, listed, handle, event, hook = made.low_latency_dispatch(
                case.x, case.ids, MAX_TOKENS, EXPERTS, **options
            )
            assert (listed.tolist(), listed.dtype, event.event, hook) == (case.counts, torch.int32, None, None)
            if isinstance(rows, tuple):
                columns = 1 if options.get("use_ue8m0") else HIDDEN // 128
                assert rows[1].shape == (case.local, 2 * MAX_TOKENS, columns)
                assert rows[1].mT.is_contiguous()
            for expert, count in enumerate(case.counts):
                wanted = case.of_expert(expert, case.all_tokens)
                if isinstance(rows, tuple):
                    found = dequantized(rows[0][expert, :count], rows[1][expert, :count])
                    torch.testing.assert_close(found.cpu(), wanted, rtol=0.07, atol=1e-4)
                else:
                    same(rows[expert, :count], wanted)
                if options == {"round_scale": True}:
                    assert (rows[1][expert, :count].frexp().mantissa == 0.5).all()
            out = torch.empty_like(case.x)
            assert made.low_latency_combine(case.run_blocks(rows), case.ids, case.weights, handle, out=out)[0] is out
            case.check_sums(out, tolerance=0.09 if isinstance(rows, tuple) else 0.02)
        layer(made, Case())
        made.clean_low_latency_buffer(MAX_TOKENS, HIDDEN, EXPERTS)
        low_latency_layer(made, Case(seed=7))


def hooks_wait_for_no_peer_and_hold_their_tensors():
    with buffer(low_latency_mode=True) as made:
        low_latency_layer(made, Case())
        case = Case(seed=3)
        if case.rank == 1:
            dist.barrier()
        rows, _, handle, _, hook = made.low_latency_dispatch(
            case.x, case.ids, MAX_TOKENS, EXPERTS, use_fp8=False, return_recv_hook=True
        )
        if case.rank == 0:
            dist.barrier()
        hook()
        weights = case.weights.clone()
        sums, _, hook = made.low_latency_combine(
            case.run_blocks(rows), case.ids, weights, handle, return_recv_hook=True
        )
        watched = weakref.ref(weights)
        del weights, handle, rows
        assert watched() is not None
        hook()
        assert watched() is None
        hook()
        case.check_sums(sums)


def two_hooks_are_pending():
    cases = [Case(), Case((3, 20), seed=50)]
    with buffer(low_latency_mode=True) as made:
        options = {"use_fp8": False, "return_recv_hook": True}
        low_latency_layer(made, cases[0])
        if dist.get_rank() == 1:
            dist.barrier()
        sent = [made.low_latency_dispatch(case.x, case.ids, MAX_TOKENS, EXPERTS, **options) for case in cases]
        if dist.get_rank() == 0:
            dist.barrier()
        returned = []
        for case, (rows, _, handle, _, hook) in zip(cases, sent, strict=True):
            hook()
            results = case.run_blocks(rows)
            returned.append(made.low_latency_combine(results, case.ids, case.weights, handle, return_recv_hook=True))
        for case, (sums, _, hook) in reversed(list(zip(cases, returned, strict=True))):
            hook()
            case.check_sums(sums)

        # A combine needs its own dispatch complete, also if nobody has called that hook.
        x, ids, weights = cases[0].inputs
        rows, _, handle, _, _ = made.low_latency_dispatch(x, ids, MAX_TOKENS, EXPERTS, **options)
        gains = gain(ids.float())
        sums, _, hook = made.low_latency_combine(rows, ids, weights * gains, handle, return_recv_hook=True)
        hook()
        cases[0].check_sums(sums)
        for case in cases:
            made.low_latency_dispatch(case.x, case.ids, MAX_TOKENS, EXPERTS, **options)
        dist.barrier()


def masks():
    def masked():
        status = torch.full((2,), 7, dtype=torch.int32, device=device())
        made.low_latency_query_mask_buffer(status)
        return status.tolist()

    case, other = Case(), 1 - dist.get_rank()
    with buffer(low_latency_mode=True, enable_shrink=True) as made:
        assert masked() == [0, 0]
        made.low_latency_update_mask_buffer(other, True)
        for _ in range(2):
            assert masked() == [other == 0, other == 1]
            low_latency_layer(made, case, without=(other,))
        made.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        dist.barrier()
        made.low_latency_clean_mask_buffer()
        dist.barrier()
        assert masked() == [0, 0]
        low_latency_layer(made, case)
        if case.rank == 0:
            low_latency_layer(made, case, without=(1,))
            assert masked() == [0, 1]


def elastic_modes():
    with elastic_buffer() as made:
        for expand, sync, alignment in itertools.product((False, True), (True, False), (1, 8)):
            case = Case((0, 5) if alignment == 1 and expand else (16, 11))
            options = {"do_expand": expand, "do_cpu_sync": sync, "expert_alignment": alignment}
            rows, ids, weights, handle, event = made.dispatch(
                *case.inputs, num_experts=EXPERTS, num_max_tokens_per_rank=16, **options
            )
            aligned = [count + -count % alignment for count in case.counts]
            ends = list(itertools.accumulate(aligned))
            assert (handle.num_recv_tokens_per_expert_list, event.event) == (aligned if sync else [], None)
            by_rank = [int(part.sum()) for part in case.arrives.split([len(part) for part in case.all_ids])]
            assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == list(itertools.accumulate(by_rank))
            if expand:
                room = 2 * 16 * TOPK + case.local * (alignment - 1)
                assert (ids, len(rows)) == (None, ends[-1] if sync else room + -room % alignment)
                ends = [end - padded + count for end, padded, count in zip(ends, aligned, case.counts, strict=True)]
                for expert, (end, count) in enumerate(zip(ends, case.counts, strict=True)):
                    same(rows[end - count : end], case.of_expert(expert, case.all_tokens))
                results = case.run_expanded(rows, weights, handle)
            else:
                assert len(rows) == (sum(by_rank) if sync else 2 * 16)
                case.check_flat(rows, ids, weights)
                results = case.run_flat(rows, ids, weights)
            assert handle.psum_num_recv_tokens_per_expert.tolist() == ends
            sums, returned, _ = made.combine(results, handle, weights)
            case.check_sums(sums)
            same(returned, torch.where(case.ids >= 0, case.weights, 0))

            again = made.dispatch(-case.x, handle=handle, num_sms=handle.num_sms, do_cpu_sync=False)[0]
            same(made.combine(again, handle)[0], -made.combine(rows, handle)[0])


def decoding_matches_a_dispatch_that_waits():
    """The one that waits runs in high throughput, which `elastic_modes` checks."""

    def check_rows(found, wanted):
        found, wanted = (part if isinstance(part, tuple) else (part,) for part in (found, wanted))
        for own, other in zip(found, wanted, strict=True):
            for start, end in zip([0, *(end + -end % 4 for end in ends)], ends, strict=False):
                same(own[start:end], other[start:end])

    options = {"num_experts": EXPERTS, "do_expand": True, "expert_alignment": 4, "use_tma_aligned_col_major_sf": True}
    with elastic_buffer() as made:
        for counts, most, fp8 in (((24, 17), None, False), ((1, 0), 1, True), ((5, 8), 8, True)):
            case = Case(counts)
            x, ids = quantized(case.x) if fp8 else case.x, case.ids.clone()
            ids[::3, 2] = ids[::3, 0]
            wanted, _, wanted_weights, waited, _ = made.dispatch(x, ids, case.weights, **options)
            rows, _, weights, handle, event = made.dispatch(
                x, ids, case.weights, num_max_tokens_per_rank=most, do_cpu_sync=False,
                async_with_compute_stream=most == 8, **options,
            )  # fmt: skip
            rank_ends = handle.psum_num_recv_tokens_per_scaleup_rank
            event.current_stream_wait()
            ids.fill_(0)
            same(rank_ends, waited.psum_num_recv_tokens_per_scaleup_rank)
            same(handle.psum_num_recv_tokens_per_expert, waited.psum_num_recv_tokens_per_expert)
            ends = waited.psum_num_recv_tokens_per_expert.tolist()
            check_rows(rows, wanted)
            check_rows(weights, wanted_weights)
            assert not fp8 or rows[1].stride() == (1, len(weights))

            # Rows in FP32 are longer than those that the handle was made for.
            for tokens in (-case.x, case.x.float()):
                again, _, doubled, _, _ = made.dispatch(tokens, None, 2 * case.weights, handle=handle)
                wanted = made.dispatch(tokens, handle=waited)[0]
                check_rows(again, wanted)
                check_rows(doubled, 2 * wanted_weights)
                sums, returned, _ = made.combine(again, handle, weights)
                wanted_sums, wanted_returned, _ = made.combine(wanted, waited, wanted_weights)
                torch.testing.assert_close(sums, wanted_sums)
                same(returned, wanted_returned)
        with pytest.raises(Error, match="num_max_tokens_per_rank is 2"):
            made.dispatch(*case.inputs, num_max_tokens_per_rank=2, do_cpu_sync=False, **options)
        with pytest.raises(Error, match="num_max_tokens_per_rank is 25"):
            made.dispatch(*case.inputs, num_max_tokens_per_rank=25, do_cpu_sync=False, **options)


def small_batches_share_one_group_of_low_latency():
    """Its sums tell which algorithm has run: 256 + 1 + 1 stays 256 in BF16 only if one rank first adds 256 and 1."""
    made = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=512, hidden=HIDDEN, num_topk=TOPK)
    x = torch.ones(1, HIDDEN, dtype=torch.bfloat16, device=device())
    ids, weights = torch.tensor([[0, 1, 4]], device=device()), torch.tensor([[256.0, 1, 1]], device=device())
    with pytest.MonkeyPatch.context() as patch:
        for most, total in ((2, 258), (1, 258), (256, 258), (257, 256), (64, 258)):
            rows, _, row_weights, handle, _ = made.dispatch(
                x, ids, weights, num_experts=EXPERTS, num_max_tokens_per_rank=most, do_expand=True, do_cpu_sync=False
            )
            assert len(rows) == 2 * most * TOPK
            same(made.combine((rows * row_weights[:, None]).bfloat16(), handle)[0], x * total)
            patch.delattr("laneway._binding.new_group", raising=False)
    made.destroy()


def one_rank_replaces_its_elastic_buffer():
    def new_buffer(tokens):
        return deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=tokens, hidden=HIDDEN, num_topk=TOPK)

    made = new_buffer(1)
    for counts in ((4, 9), (200, 9), (5, 300)):
        case = Case(counts)
        if made.num_bytes < made.get_buffer_size_hint(made.group, len(case.x), HIDDEN, TOPK):
            made = new_buffer(len(case.x))
        *received, handle, _ = made.dispatch(*case.inputs, num_experts=EXPERTS, num_max_tokens_per_rank=len(case.x))
        case.check_sums(made.combine(case.run_flat(*received), handle)[0])
    made.destroy()


def hosts_are_counted():
    case = Case()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: f"host {case.rank}")
        with buffer() as made:
            per_rank, per_host, *_ = made.get_dispatch_layout(case.ids, EXPERTS)
    same(per_host, per_rank)


def threads_take_turns():
    cases, found = [Case(), Case((2, 9), seed=20)], []
    with buffer() as made:
        for case in cases:
            thread = threading.Thread(target=lambda case=case: found.append(dispatch(made, *case.inputs)))
            thread.start()
            thread.join()
        for case, (*received, _, handle, _) in zip(cases, found, strict=True):
            case.check_sums(made.combine(case.run_flat(*received), handle)[0])


def mistakes_are_named_and_lose_nothing():
    case = Case()
    x, ids, weights = case.inputs
    with buffer(low_latency_mode=True, allow_mnnvl=True, use_fabric=True) as made, elastic_buffer(sl_idx=0) as elastic:
        rows, _, _, _, handle, _ = dispatch(made, x, ids, weights, num_worst_tokens=0)
        blocks, _, sent, _, _ = made.low_latency_dispatch(x, ids, MAX_TOKENS, EXPERTS, use_fp8=False, use_nvfp4=False)
        for words, call in {
            "num_worst_tokens": lambda: dispatch(made, x, ids, weights, num_worst_tokens=99),
            "bias": lambda: made.combine(rows, handle, bias=x),
            "use_nvfp4": lambda: made.low_latency_dispatch(x, ids, MAX_TOKENS, EXPERTS, use_nvfp4=True),
            "zero_copy": lambda: made.low_latency_combine(blocks, ids, weights, sent, zero_copy=True),
            "use_logfmt": lambda: made.low_latency_combine(blocks, ids, weights, sent, use_logfmt=True),
            "overlap": lambda: made.low_latency_combine(blocks, ids, weights, sent, overlap=True, block_m=64),
            "do_magic": lambda: elastic.dispatch(x, ids, weights, num_experts=EXPERTS, do_magic=False),
            "comm": lambda: deep_ep.Buffer(dist.group.WORLD, comm=object()),
            "x is a 2D torch.float64": lambda: dispatch(made, x.double(), ids, weights),
            "multiple of 16": lambda: dispatch(made, x[:, :3], ids, weights),
            "topk_idx has": lambda: dispatch(made, x[1:], ids, weights),
            "topk_weights is a 2D torch.bfloat16": lambda: dispatch(made, x, ids, weights.bfloat16()),
            "the scales of x": lambda: dispatch(made, (x, weights[1:]), ids, weights),
            "needs topk_idx": lambda: made.dispatch(x),
            "handle's batch": lambda: made.dispatch(x[1:], handle),
            "dispatch received": lambda: made.combine(rows[1:], handle),
            "handle is tuple": lambda: made.combine(rows, ()),
            "the limit is 262144": lambda: dispatch(made, *(part[:1, :8].repeat(262145, 1) for part in case.inputs)),
            "cannot share evenly": lambda: elastic.dispatch(x, ids, weights, num_experts=9),
            "expert_alignment is 3": lambda: elastic.dispatch(
                x, ids, num_experts=8, do_expand=True, expert_alignment=3
            ),
            "num_max_tokens_per_rank is 2": lambda: elastic.dispatch(
                x, ids, weights, num_experts=EXPERTS, num_max_tokens_per_rank=2, do_cpu_sync=False
            ),
            "a rank has 30 tokens": lambda: elastic.dispatch(*Case((3, 30)).inputs, num_experts=EXPERTS),
            "do_expand is True": lambda: elastic.dispatch(x, handle=handle, do_expand=True),
            "num_max_dispatch_tokens_per_rank is 2": lambda: made.low_latency_dispatch(x, ids, 2, EXPERTS),
            "must be contiguous": lambda: made.low_latency_combine(
                blocks, ids, weights, sent, out=x.T.clone().contiguous().T
            ),
            "enable_shrink": made.low_latency_clean_mask_buffer,
        }.items():
            with pytest.raises(Error, match=words):
                call()
        layer(made, case)
        low_latency_layer(made, case)
    for call in (lambda: made.combine(rows, handle), lambda: layer(made, case), lambda: elastic.combine(rows, handle)):
        with pytest.raises(Error, match="destroyed"):
            call()


def failures_reach_every_rank():
    case = Case((4, 9))
    with buffer() as made, pytest.raises(Error, match=r"rank 1 .*expert id 8"):
        dispatch(made, case.x, case.ids.clamp_min(7) + case.rank, case.weights)
    with elastic_buffer() as made, pytest.raises(Error, match="num_max_tokens_per_rank"):
        for sync in (False, True):
            made.dispatch(*case.inputs, num_experts=EXPERTS, num_max_tokens_per_rank=len(case.x), do_cpu_sync=sync)

    made = deep_ep.Buffer(dist.group.WORLD)
    layer(made, case)
    if case.rank == 0:
        del made
        gc.collect()
    else:
        with pytest.raises(Error, match="rank 0 destroyed its buffer"):
            layer(made, case)


SCENARIOS = [
    normal_mode,
    any_batch_on_one_rank,
    shapes_change_between_calls,
    scales_in_every_layout,
    low_latency_mode,
    hooks_wait_for_no_peer_and_hold_their_tensors,
    two_hooks_are_pending,
    masks,
    elastic_modes,
    decoding_matches_a_dispatch_that_waits,
    small_batches_share_one_group_of_low_latency,
    one_rank_replaces_its_elastic_buffer,
    hosts_are_counted,
    threads_take_turns,
    mistakes_are_named_and_lose_nothing,
    failures_reach_every_rank,
    *deep_ep_streams.SCENARIOS,
]
GPU_SCENARIOS = deep_ep_streams.GPU_SCENARIOS

if __name__ == "__main__":
    plain.run_scenarios(SCENARIOS, GPU_SCENARIOS)
