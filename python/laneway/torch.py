"""Laneway for PyTorch: dispatch and combine on tensors, with autograd, CUDA graphs and torch.compile."""

from datetime import timedelta
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from laneway import _operators
from laneway._calls import Connection, Shape, find_device
from laneway._communicator import on_all_ranks
from laneway._library import Error

__all__ = ["Group", "Received"]

_TOKEN_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_LARGEST = 2**31 - 1


class Received(NamedTuple):
    """What a dispatch brought to this rank. Rows of `tokens` that belong to no expert are zeros."""

    tokens: Tensor
    """[N, hidden]: local expert e has the `counts[e]` rows from `offsets[e]`."""
    counts: Tensor
    """[local experts], int32. They include the rows of zeros that `alignment` adds."""
    offsets: Tensor
    """[local experts], int32."""
    total: Tensor | None
    """[1], int32: the rows that were sent here, of which those beyond N were dropped. None in low latency."""
    weights: Tensor
    """What `combine` multiplies by, in float32: [N], or in low latency this rank's own [tokens, topk]."""
    ids: Tensor
    routing: Tensor


def _count(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, int) or not least <= value <= _LARGEST:
        raise Error(f"{name} is {value!r}, but it must be a whole number from {least} to {_LARGEST}.")
    return value


class Group:
    """The experts of a layer, dealt over the ranks of a process group. Layers of one shape can share a group.

    Making it, its calls, their backward passes and closing it are collective: all ranks make them in one order.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        *,
        experts: int,
        topk: int,
        hidden: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        low_latency: bool = False,
        capacity: int | Literal["exact"] | None = None,
        alignment: int = 1,
        sms: int | None = None,
        timeout: timedelta | None = None,
        zero_unused_rows: bool = True,
    ) -> None:
        """Connect the ranks of `process_group`, or else of the default one, on the current CUDA device.

        Args:
            process_group: Of any backend. It only carries the id of the group's own NCCL communicator.
            experts: Of all ranks together. Each rank holds an equal run of them.
            topk: The experts that each token names.
            hidden: With `dtype`, the longest row.
            max_tokens: The largest batch of one rank.
            dtype: bfloat16, float16 or float32.
            low_latency: For decoding. It has no backward pass, and takes neither `capacity` nor `alignment`.
            capacity: N, the rows that a dispatch returns. By default it waits for the GPU and returns those that came;
                in a CUDA graph or compiled code it returns enough for any routing. A number never waits, and rows
                beyond it are dropped. "exact" waits in compiled code too, and rules out graphs.
            alignment: Pads each expert's rows to a multiple of this power of two.
            sms: The SMs that each call takes. NCCL_EP_COMM_SMS beats it.
            timeout: The limit of each wait for a peer; 30 minutes by default.
            zero_unused_rows: If false, rows that belong to no expert, and their gradients, hold anything. That saves
                a pass over them.
        """
        if not dist.is_initialized():
            raise Error("there is no process group. Call torch.distributed.init_process_group first.")
        members = process_group or dist.group.WORLD
        if not isinstance(members, dist.ProcessGroup):
            raise Error("this rank is not in the process group.")
        ranks = dist.get_world_size(members)
        rows = None if isinstance(capacity, str) and capacity == "exact" else capacity

        def checked_shape() -> Shape:
            if dtype not in _TOKEN_DTYPES:
                raise Error(f"dtype is {dtype}, but it must be bfloat16, float16 or float32.")
            if low_latency and (capacity is not None or alignment != 1):
                raise Error("a low-latency group takes neither capacity nor alignment.")
            if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta()):
                raise Error(f"timeout is {timeout!r}, but it must be a positive timedelta.")
            _count("sms", sms or 0, least=0)
            row_bytes = _count("the size of a row in bytes", _count("hidden", hidden) * dtype.itemsize)
            sizes = _count("experts", experts), _count("topk", topk), _count("max_tokens", max_tokens), row_bytes
            limit = None if rows is None else _count("capacity", rows)
            find_device()
            return Shape(ranks, *sizes, low_latency, limit, _count("alignment", alignment), zero_unused_rows)

        shape = on_all_ranks(members, checked_shape)[dist.get_rank(members)]
        local, block = shape.local_experts, ranks * max_tokens
        self._shape, self._always_exact = shape, capacity == "exact"
        timeout_ns = 0 if timeout is None else min(timeout // timedelta(microseconds=1) * 1000, 2**62)
        connection = Connection(members, shape, sms or 0, timeout_ns)
        self.device: torch.device = connection.device
        """Where the tensors must be: the GPU, or the CPU on the emulator."""
        first = dist.get_rank(members) * local
        self.local_experts: range = range(first, first + local)
        """The experts that this rank holds."""
        self._block_offsets: Tensor | None = None
        if low_latency:
            self._block_offsets = torch.tensor(range(0, local * block, block), dtype=torch.int32, device=self.device)
        self._name = _operators.register(connection)

    def dispatch(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Received:
        """Send `tokens` [B, hidden] to the experts that `ids` [B, topk] names. A negative id names none.

        `weights` [B, topk] are for the `combine` that follows. B may differ between ranks and calls, and may be 0.
        """
        self._require("tokens", tokens, _TOKEN_DTYPES)
        self._require("ids", ids, (torch.int32, torch.int64))
        self._require("weights", weights, _TOKEN_DTYPES)
        if ids.shape[0] != tokens.shape[0] or weights.shape != ids.shape:
            shapes = f"{list(tokens.shape)}, {list(ids.shape)} and {list(weights.shape)}"
            raise Error(f"tokens, ids and weights are {shapes}, but must be [B, hidden], [B, topk] and [B, topk].")
        if ids.shape[1] != self._shape.topk:
            raise Error(f"ids has {ids.shape[1]} columns, but the group's topk is {self._shape.topk}.")
        self._require_width("tokens", tokens)
        if self._block_offsets is not None:
            rows, counts, routing = _operators.dispatch_low_latency(tokens, ids, self._name)
            return Received(rows, counts, self._block_offsets, None, weights.float(), ids, routing)
        rows, row_weights, counts, offsets, total, routing = _operators.dispatch(
            tokens, ids, weights.float(), self._waits_for_count(), self._name
        )
        return Received(rows, counts, offsets, total, row_weights, ids, routing)

    def combine(self, results: Tensor, received: Received) -> Tensor:
        """Return [B, hidden]: for each of this rank's tokens, the weighted sum of its experts' results.

        `results` has a row for each of `received.tokens`. Those that belong to no expert are not read.
        """
        self._require("results", results, _TOKEN_DTYPES)
        self._require_width("results", results)
        if not isinstance(received, Received):
            raise Error(f"received is {type(received).__name__}, but must be what dispatch has returned.")
        if results.shape[0] != received.tokens.shape[0]:
            raise Error(f"results has {results.shape[0]} rows, but received.tokens has {received.tokens.shape[0]}.")
        sums: Tensor = _operators.combine(results, received.weights, received.ids, received.routing, self._name)
        return sums

    def check(self) -> None:
        """Raise `Error` if a kernel that has ended failed the group, for a cause such as a late peer or a bad id."""
        if message := _operators.connection_of(self._name).incident():
            raise Error(message)

    def close(self) -> None:
        """Wait for the GPU and free the group. Ranks that still need this one fail. Closing it again does nothing."""
        if connection := _operators.unregister(self._name):
            connection.close()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _waits_for_count(self) -> bool:
        if self._always_exact or not self._shape.eager or torch.compiler.is_compiling():
            return self._always_exact
        return self.device.type != "cuda" or not torch.cuda.is_current_stream_capturing()

    def _require_width(self, name: str, tensor: Tensor) -> None:
        most = self._shape.row_bytes // tensor.element_size()
        if tensor.shape[1] > most:
            raise Error(f"{name} has {tensor.shape[1]} columns, but the group's hidden and dtype allow {most}.")

    def _require(self, name: str, tensor: object, dtypes: tuple[torch.dtype, ...]) -> None:
        if not isinstance(tensor, Tensor):
            raise Error(f"{name} is {type(tensor).__name__}, but must be a 2D tensor.")
        if tensor.dim() != 2 or tensor.dtype not in dtypes or tensor.device != self.device:
            found = f"a {tensor.dim()}D {tensor.dtype} tensor on {tensor.device}"
            raise Error(f"{name} is {found}, but must be 2D, on {self.device}, and one of {dtypes}.")
