"""Points what the frameworks ask of `cuda` at the CPU, where the emulator keeps its tensors."""

import contextlib
import types

import torch


def nothing(*arguments, **options):
    pass


class Timeline:
    """A stream or an event. Work on the CPU is done when its call returns, so there is nothing to order."""

    record = wait_event = nothing


def zeros_on_the_cpu(*shape, zeros=torch.zeros, device=None, **options):
    return zeros(*shape, device="cpu" if device == "cuda" else device, **options)


def redirect_tensors():
    torch.zeros = zeros_on_the_cpu
    torch.cuda.current_device = lambda: "cpu"


def redirect_streams():
    torch.Event = Timeline
    torch.Tensor.record_stream = torch.cuda.set_stream = torch.accelerator.synchronize = nothing
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.is_current_stream_capturing = lambda: False


def describe_a_gpu():
    torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(multi_processor_count=1)
