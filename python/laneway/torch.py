"""Laneway for PyTorch: dispatch and combine on tensors, with autograd, CUDA graphs and torch.compile."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from laneway import _binding, _gradients, _operators
from laneway._checks import IN_ORDER, TOKEN_DTYPES, Checks, Placed
from laneway._communicator import LONGEST_TIMEOUT_NS, count, find_device, members_of, on_all_ranks
from laneway._connection import SUMS, Connection, Shape, connection_of, register, unregister
from laneway._library import Error
from laneway._placement import Placement
from laneway._received import Received, Statistics
from laneway._signals import Signal, Watch
from laneway._streams import Pending, Result, device_module, is_capturing, lend, new_side_stream, start_on
from laneway._tensors import in_float32

__all__ = ["Group", "Pending", "Placement", "Received", "Signal", "Statistics", "Watch"]

Dispatched = Literal["fp8", "fp8_ue8m0", "mxfp8"] | None
Combined = Literal["mxfp8", "nvfp4"] | None
Flags = tuple[Tensor | None, int]
_NO_FLAGS: Flags = None, 0

_gradients.register()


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
        layout: Literal["expert_major", "flat", "packed"] = "expert_major",
        column_major_scales: bool = False,
        masks: bool = False,
        stage_whole_batch: bool = False,
        spare_slots: int = 0,
        tables: bool = False,
        sum: Literal["by_rank", "invariant"] | None = None,
    ) -> None:
        """Connect the ranks of `process_group`, or else of the default one, on the current CUDA device.

        Args:
            process_group: Of any backend. It only carries the id of the group's own NCCL communicator.
            experts: Of all ranks together. They are dealt in order, and the first ranks take one more if need be.
            topk: The experts that each token names.
            hidden: With `dtype`, the longest row.
            max_tokens: The largest batch of one rank.
            dtype: bfloat16, float16 or float32.
            low_latency: For decoding. It has no backward pass, and takes no `capacity`.
            capacity: N, the rows that a dispatch returns. By default it waits for the GPU and returns those that came;
                in a CUDA graph or compiled code it returns enough for any routing. A number never waits, and rows
                beyond it are dropped. "exact" waits in compiled code too, and rules out graphs.
            alignment: Pads each expert's rows to a multiple of this power of two. Low latency needs "packed" for it.
            sms: The SMs that each call takes. NCCL_EP_COMM_SMS beats it.
            timeout: The limit of each wait for a peer; 30 minutes by default.
            zero_unused_rows: If false, rows that belong to no expert, and their gradients, hold anything. That saves
                a pass over them.
            layout: "expert_major" has a row for each token and local expert, sorted by expert. "flat" has one for each
                token, and `combine` then applies no weights. Low latency is expert-major, with a block for each slot
                that could hold every token. With "packed" it has no blocks, and each slot's rows follow the last's.
            column_major_scales: Stores `received.scales` transposed, as FP8 matrix products want them.
            masks: In low latency, go on without a rank that fails or is late by `timeout`, then 100 s by default.
            stage_whole_batch: Takes memory for one batch, so that a dispatch with a signal flags its first rows at
                once. Without it, that holds only for a batch that fits the group's buffers.
            spare_slots: Room on each rank for that many more experts, which a `Placement` fills with replicas.
            tables: Each dispatch takes a `Placement`, which may put any expert in any slot. Spare slots imply it.
            sum: "invariant" adds all of a token's rows at home, so that its bits depend on no rank count, placement,
                batch or algorithm. "by_rank" adds those of each rank first, and sends fewer. By default it is
                "invariant" with tables that have more slots than experts. Low latency always is, and "flat" never.
        """
        members = members_of(process_group)
        rows = None if isinstance(capacity, str) and capacity == "exact" else capacity

        def checked_shape() -> Shape:
            if dtype not in TOKEN_DTYPES:
                raise Error(f"dtype is {dtype}, but it must be bfloat16, float16 or float32.")
            if layout not in ("expert_major", "flat", "packed"):
                raise Error(f"layout is {layout!r}, but it must be 'expert_major', 'flat' or 'packed'.")
            if layout == "packed" and not low_latency:
                raise Error("layout='packed' needs low_latency=True. High throughput packs its rows by default.")
            if low_latency and capacity is not None:
                raise Error("a low-latency group takes no capacity.")
            if low_latency and alignment != 1 and layout != "packed":
                raise Error("a low-latency group takes an alignment only with layout='packed'.")
            if layout == "flat" and (low_latency or alignment != 1):
                raise Error("the flat layout takes neither low_latency nor alignment.")
            if stage_whole_batch and low_latency:
                raise Error("stage_whole_batch needs low_latency=False.")
            if masks and not low_latency:
                raise Error("masks need low_latency=True.")
            if sum not in tuple(SUMS):
                raise Error(f"sum is {sum!r}, but it must be one of {list(SUMS)}.")
            if sum == "invariant" and layout == "flat":
                raise Error("sum='invariant' needs the expert-major layout.")
            has_tables = count("spare_slots", spare_slots, least=0) != 0 or bool(tables)
            if count("experts", experts) < members.size() and not has_tables:
                raise Error(
                    f"experts is {experts}, which leaves some of {members.size()} ranks none. Pass tables=True."
                )
            if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta()):
                raise Error(f"timeout is {timeout!r}, but it must be a positive timedelta.")
            count("sms", sms or 0, least=0)
            find_device()
            return Shape(
                ranks=members.size(),
                rank=members.rank(),
                experts=experts,
                tables=has_tables,
                spare_slots=spare_slots,
                sum=sum,
                topk=count("topk", topk),
                max_tokens=count("max_tokens", max_tokens),
                row_bytes=count("the size of a row in bytes", count("hidden", hidden) * dtype.itemsize),
                low_latency=bool(low_latency),
                flat=layout == "flat",
                packed=layout == "packed",
                capacity=None if rows is None else count("capacity", rows),
                alignment=count("alignment", alignment),
                zeroes_unused_rows=zero_unused_rows,
                column_major_scales=column_major_scales,
                masks=bool(masks),
                stages_whole_batch=bool(stage_whole_batch),
            )

        shape = on_all_ranks(members, checked_shape)[members.rank()]
        local, block = shape.slots, shape.ranks * max_tokens
        self._shape, self._fixed_rows, self._always_exact = shape, shape.fixed_rows, capacity == "exact"
        timeout_ns = 0 if timeout is None else min(timeout // timedelta(microseconds=1) * 1000, LONGEST_TIMEOUT_NS)
        connection = Connection(members, shape, sms or 0, timeout_ns)
        self.device: torch.device = connection.device
        """Where the tensors must be: the GPU, or the CPU on the emulator."""
        self.dtype: torch.dtype = dtype
        self.local_experts: range = shape.experts_of(shape.rank)
        """The experts that this rank holds, until a `Placement` moves them."""
        self.slots: int = local
        """The experts that this rank has room for. Without tables, that is as many as it holds."""
        self.sms: int = connection.sms
        """The SMs that a call takes."""
        self.watch: Watch = connection.watch
        """For a kernel that follows a dispatch. It lasts until the group is closed."""
        if shape.has_blocks:
            self._block_offsets = torch.tensor(range(0, local * block, block), dtype=torch.int32, device=self.device)
        self._checks = Checks(shape, self.device)
        self._side_stream = new_side_stream()
        self._name = register(connection)

    def dispatch(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        quantization: Dispatched = None,
        scales: Tensor | None = None,
        signal: Signal | None = None,
        placement: Placement | None = None,
    ) -> Received:
        """Send `tokens` [B, hidden] to the experts that `ids` [B, topk] names. A negative id names none.

        `weights` [B, topk] are for the `combine` that follows. B may differ between ranks and calls, and may be 0.
        A `quantization` turns BF16 tokens into E4M3 on their way. Tokens that are quantized already come with `scales`.
        With a `signal`, the rows come expert by expert, and the next kernel on the stream may start beside the call.
        A group with tables needs the layer's `placement`. Later calls and the backward pass follow this routing.
        """
        placed = self._checks.dispatch(tokens, ids, weights, quantization, scales, placement)
        flags = _NO_FLAGS if signal is None else self._checks.signal(signal)
        if self._shape.low_latency:
            return self._dispatch_low_latency(tokens, ids, weights, quantization, scales, placement, placed, False)
        routed = _operators.route(ids, *placed, self._name)
        return self._deliver(routed, tokens, ids, weights, quantization, scales, self._row_count(), flags)

    def redispatch(
        self,
        tokens: Tensor,
        received: Received,
        *,
        quantization: Dispatched = None,
        scales: Tensor | None = None,
        signal: Signal | None = None,
    ) -> Received:
        """Send other `tokens` of the same batch the way that `received` came. It needs no routing and never waits."""
        self._checks.redispatch(tokens, received, quantization, scales)
        flags = _NO_FLAGS if signal is None else self._checks.signal(signal)
        if self._shape.low_latency:
            ids, weights, placement = received.ids, received.weights, received.placement
            placed = self._checks.placement(placement) if self._shape.tables else IN_ORDER
            return self._dispatch_low_latency(tokens, ids, weights, quantization, scales, placement, placed, False)
        anchored = quantization is not None and tokens.requires_grad and torch.is_grad_enabled()
        rows, row_scales, anchor, _, _, _ = _operators.dispatch(
            tokens, scales, None, None, received.routing, *flags, received.tokens.shape[0], quantization or "",
            anchored, self._name,
        )  # fmt: skip
        return Received(rows, *received[1:8], row_scales, quantization, anchor)

    def combine(
        self, results: Tensor, received: Received, *, quantization: Combined = None, signal: Signal | None = None
    ) -> Tensor:
        """Return [B, hidden]: for each of this rank's tokens, the weighted sum of its experts' results.

        `results` has a row for each of `received.tokens`. Those that belong to no expert are not read. In the flat
        layout, the caller has weighted and summed each row's experts. With a `quantization`, BF16 rows travel as that.
        With a `signal`, the call may start beside the kernel before it, whose tensors must not have been freed yet.
        """
        self._checks.combine(results, received, quantization)
        flags = _NO_FLAGS if signal is None else self._checks.signal(signal)
        return self._combine(results, received, quantization, False, flags)

    def start_dispatch(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        quantization: Dispatched = None,
        scales: Tensor | None = None,
        placement: Placement | None = None,
    ) -> Pending[Received]:
        """Start a `dispatch` and return at once. What is queued before its `wait()` runs beside the transfer.

        Leave the inputs unchanged until then. All ranks must wait for their calls, and in one order. In low latency two
        started calls can be in flight. A third, or any other call, first completes those in its way.
        """
        if torch.compiler.is_compiling():
            received = self.dispatch(
                tokens, ids, weights, quantization=quantization, scales=scales, placement=placement
            )
            return Pending(lambda: received)
        placed = self._checks.dispatch(tokens, ids, weights, quantization, scales, placement)
        if self._shape.low_latency:
            sent = self._dispatch_low_latency(tokens, ids, weights, quantization, scales, placement, placed, True)
            return self._sent(sent)
        side, rows, gradients = self._side_stream, self._row_count(), torch.is_grad_enabled()
        side.wait_stream(device_module().current_stream())
        lend((ids, placed[0]), side)
        with device_module().stream(side):
            routed = _operators.route(ids, *placed, self._name)

        def deliver() -> Received:
            with torch.set_grad_enabled(gradients):
                return self._deliver(routed, tokens, ids, weights, quantization, scales, rows)

        if rows is not None:
            return start_on(side, deliver, (tokens, weights, scales))
        # The rows cannot leave before the host has their count. By `wait()` the work beside them has been queued.
        return Pending(lambda: start_on(side, deliver, (tokens, weights, scales)).wait())

    def start_combine(self, results: Tensor, received: Received, *, quantization: Combined = None) -> Pending[Tensor]:
        """The same for a `combine`."""
        if torch.compiler.is_compiling():
            sums = self.combine(results, received, quantization=quantization)
            return Pending(lambda: sums)
        self._checks.combine(results, received, quantization)
        if self._shape.low_latency:
            return self._sent(self._combine(results, received, quantization, send_only=True))
        self._side_stream.wait_stream(device_module().current_stream())
        inputs = (results, received.weights, received.routing)
        return start_on(self._side_stream, lambda: self._combine(results, received, quantization, False), inputs)

    def statistics(self) -> Statistics:
        """Return this rank's totals, in the order of the current stream. It is local and does not wait."""
        connection = connection_of(self._name)
        sizes = (self.slots, 1, self._shape.ranks)
        tokens, dropped, waited = torch.empty(sum(sizes), dtype=torch.int64, device=self.device).split_with_sizes(sizes)
        _binding.statistics(
            connection.group, connection.stream(), expert_tokens=tokens, dropped_rows=dropped, wait_ns=waited
        )
        return Statistics(tokens, dropped, waited)

    def active_ranks(self) -> Tensor:
        """With masks: return [ranks] in int32, with 0 for each rank that this one goes without, and else 1."""
        connection = connection_of(self._name)
        active = torch.empty(self._shape.ranks, dtype=torch.int32, device=self.device)
        _binding.query_mask(connection.group, connection.stream(), active=active)
        return active

    def set_active_ranks(self, ranks: Iterable[int]) -> None:
        """With masks: go on with only these ranks, without waiting for the others' timeout. It is local."""
        connection, chosen, known = connection_of(self._name), set(ranks), range(self._shape.ranks)
        if not chosen.issubset(known):
            raise Error(f"ranks has {(chosen - set(known)).pop()!r}, but the group has the ranks 0 to {known[-1]}.")
        active = torch.tensor([rank in chosen for rank in known], dtype=torch.int32, device="cpu")
        _binding.update_mask(connection.group, connection.stream(), active=active)

    def readmit_ranks(self) -> None:
        """With masks: make every rank active again. All ranks call it, and meet on the host before their next call."""
        connection = connection_of(self._name)
        _binding.clean_mask(connection.group, connection.stream())

    def check(self) -> None:
        """Raise `Error` if a kernel that has ended failed the group, for a cause such as a late peer or a bad id."""
        _binding.check(connection_of(self._name).group)

    def close(self) -> None:
        """Wait for the GPU and free the group. Ranks that still need this one fail. Closing it again does nothing."""
        if connection := unregister(self._name):
            connection.close()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _row_count(self) -> int | None:
        """Return None if the dispatch is to wait for the count."""
        if self._shape.capacity is not None:
            return self._fixed_rows
        traced = torch.compiler.is_compiling() or is_capturing(self.device)
        return self._fixed_rows if traced and not self._always_exact else None

    def _deliver(
        self, routed: tuple[Tensor, ...], tokens: Tensor, ids: Tensor, weights: Tensor,
        quantization: Dispatched, scales: Tensor | None, row_count: int | None, flags: Flags = _NO_FLAGS,
    ) -> Received:  # fmt: skip
        counts, offsets, total, routing = routed
        anchored = quantization is not None and tokens.requires_grad and torch.is_grad_enabled()
        rows, row_scales, anchor, row_weights, experts, kept = _operators.dispatch(
            tokens, scales, in_float32(weights), total, routing, *flags, row_count, quantization or "", anchored,
            self._name,
        )  # fmt: skip
        counts = counts if kept is None else kept
        return Received(
            rows, counts, offsets, total, row_weights, ids, routing, experts, row_scales, quantization, anchor
        )

    def _dispatch_low_latency(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor,
        quantization: Dispatched,
        scales: Tensor | None,
        placement: Placement | None,
        placed: Placed,
        send_only: bool,
    ) -> Received:
        rows, row_scales, counts, offsets, routing = _operators.dispatch_low_latency(
            tokens, scales, ids, *placed, quantization or "", send_only, self._name
        )
        return Received(
            rows, counts, self._block_offsets if offsets is None else offsets, None, in_float32(weights), ids, routing,
            None, row_scales, quantization, None, placement,
        )  # fmt: skip

    def _combine(
        self, results: Tensor, received: Received, quantization: Combined, send_only: bool, flags: Flags = _NO_FLAGS
    ) -> Tensor:
        weights = None if self._shape.flat else received.weights
        sums: Tensor = _operators.combine(
            results, weights, received.ids, received.routing, *flags, quantization or "", send_only, self._name
        )
        return sums

    def _sent(self, result: Result) -> Pending[Result]:
        """For a call of low latency that has only sent. Its second half would take the SMs while it waits for peers."""
        connection = connection_of(self._name)
        send = _binding.sends(connection.group)

        def finish() -> Result:
            _binding.complete(connection.group, connection.stream(), send)
            return result

        return Pending(finish)
