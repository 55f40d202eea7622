"""Where the kernels of one call run, and what keeps its tensors from PyTorch's allocator meanwhile."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Concatenate, NamedTuple, ParamSpec

from laneway import Error, _binding
from laneway._streams import address_of, device_module, lend

from deep_ep._transport import Group, Transport
from deep_ep.utils import EventHandle, EventOverlap

Rest = ParamSpec("Rest")
Event = EventOverlap | EventHandle | None


class Order(NamedTuple):
    """How the caller orders a call with its own work."""

    previous_event: Event = None
    asynchronous: bool = False
    allocate_on_comm_stream: bool = False

    def call(self, transport: Transport, inputs: Iterable[object]) -> "Call":
        event = self.previous_event.event if isinstance(self.previous_event, EventOverlap) else self.previous_event
        if event is None and not self.asynchronous:
            return Call(transport)
        if not isinstance(event, EventHandle | None):
            raise Error(f"previous_event is {type(event).__name__}, but must come from capture() or from a call.")
        return SideCall(transport, self._replace(previous_event=event), inputs)


class Call(contextlib.AbstractContextManager["Call"]):
    """One that nothing is to overlap. It runs on the current stream, which spares a graph two edges between streams."""

    def __init__(self, transport: Transport) -> None:
        self.stream = transport.current_stream()
        self.event = EventOverlap()
        """The end of the call, once the context has ended."""

    def launch(
        self, function: Callable[Concatenate[_binding.Group, int, Rest], None], group: Group, /,
        *arguments: Rest.args, **keywords: Rest.kwargs,
    ) -> None:  # fmt: skip
        function(group.made, self.stream, *arguments, **keywords)

    def share(self, tensors: Iterable[object]) -> None:
        """For the results of PyTorch's own kernels."""

    def __exit__(self, *_: object) -> None:
        pass


class SideCall(Call):
    """One on the communication stream. Every tensor that it touches is safe there and on the caller's stream."""

    def __init__(self, transport: Transport, order: Order, inputs: Iterable[object]) -> None:
        self._side, self._current = transport.side_stream, device_module().current_stream()
        self.stream, self.event, self._asynchronous = address_of(self._side), EventOverlap(), order.asynchronous
        # Memory from the caller's stream may be in use there until now, which is later than its event.
        self._allocates_aside = order.allocate_on_comm_stream or order.previous_event is not None
        self._scope = device_module().stream(self._side if self._allocates_aside else None)
        if isinstance(order.previous_event, EventHandle):
            order.previous_event.hold_back(self._side)
        else:
            self._side.wait_stream(self._current)
        lend(inputs, self._side)

    def __enter__(self) -> Call:
        self._scope.__enter__()
        return self

    def launch(
        self, function: Callable[Concatenate[_binding.Group, int, Rest], None], group: Group, /,
        *arguments: Rest.args, **keywords: Rest.kwargs,
    ) -> None:  # fmt: skip
        if not self._allocates_aside:
            self._side.wait_stream(self._current)
        function(group.made, self.stream, *arguments, **keywords)
        self.share(keywords.values())

    def share(self, tensors: Iterable[object]) -> None:
        tensors = list(tensors)
        lend(tensors, self._side)
        if self._allocates_aside:
            lend(tensors, self._current)

    def __exit__(self, *error: object) -> None:
        self._scope.__exit__(*error)
        if self._asynchronous:
            self.event = EventOverlap(EventHandle(self._side))
        else:
            self._current.wait_stream(self._side)
