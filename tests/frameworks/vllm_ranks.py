"""What each rank of test_vllm.py runs: vLLM's modular MoE kernel on its DeepEP back ends, with plain experts."""

import contextlib
import os
import threading
import traceback

import plain_layer as plain
import served_layer as served
import torch
import without_gpu
from rank import LOCAL_EXPERTS, OWN_EXPERTS, RANK, RANKS, run_scenarios
from vllm.config import ParallelConfig, VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.distributed import get_dp_group, init_distributed_environment, initialize_model_parallel
from vllm.distributed.device_communicators import all2all
from vllm.forward_context import DPMetadata, create_forward_context, override_forward_context
from vllm.model_executor.layers.fused_moe import all2all_utils, modular_kernel, utils
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    FusedMoEQuantConfig,
    RoutingMethodType,
)
from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll, deepep_v2
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.utils import torch_utils
from vllm.v1.worker.ubatching import make_ubatch_contexts

MANAGERS = {
    "deepep_high_throughput": all2all.DeepEPHTAll2AllManager,
    "deepep_low_latency": all2all.DeepEPLLAll2AllManager,
    "deepep_v2": all2all.DeepEPV2All2AllManager,
}
BLOCKS = {"quant_dtype": served.E4M3, "block_shape": [served.BLOCK] * 2}
QUANTIZATIONS = {
    "bf16": {},
    "fp8": BLOCKS,
    "ue8m0": BLOCKS,
    "mxfp8": {"quant_dtype": "mxfp8", "is_scale_swizzled": False},
}


class Experts(modular_kernel.FusedMoEExpertsModular):
    """Takes the place of the grouped matrix products, which need a GPU."""

    def __init__(self, config, form):
        self.moe_config, self.quant_config, self.form = config, FusedMoEQuantConfig.make(**QUANTIZATIONS[form]), form

    # These choose among vLLM's own experts.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = None
    _supports_activation = _supports_parallel_config = None

    def activation_format(self):
        return self.moe_config.activation_format

    def supports_packed_ue8m0_act_scales(self):
        return self.form == "ue8m0"

    def finalize_weight_and_reduce_impl(self):
        return TopKWeightAndReduceDelegate() if self.activation_format().is_batched else TopKWeightAndReduceNoOP()

    def workspace_shapes(self, rows, *others):
        batched = (LOCAL_EXPERTS, RANKS * served.MAX_TOKENS)
        return (0,), (0,), (*(batched if self.activation_format().is_batched else [rows]), served.HIDDEN)

    def apply(self, output, hidden_states, a1q_scale, topk_ids, topk_weights, expert_tokens_meta, **others):
        counts = expert_tokens_meta.expert_num_tokens
        if self.activation_format().is_batched:
            output.copy_(served.run_batched(hidden_states, a1q_scale, counts, self.form))
            return
        local_ids = topk_ids - OWN_EXPERTS.start
        assert counts is None or counts.tolist() == [(local_ids == e).sum() for e in range(LOCAL_EXPERTS)]
        output.copy_(served.run_flat(served.dequantize(hidden_states, a1q_scale, self.form), local_ids, topk_weights))


@contextlib.contextmanager
def make_layer(backend, form, alignment=1):
    """Yield a layer, and the manager that has made its buffer."""
    parallel = FusedMoEParallelConfig.make(1, 1, RANKS, 1, get_current_vllm_config().parallel_config)
    parallel.all2all_backend = backend
    config = FusedMoEConfig(
        num_experts=plain.EXPERTS,
        num_logical_experts=plain.EXPERTS,
        num_local_experts=LOCAL_EXPERTS,
        experts_per_token=plain.TOPK,
        hidden_dim=served.HIDDEN,
        intermediate_size=1,
        max_num_tokens=served.MAX_TOKENS,
        activation=MoEActivation.SILU,
        routing_method=RoutingMethodType.Default,
        moe_parallel_config=parallel,
        in_dtype=torch.bfloat16,
        device="cpu",
    )
    manager, experts = MANAGERS[backend](get_dp_group().cpu_group), Experts(config, form)
    prepare_finalize = all2all_utils.maybe_make_prepare_finalize(
        config, experts.quant_config, all2all_manager=manager, expert_input_alignment=alignment
    )
    kernel = modular_kernel.FusedMoEKernel(prepare_finalize, experts)
    # vLLM reads only the shape of the experts' matrices.
    matrices = torch.empty(LOCAL_EXPERTS, 1, served.HIDDEN)

    def layer(batch):
        tokens, ids, weights = batch
        return kernel.impl.apply(tokens, matrices, matrices, ids, weights, global_num_experts=plain.EXPERTS)

    yield layer, manager
    manager.destroy()


