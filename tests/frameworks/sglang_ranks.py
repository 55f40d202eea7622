"""What each rank of test_sglang.py runs: SGLang's DeepEP dispatchers, with plain experts."""

import plain_layer as plain
import served_layer as served
import torch
import torch.distributed as dist
import without_gpu
from rank import LOCAL_EXPERTS, in_zones, run_scenarios
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.dp_attention import set_is_extend_in_batch
from sglang.srt.layers.moe.token_dispatcher import deepep, deepep_v2
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import DeepEPMode
from sglang.srt.runtime_context import get_context, get_resources

SHAPE = {
    "router_topk": plain.TOPK,
    "num_experts": plain.EXPERTS,
    "num_local_experts": LOCAL_EXPERTS,
    "hidden_size": served.HIDDEN,
    "params_dtype": torch.bfloat16,
}
ALIGNMENT = 128


def start_afresh(form):
    """SGLang keeps one buffer for the process, and takes the format of its scales from the GPU that DeepGEMM finds."""
    get_resources().buffers.clear()
    deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM = True
    deep_gemm_wrapper.DEEPGEMM_BLACKWELL = deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0 = form == "ue8m0"
    deep_gemm_wrapper.DEEPGEMM_NEED_TMA_ALIGNED_SCALES = form != "ue8m0"


def inputs_of(batch):
    return batch.tokens, StandardTopKOutput(batch.weights, batch.ids.int(), None)


def make_dispatcher(mode, form, hook=True):
    dispatcher = deepep.DeepEPDispatcher(
        dist.group.WORLD, **SHAPE, deepep_mode=DeepEPMode(mode), async_finish=True, return_recv_hook=hook
    )
    dispatcher.set_quant_config({"dispatcher_output_dtype": "bf16" if form == "bf16" else "fp8"})
    return dispatcher


def run_experts(received, form):
    rows, scales, ids, weights, counts = received[:5]
    if received.format.is_deepep_ll():
        return deepep.DeepEPLLCombineInput(served.run_batched(rows, scales, counts, form), ids, weights)
    found = torch.bincount(ids[ids >= 0], minlength=LOCAL_EXPERTS)
    assert counts == (found + -found % ALIGNMENT).tolist()
    results = served.run_flat(served.dequantize(rows, scales, form), ids, weights)
    return deepep.DeepEPNormalCombineInput(results, ids, weights)


def one_batch(dispatcher, batch, form):
    batch.check(dispatcher.combine(run_experts(dispatcher.dispatch(*inputs_of(batch)), form)))


def two_batches(dispatchers, batches, form):
    """As in SGLang's two batch overlap, one batch's tokens travel while the other's experts run."""
    first, second = dispatchers
    first.dispatch_a(*inputs_of(batches[0]))
    received = first.dispatch_b()
    second.dispatch_a(*inputs_of(batches[1]))
    results = run_experts(received, form)
    received = second.dispatch_b()
    first.combine_a(results)
    # SGLang too drops the rows of a combine that is under way.
    del results
    results = run_experts(received, form)
    batches[0].check(first.combine_b())
    second.combine_a(results)
    batches[1].check(second.combine_b())


def two_batches_side_by_side(dispatchers, batches, form):
    """Both batches travel at once, which DeepEP allows a model's schedule to do."""
    for dispatcher, batch in zip(dispatchers, batches, strict=True):
        dispatcher.dispatch_a(*inputs_of(batch))
    received = [dispatcher.dispatch_b() for dispatcher in dispatchers]
    for dispatcher, rows in zip(dispatchers, received, strict=True):
        dispatcher.combine_a(run_experts(rows, form))
    for dispatcher, batch in zip(dispatchers, batches, strict=True):
        batch.check(dispatcher.combine_b())


def v1(mode, form, hook=True):
    start_afresh(form)
    dispatchers = [make_dispatcher(mode, form, hook) for _ in range(2)]
    batches = [served.batch(seed, counts) for seed, counts in enumerate(served.STEPS)]
    # In the automatic mode a prefill takes the normal path, and a decode the low-latency one.
    phases = (True, False) if mode == "auto" else (mode == "normal",)
    for batch in batches:
        for prefill in phases:
            set_is_extend_in_batch(prefill)
            one_batch(dispatchers[0], batch, form)
    for prefill in phases:
        set_is_extend_in_batch(prefill)
        two_batches(dispatchers, batches[:2], form)
        two_batches_side_by_side(dispatchers, batches[:2], form)


def low_latency_with_events():
    v1("low_latency", "fp8", hook=False)


def run_v2_experts(received, form):
    rows, scales, ids, weights, ends = received[:5]
    if form == "ue8m0":
        assert scales.stride(0) == 1 and scales.stride(1) % 4 == 0, "DeepGEMM reads the scales by aligned column"
    if received.is_expanded:
        starts = torch.nn.functional.pad(ends + -ends % ALIGNMENT, (1, -1))
        owned = in_zones(rows, starts, ends - starts)
        ids, weights = torch.where(owned.T, torch.arange(LOCAL_EXPERTS), -1), weights[:, None]
    results = served.run_flat(served.dequantize(rows, scales, form), ids, weights)
    results[(ids < 0).all(1)] = torch.nan
    return deepep_v2.DeepEPv2CombineInput(results, None if received.is_expanded else weights)


def v2(phase, form):
    start_afresh(form)
    set_is_extend_in_batch(phase == "prefill")
    dispatchers = [
        deepep_v2.DeepEPv2Dispatcher(dist.group.WORLD, **SHAPE, use_fp8_dispatch=form != "bf16") for _ in range(2)
    ]
    # These dispatchers have no halves of calls, so two batches overlap only in that both handles are alive.
    for steps in (served.STEPS[:2], served.STEPS[2:]):
        batches = [served.batch(seed, counts) for seed, counts in enumerate(steps)]
        received = [one.dispatch(*inputs_of(batch)) for one, batch in zip(dispatchers, batches, strict=True)]
        for one, batch, rows in zip(dispatchers, batches, received, strict=True):
            batch.check(one.combine(run_v2_experts(rows, form)))


if __name__ == "__main__":
    without_gpu.describe_a_gpu()
    deepep.sglang_per_token_group_quant_fp8 = deepep_v2.sglang_per_token_group_quant_fp8 = served.quantize
    envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK.set(served.MAX_TOKENS)
    envs.SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK.set(served.MAX_TOKENS)
    plain.join_ranks()
    with get_context().override_server_args():
        run_scenarios(globals())
