"""A collective call as a custom operator of PyTorch, which plain eager code goes around."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.utils.checkpoint import CheckpointPolicy

from laneway._connection import connection_of
from laneway._tensors import traceable_allocator

Context = Any  # autograd's has no type
Function = Callable[..., Any]

_PLAIN = (Tensor, torch.nn.Parameter)


def forbid_recomputing() -> None:
    """For the operator that is being traced. Under a checkpoint the compiler would repeat it in the backward pass.

    It cannot do that for one with effects, and an idle rank's graph might not need the repeat that the others wait for.
    """
    if "recompute" in (notes := torch.fx.traceback.get_current_meta()):
        notes["recompute"] = CheckpointPolicy.MUST_SAVE


class Operator:
    """PyTorch's dispatcher costs several times as much as a call, so it is used only where something may be tracing.

    The schema starts with all of its tensors, and ends with the group's name. `body` takes the group's connection, an
    allocator, whether to launch, and then the other arguments. Without launching it gives only the outputs' shapes.
    """

    def __init__(self, name: str, schema: str, body: Function) -> None:
        def run(*arguments: Any) -> object:  # noqa: ANN401 - the schema has the types
            connection = connection_of(arguments[-1])
            return body(connection, connection.allocator(), True, *arguments[:-1])

        def trace(*arguments: Any) -> object:  # noqa: ANN401
            forbid_recomputing()
            connection = connection_of(arguments[-1])
            return body(connection, traceable_allocator(connection.device), False, *arguments[:-1])

        self._name, self._run, self._tensors = name, run, schema.split("->")[0].count("Tensor")
        self._registered = torch.library.custom_op(f"laneway::{name}", run, mutates_args=(), schema=schema)
        self._registered.register_fake(trace)
        # The other ranks need each call, also where this rank's result is empty or unused. So the compiler may not
        # drop, repeat or reorder any.
        self._registered.register_effect(EffectType.ORDERED)
        self._with_gradients: Function = self._registered

    def register_autograd(self, differentiate: Function, keep: Function = lambda ctx, inputs, output: None) -> None:
        """As that of a custom operator."""
        run = self._run

        def forward(ctx: Context, *arguments: object) -> object:
            result = run(*arguments)
            keep(ctx, arguments, result)
            return result

        self._registered.register_autograd(differentiate, setup_context=keep)
        members = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        function = type(self._name, (torch.autograd.Function,), members)
        # The wrapper that this skips is for the transforms of torch.func, whose tensors have no memory to send.
        self._with_gradients = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def __call__(self, *arguments: Any) -> Any:  # noqa: ANN401
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return self._registered(*arguments)
        differentiable = False
        for tensor in arguments[: self._tensors]:
            if tensor is not None:
                if type(tensor) not in _PLAIN:
                    return self._registered(*arguments)
                differentiable = differentiable or tensor.requires_grad
        if differentiable and torch.is_grad_enabled():
            return self._with_gradients(*arguments)
        return self._run(*arguments)


def operator(schema: str) -> Callable[[Function], Operator]:
    return lambda body: Operator(body.__name__, schema, body)
