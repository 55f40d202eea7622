"""PyTorch's streams, and keeping tensors from its allocator while they use them. On the emulator these do nothing."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from laneway import _binding
from laneway._library import Error

Stream = Any  # torch.cuda's, or on the emulator torch.cpu's
Result = TypeVar("Result")


def device_module() -> Any:  # noqa: ANN401 - the two modules have no common type
    return torch.cpu if _binding.emulated() else torch.cuda


def stream_finder(device: torch.device) -> Callable[[], int]:
    """Return what gives the current stream's address. Making a `torch.cuda.Stream` for it costs as much as a launch."""
    if device.type == "cpu":
        return lambda: 0
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def address_of(stream: Stream) -> int:
    return getattr(stream, "cuda_stream", 0)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def new_side_stream() -> Stream:
    """It has priority, so that a transfer starts beside a large kernel and not after it."""
    return device_module().Stream(priority=-1)


def lend(values: Iterable[object], stream: Stream) -> None:
    """Once a tensor among them is freed, its memory stays unused until the stream has done what it then has queued."""
    for value in values:
        if isinstance(value, Tensor) and value.is_cuda:
            value.record_stream(stream)


class Pending(Generic[Result]):
    """A call that has been started."""

    def __init__(self, finish: Callable[[], Result]) -> None:
        self._finish: Callable[[], Result] | None = finish

    def wait(self) -> Result:
        """Make the current stream wait for the call, and return its result. It can be called once."""
        finish, self._finish = self._finish, None
        if finish is None:
            raise Error("this call has been waited for already. Keep what its first wait() returned.")
        return finish()


def start_on(stream: Stream, work: Callable[[], Result], inputs: Iterable[object]) -> Pending[Result]:
    """Queue `work` on the stream, which must already wait for the inputs. It gives a tensor, or a tuple with some."""
    module = device_module()
    lend(inputs, stream)
    with module.stream(stream):
        result = work()
    done = module.Event()
    done.record(stream)

    def finish() -> Result:
        current = module.current_stream()
        done.wait(current)
        lend(result if isinstance(result, tuple) else (result,), current)
        return result

    return Pending(finish)
