"""Events, by which callers order their streams with a buffer's."""

from collections.abc import Sequence

from laneway._streams import Stream, device_module
from torch import Tensor


class EventHandle:
    """A point in a stream: the end of what is now queued on the current one."""

    def __init__(self, stream: Stream | None = None) -> None:
        module = device_module()
        self._event = module.Event()
        self._event.record(stream or module.current_stream())

    def current_stream_wait(self) -> None:
        self.hold_back(device_module().current_stream())

    def hold_back(self, stream: Stream) -> None:
        self._event.wait(stream)


class EventOverlap:
    """The end of a call. As a context, it makes the current stream wait after the body, which runs beside the call."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: Sequence[Tensor] | None = None) -> None:
        self.event = event
        """None unless the call was asynchronous."""
        self.extra_tensors = extra_tensors
        """They live as long as this does."""

    def current_stream_wait(self) -> None:
        if self.event is not None:
            self.event.current_stream_wait()

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        self.current_stream_wait()
