"""What each rank of test_megatron.py runs: Megatron-Core's MoELayer on deep_ep, beside the same on its all-gather."""

import plain_layer as plain
import torch
import without_gpu
from megatron.core import parallel_state
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer.transformer_config import TransformerConfig
from rank import DEVICE, ON_GPU, RANK, RANKS, compare, run_scenarios

HIDDEN = 64


def make_layer(dtype, **dispatcher):
    config = TransformerConfig(
        num_layers=1,
        num_attention_heads=1,
        hidden_size=HIDDEN,
        ffn_hidden_size=HIDDEN,
        num_moe_experts=plain.EXPERTS,
        moe_router_topk=plain.TOPK,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        expert_model_parallel_size=RANKS,
        add_bias_linear=False,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        use_cpu_initialization=True,
        perform_initialization=False,
        **dispatcher,
    )
    build = get_moe_module_spec(use_te=False, num_experts=plain.EXPERTS, moe_grouped_gemm=False)
    layer = build(config=config, layer_number=1).to(DEVICE)
    for index, (name, parameter) in enumerate(layer.named_parameters()):
        seed = 1000 + index + (100 * RANK if "experts" in name else 0)
        parameter.data.copy_(plain.numbers(seed, *parameter.shape) / 8)
    return layer


def clearly_routed_tokens(seed, count, router):
    """Near a tie, one rounding in the router's weights would send a token to another expert."""
    tokens = plain.numbers(seed, 4 * count, HIDDEN)
    logits = (tokens @ router.weight.detach().cpu().double().T).sort(descending=True).values
    return tokens[(logits[:, plain.TOPK - 1] - logits[:, plain.TOPK]).topk(count).indices]


def train_step(layer, tokens, output_grads, rows):
    """The batch is padded to `rows` with tokens that add nothing to any gradient."""
    leaf = tokens.to(DEVICE, layer.config.params_dtype).requires_grad_()
    output = layer(torch.nn.functional.pad(leaf, (0, 0, 0, rows - len(leaf)))[:, None])[0][: len(leaf), 0]
    layer.zero_grad()
    output.backward(output_grads.to(output))
    torch.optim.SGD(layer.parameters(), lr=0.2 / len(leaf)).step()
    results = {"output": output, "gradient of the input": leaf.grad}
    for name, parameter in layer.named_parameters():
        results |= {name: parameter, f"gradient of {name}": parameter.grad}
    return results


def train(backend, dtype_name, steps):
    """Each step has a batch size for each rank. New process groups make Megatron take a new buffer."""
    dtype = getattr(torch, dtype_name)
    parallel_state.initialize_model_parallel(expert_model_parallel_size=RANKS, create_gloo_process_groups=False)
    layer = make_layer(dtype, moe_token_dispatcher_type="flex", moe_flex_dispatcher_backend=backend)
    reference = make_layer(dtype, moe_token_dispatcher_type="allgather")
    for step, counts in enumerate(steps):
        seed, count = 10 * step + RANK, counts[RANK]
        batch = clearly_routed_tokens(seed, count, reference.router), plain.numbers(seed + 5, count, HIDDEN)
        found = train_step(layer, *batch, rows=count)
        # An all-gather takes the same number of rows from every rank.
        wanted = train_step(reference, *batch, rows=max(counts))
        for name, tensor in wanted.items():
            compare(f"{name} of step {step}", found[name], tensor, dtype)
    parallel_state.destroy_model_parallel()


def equal_batches(backend, dtype):
    train(backend, dtype, [(24, 24)] * 4)


def all_batches_grow(backend, dtype):
    train(backend, dtype, [(8, 8), (40, 40), (300, 300), (16, 16)])


def one_batch_grows(backend, dtype):
    train(backend, dtype, [(16, 16), (16, 300), (40, 16), (16, 16)])


if __name__ == "__main__":
    if not ON_GPU:
        without_gpu.redirect_tensors()
    plain.join_ranks()
    run_scenarios(globals())
