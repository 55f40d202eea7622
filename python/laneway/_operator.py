"""A collective call as a custom operator of PyTorch, which plain eager code goes around."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.utils.checkpoint import CheckpointPolicy

Context = Any  # autograd's has no type
Function = Callable[..., Any]

_PLAIN = (Tensor, torch.nn.Parameter)


def forbid_recomputing() -> None:
    """For the operator that is being traced. Under a checkpoint the compiler would repeat it in the backward pass.

    It cannot do that for one with effects, and an idle rank's graph might not need the repeat that the others wait for.
    """
    if "recompute" in (notes := torch.fx.traceback.get_current_meta()):
        notes["recompute"] = CheckpointPolicy.MUST_SAVE


def operator(
    name: str,
    schema: str,
    run: Function,
    outputs: Function,
    keep: Function = lambda ctx, inputs, output: None,
    differentiate: Function | None = None,
) -> Function:
    """Return what makes the call. The schema starts with all of its tensors.

    `outputs` takes the arguments of `run`, and only allocates. The last two are as for `register_autograd`.
    PyTorch's dispatcher costs several times as much as the call, so it is used only where something may be tracing.
    """
    registered = torch.library.custom_op(f"laneway::{name}", run, mutates_args=(), schema=schema)
    tensors = schema.split("->")[0].count("Tensor")

    @registered.register_fake
    def _(*arguments: object) -> object:
        forbid_recomputing()
        return outputs(*arguments)

    # The other ranks need each call, also where this rank's result is empty or unused. So the compiler may not drop,
    # repeat or reorder any.
    registered.register_effect(EffectType.ORDERED)

    def forward(ctx: Context, *arguments: object) -> object:
        result = run(*arguments)
        keep(ctx, arguments, result)
        return result

    with_gradients: Function = registered
    if differentiate is not None:
        registered.register_autograd(differentiate, setup_context=keep)
        members = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        with_gradients = type(name, (torch.autograd.Function,), members).apply  # type: ignore[attr-defined]

    def call(*arguments: Any) -> object:  # noqa: ANN401 - the schema has the types
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return registered(*arguments)
        differentiable = False
        for tensor in arguments[:tensors]:
            if tensor is not None:
                if type(tensor) not in _PLAIN:
                    return registered(*arguments)
                differentiable = differentiable or tensor.requires_grad
        return with_gradients(*arguments) if differentiable and torch.is_grad_enabled() else run(*arguments)

    return call
