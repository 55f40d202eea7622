"""What each rank of test_torchtitan.py runs: torchtitan's DeepEP dispatch and combine, against the plain layer."""

import plain_layer as plain
import pytest
import torch
import torch.distributed as dist
import torch_remat
from rank import DEVICE, LOCAL_EXPERTS, ON_GPU, OWN_EXPERTS, RANK, compare, in_zones, run_scenarios
from torchtitan.distributed.deepep import deepep

DTYPE = torch.bfloat16


def run_experts(rows, counts, matrices):
    """A row that no expert owns becomes NaN, which a combine must not read."""
    owned = in_zones(rows, counts.cumsum(0) - counts, counts)[:, :, None]
    results = torch.tanh(torch.where(owned, rows, 0) @ matrices).sum(0)
    return torch.where(owned.any(0), results, torch.nan)


def functions(*, expanded=False, recompute=False):
    shape = {"hidden": plain.HIDDEN, "num_max_tokens_per_rank": plain.MAX_TOKENS, "num_topk": plain.TOPK}
    deepep.get_buffer(dist.group.WORLD, **shape, deterministic=recompute)

    def layer(tokens, ids, weights, matrices):
        rows, counts, state = deepep.dispatch_tokens(
            tokens,
            ids,
            weights,
            LOCAL_EXPERTS,
            plain.EXPERTS,
            num_tokens_per_rank=plain.MAX_TOKENS,
            remat_region_name="dispatch",
            recompute=recompute,
            cuda_graph_compatible=expanded,
        )
        assert state.cuda_graph_compatible == expanded
        results = run_experts(rows, counts, matrices)
        output = deepep.combine_tokens(results, state, remat_region_name="combine", recompute=recompute)
        deepep.sync_combine()
        return output

    return layer


def dispatcher(*, expanded=False):
    if torch.__version__ < "2.15":
        pytest.skip("DeepEPTokenDispatcher does not import with a PyTorch older than torchtitan's")
    from torchtitan.distributed.spmd_types import set_spmd_meshes
    from torchtitan.models.common.moe.token_dispatcher import DeepEPTokenDispatcher

    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, DEVICE.type, mesh_dim_names=("ep",))
    set_spmd_meshes(dense_mesh=mesh, sparse_mesh=mesh, dense_sp_enabled=False)
    module = DeepEPTokenDispatcher.Config(
        num_experts=plain.EXPERTS,
        top_k=plain.TOPK,
        hidden_dim=plain.HIDDEN,
        num_max_tokens_per_rank=plain.MAX_TOKENS,
        cuda_graph_compatible=expanded,
    ).build()
    module.init_buffer()

    def layer(tokens, ids, weights, matrices):
        rows, counts, metadata = module.dispatch(tokens, weights, ids, None)
        return module.combine(run_experts(rows, counts, matrices), metadata, tokens)

    return layer


# The class takes a rank's batch for the largest of all, so its batches are equal.
INTERFACES = {"functions": (functions, [(24, 17), (5, 24)]), "dispatcher": (dispatcher, [(24, 24), (9, 9)])}


def make_case(seed, counts, dtype=DTYPE):
    """Return this rank's inputs, the gradient of its output, and what the plain layer makes of all ranks' inputs."""
    whole, matrices = plain.batch(seed, sum(counts)).to("cpu", torch.float64), plain.matrices().requires_grad_()
    output = plain.layer(*whole[:3], matrices)
    output.backward(whole.output_grads)
    own = plain.Batch(*(tensor.detach().split(counts)[RANK] for tensor in whole)).to(DEVICE, dtype)
    wanted = [tensor.split(counts)[RANK] for tensor in (output, whole.tokens.grad, whole.weights.grad)]
    inputs = (*own[:3], matrices.detach()[OWN_EXPERTS].to(DEVICE, dtype).requires_grad_())
    return inputs, own.output_grads, [*wanted, matrices.grad[OWN_EXPERTS]]


def check_gradients(layer, steps, dtype):
    """All forward passes come first, so that several handles are alive, as in a model of several layers."""
    cases = [make_case(10 * step, counts, dtype) for step, counts in enumerate(steps)]
    outputs = [layer(*inputs) for inputs, _, _ in cases]
    for output, ((tokens, _, weights, matrices), output_grads, wanted) in zip(outputs, cases, strict=True):
        output.backward(output_grads)
        found = {"output": output, "tokens": tokens.grad, "weights": weights.grad, "matrices": matrices.grad}
        for (name, tensor), right in zip(found.items(), wanted, strict=True):
            compare(name, tensor, right, dtype)


def training(interface, dtype):
    make_layer, steps = INTERFACES[interface]
    check_gradients(make_layer(), steps, getattr(torch, dtype))


def recomputed_training():
    check_gradients(torch_remat.checkpoint()(functions(recompute=True)), INTERFACES["functions"][1], DTYPE)


def inference(interface):
    make_layer, steps = INTERFACES[interface]
    layer = make_layer(expanded=True)
    for step, counts in enumerate(steps):
        inputs, _, wanted = make_case(10 * step, counts)
        with torch.inference_mode():
            compare("output", layer(*inputs), wanted[0], DTYPE)


def inference_in_a_graph(interface):
    if not ON_GPU:
        pytest.skip("PyTorch has no graphs on the CPU")
    make_layer, (counts, _) = INTERFACES[interface]
    layer, stream, graph = make_layer(expanded=True), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        cases = [make_case(seed, counts) for seed in (0, 100, 200, 300)]
        static = cases[0][0]
        with torch.no_grad():
            layer(*static)
            with torch.cuda.graph(graph, stream=stream):
                output = layer(*static)
            for inputs, _, wanted in cases[1:]:
                for old, new in zip(static, inputs, strict=True):
                    old.copy_(new)
                graph.replay()
                compare("output", output, wanted[0], DTYPE)
    torch.cuda.synchronize()


if __name__ == "__main__":
    if not ON_GPU:
        # torchtitan registers its two operators for CUDA alone.
        torch.library.impl("deepep::dispatch", "CPU", deepep._dispatch_op_impl)
        torch.library.impl("deepep::combine", "CPU", deepep._combine_op_impl)
    plain.join_ranks()
    run_scenarios(globals())
