"""DeepEP's second interface, V2."""

import weakref

import torch.distributed as dist
from laneway import Error
from laneway._communicator import LONGEST_TIMEOUT_NS, count, members_of
from laneway._streams import Stream
from torch import Tensor

from deep_ep import _decoding, _handle, _high_throughput
from deep_ep._arguments import Rows, checked_batch, refuse_others
from deep_ep._buffer import USUAL_SMS
from deep_ep._call import Event, Order
from deep_ep._handle import EPHandle
from deep_ep._high_throughput import Request
from deep_ep._transport import Transport
from deep_ep.utils import EventHandle, EventOverlap

# Each sum has Laneway's one order of roundings, whatever `allow_multiple_reduction` says.
_HINTS = ("allow_hybrid_mode", "allow_multiple_reduction", "num_allocated_qps", "prefer_overlap_with_compute", "sl_idx")

# Megatron makes a new buffer on just those ranks whose batch has grown. So a buffer that the caller does not destroy
# takes over from the last one, and making it needs no other rank.
_inherited: weakref.WeakKeyDictionary[dist.ProcessGroup, Transport] = weakref.WeakKeyDictionary()


class ElasticBuffer:
    """Dispatch and combine. Its calls are collective, and the first of each shape allocates and compiles."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_bytes: int | None = None,
        *,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        explicitly_destroy: bool = False,
        num_gpu_timeout_secs: float = 0,
        **others: object,
    ) -> None:
        """The results are deterministic whatever `deterministic` says."""
        refuse_others("ElasticBuffer", others, _HINTS)
        if not isinstance(num_gpu_timeout_secs, int | float) or not num_gpu_timeout_secs >= 0:
            raise Error(f"num_gpu_timeout_secs is {num_gpu_timeout_secs!r}, but it must be a number of seconds.")
        self.group = members_of(group)
        self.rank_idx, self.num_ranks = self.group.rank(), self.group.size()
        self.num_max_tokens_per_rank = count("num_max_tokens_per_rank", num_max_tokens_per_rank, least=0)
        self.num_bytes = num_bytes or self.get_buffer_size_hint(self.group, num_max_tokens_per_rank, hidden, num_topk)
        self.deterministic, self.explicitly_destroy = deterministic, explicitly_destroy
        timeout_ns = int(min(num_gpu_timeout_secs * 1e9, LONGEST_TIMEOUT_NS))
        transport = None if explicitly_destroy else _inherited.get(self.group)
        if transport is None or transport.timeout_ns != timeout_ns or not transport.is_usable():
            transport = Transport(self.group, num_max_tokens_per_rank if explicitly_destroy else 0, timeout_ns)
        if not explicitly_destroy:
            _inherited[self.group] = transport
        self._transport: Transport | None = transport

    def destroy(self) -> None:
        """Wait for the GPU and free all that no other buffer shares. Ranks that still need this one fail."""
        transport, self._transport = self._transport, None
        if transport is not None and self.explicitly_destroy:
            transport.close()
        elif transport is not None and _inherited.get(self.group) is transport:
            del _inherited[self.group]

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup | None,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        **others: object,
    ) -> int:
        """Return the bytes of a batch. Laneway sizes its own buffers, but by this callers tell when to grow."""
        refuse_others("get_buffer_size_hint", others, _HINTS)
        return num_max_tokens_per_rank * (2 * hidden + 12 * num_topk)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_comm_stream(self) -> Stream:
        return self._living().side_stream

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int) -> int:
        return USUAL_SMS

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        previous_event: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_cpu_sync: bool | None = None,
        do_expand: bool | None = None,
        use_tma_aligned_col_major_sf: bool = False,
        **others: object,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Return the rows, their local ids (None if expanded) and weights, a handle and an event.

        By default the host waits for the count. Without `do_cpu_sync`, the outputs have room for any routing of
        `num_max_tokens_per_rank` tokens from each rank. If they are expanded and that number is small, the call uses
        low latency, so all ranks must pass the same. With `handle`, the rows take that routing again.
        """
        refuse_others("dispatch", others, ("num_qps",))
        transport, order = self._living(), Order(previous_event, async_with_compute_stream, allocate_on_comm_stream)
        if handle is not None:
            _handle.require_handle(handle)
            if topk_idx is not None:
                raise Error("a dispatch with a handle takes no topk_idx.")
            for name, given in (
                ("num_experts", num_experts),
                ("expert_alignment", expert_alignment),
                ("do_expand", do_expand),
            ):
                if given not in (None, getattr(handle, name)):
                    raise Error(f"{name} is {given}, but the handle's is {getattr(handle, name)}.")
            return _handle.redispatch(x, handle, topk_weights, order, use_tma_aligned_col_major_sf)
        max_tokens = None
        if do_cpu_sync is not None and not do_cpu_sync:
            max_tokens = count("num_max_tokens_per_rank", num_max_tokens_per_rank or self.num_max_tokens_per_rank)
        alignment = 1 if expert_alignment is None else count("expert_alignment", expert_alignment)
        request = Request(alignment, num_sms or USUAL_SMS, bool(do_expand), max_tokens)
        batch = payload, _, _, shape = checked_batch(x, topk_idx, topk_weights, num_experts, transport.device)
        if (
            do_expand
            and max_tokens
            and (group := _decoding.group_for(transport, shape, payload.row_bytes, max_tokens, num_sms or 0))
        ):
            return _decoding.dispatch(transport, group, batch, request, order, use_tma_aligned_col_major_sf)
        return _high_throughput.dispatch(transport, batch, request, order, use_tma_aligned_col_major_sf)

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        *,
        num_sms: int = 0,
        previous_event: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        **others: object,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Return the unweighted sum of each token's rows, each column's weight from its row, and an event."""
        refuse_others("combine", others, ("num_qps",))
        self._living()
        order = Order(previous_event, async_with_compute_stream, allocate_on_comm_stream)
        return _handle.combine(x, handle, topk_weights, order)

    def _living(self) -> Transport:
        if self._transport is None:
            raise Error("the buffer has been destroyed.")
        return self._transport