def forward_context(counts):
    return create_forward_context(None, get_current_vllm_config(), dp_metadata=DPMetadata(torch.tensor(counts)))


def check_batches(layer):
    for seed, counts in enumerate(served.STEPS):
        batch = served.batch(seed, counts)
        with override_forward_context(forward_context(counts)):
            batch.check(layer(batch))


def check_micro_batches(layer):
    """Each thread runs two layers, and they take turns as in vLLM's dual batch overlap."""
    steps, ready = served.STEPS[:2], threading.Barrier(3)
    streams = without_gpu.Timeline(), without_gpu.Timeline()
    contexts = make_ubatch_contexts(2, *streams, [forward_context(counts) for counts in steps], ready)

    def run(context, counts):
        batches = [served.batch(10 + 2 * index + context.id, counts) for index in range(2)]
        try:
            with context:
                outputs = [layer(batch) for batch in batches]
            for batch, output in zip(batches, outputs, strict=True):
                batch.check(output)
        except BaseException:
            # The other thread would wait for its turn for ever.
            traceback.print_exc()
            os._exit(1)

    threads = [threading.Thread(target=run, args=pair) for pair in zip(contexts, steps, strict=True)]
    for thread in threads:
        thread.start()
    ready.wait()
    contexts[0].cpu_wait_event.set()
    for thread in threads:
        thread.join()


def check(backend, form, alignment=1):
    with make_layer(backend, form, alignment) as (layer, manager):
        manager.set_num_sms(8)
        check_batches(layer)
        check_micro_batches(layer)


def high_throughput(form):
    check("deepep_high_throughput", form)


def low_latency(form):
    check("deepep_low_latency", form)


def v2(layout, sync, form):
    options = get_current_vllm_config().kernel_config
    options.deepep_v2_do_expand, options.deepep_v2_do_cpu_sync = layout == "expanded", sync == "sync"
    check("deepep_v2", form, alignment=4 if layout == "expanded" else 1)


def a_rank_is_masked_and_returns():
    options = get_current_vllm_config().parallel_config
    options.enable_fault_tolerance = True
    with make_layer("deepep_low_latency", "bf16") as (layer, manager):
        assert not manager.query_fault()
        check_batches(layer)
        assert not manager.query_fault()
        if RANK == 0:
            manager.update_mask(1)
            assert manager.query_active_mask().tolist() == [0, 1]
            assert not manager.query_fault(), "vLLM knows of this one"
            batch = served.batch(20, served.STEPS[0])
            batch.check(layer(batch), experts=LOCAL_EXPERTS)
        torch.distributed.barrier()
        manager.clean_buffers()
        assert manager.query_active_mask().tolist() == [0, 0]
        check_batches(layer)
    options.enable_fault_tolerance = False


def quantize_mxfp8(tokens, swizzled, alignment):
    """vLLM's own version for the CPU refuses an empty batch."""
    rows, scales = served.quantize(tokens, 32, scale_ue8m0=True)
    return rows, scales.view(torch.uint8)


def leave_out_the_gpu():
    without_gpu.redirect_tensors()
    without_gpu.redirect_streams()
    # vLLM wraps torch.cuda.set_stream to remember each thread's stream.
    torch.cuda.set_stream, torch_utils.prev_set_stream = torch_utils._patched_set_stream, without_gpu.nothing
    utils.per_token_group_quant_fp8, utils.mxfp8_e4m3_quantize = served.quantize, quantize_mxfp8
    # The factory imports these only where it finds a GPU.
    all2all_utils.DeepEPHTPrepareAndFinalize = deepep_ht.DeepEPHTPrepareAndFinalize
    all2all_utils.DeepEPLLPrepareAndFinalize = deepep_ll.DeepEPLLPrepareAndFinalize
    all2all_utils.DeepEPV2PrepareAndFinalize = deepep_v2.DeepEPV2PrepareAndFinalize
    all2all_utils.DEEPEP_QUANT_BLOCK_SHAPE = deepep_ll.DEEPEP_QUANT_BLOCK_SHAPE


if __name__ == "__main__":
    leave_out_the_gpu()
    plain.join_ranks()
    parallel_config = ParallelConfig(
        data_parallel_size=RANKS, enable_expert_parallel=True, distributed_executor_backend="external_launcher"
    )
    with set_current_vllm_config(VllmConfig(parallel_config=parallel_config)):
        init_distributed_environment(RANKS, RANK, os.environ["STORE"], backend="gloo")
        initialize_model_parallel()
        run_scenarios(globals())
