"""DeepEP's first interface, V1."""

import socket
from dataclasses import dataclass

import torch
import torch.distributed as dist
from laneway import Error
from laneway._checks import ID_DTYPES, require_tensor
from laneway._communicator import count, find_device, members_of, on_all_ranks
from laneway._streams import Stream
from torch import Tensor

from deep_ep import _handle, _high_throughput
from deep_ep._arguments import Rows, checked_batch, refuse_others
from deep_ep._call import Event, Order
from deep_ep._handle import EPHandle
from deep_ep._high_throughput import Request
from deep_ep._low_latency import Hook, LowLatency, LowLatencyHandle, Quantization
from deep_ep._transport import Transport, experts_per_rank
from deep_ep.utils import EventHandle, EventOverlap

# Laneway sizes its own buffers. A hint that grew would only make Megatron replace the Buffer.
SIZE_HINT = 128
USUAL_SMS = 16
_HINTS = ("allow_nvlink_for_low_latency_mode", "allow_mnnvl", "use_fabric")


@dataclass
class Config:
    """Only `num_sms` has an effect, and only on the first dispatch of a shape."""

    num_sms: int = USUAL_SMS
    num_max_nvl_chunked_send_tokens: int = 0
    num_max_nvl_chunked_recv_tokens: int = 0
    num_max_rdma_chunked_send_tokens: int = 0
    num_max_rdma_chunked_recv_tokens: int = 0

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return SIZE_HINT

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return SIZE_HINT


class Buffer:
    """Dispatch and combine in the normal and the low-latency mode. Making it and its calls are collective.

    It allocates and compiles in the first dispatch of each shape.
    """

    num_sms = USUAL_SMS

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 0,
        *,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        **others: object,
    ) -> None:
        self.group = members_of(group)

        def host() -> str:
            refuse_others("Buffer", others, _HINTS)
            find_device()
            return socket.gethostname()

        hosts = on_all_ranks(self.group, host)
        self.rank, self.group_size = self.group.rank(), self.group.size()
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy, self.enable_shrink = (
            low_latency_mode,
            explicitly_destroy,
            enable_shrink,
        )
        self._transport = Transport(self.group, masks=bool(enable_shrink))
        self._low_latency = LowLatency(self._transport)
        self._ranks_of_hosts = None
        if len(names := dict.fromkeys(hosts)) > 1:
            table = [[own == name for own in hosts] for name in names]
            self._ranks_of_hosts = torch.tensor(table, device=self._transport.device)

    def destroy(self) -> None:
        """Wait for the GPU and free all. Ranks that still need this one fail."""
        self._transport.close()

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """For the shapes that have not been dispatched yet."""
        Buffer.num_sms = count("num_sms", new_num_sms)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return SIZE_HINT

    def get_comm_stream(self) -> Stream:
        return self._transport.side_stream

    def get_local_buffer_tensor(self, dtype: torch.dtype, *, use_rdma_buffer: bool = False) -> Tensor:
        """It is empty: callers only zero it, which Laneway's buffers neither need nor bear."""
        return torch.empty(0, dtype=dtype, device=self._transport.device)

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Return the tokens for each rank, host (None on one) and expert, the ranks of each token, and an event."""
        batch = len(require_tensor("topk_idx", topk_idx, self._transport.device, ID_DTYPES))
        local_experts = experts_per_rank(num_experts, self.group_size)
        with Order(previous_event, async_finish, allocate_on_comm_stream=True).call(
            self._transport, (topk_idx,)
        ) as call:
            # The last column takes the ids that name no expert. The dispatch reports those that are too large.
            columns = topk_idx.long().clamp(-1, num_experts).remainder_(num_experts + 1)
            named = columns.new_zeros((batch, num_experts + 1), dtype=torch.bool).scatter_(1, columns, True)[:, :-1]
            in_rank = named.view(batch, self.group_size, local_experts).any(2)
            per_rank, per_expert, per_host = in_rank.sum(0, dtype=torch.int32), named.sum(0, dtype=torch.int32), None
            if self._ranks_of_hosts is not None:
                per_host = (in_rank[:, None] & self._ranks_of_hosts).any(2).sum(0, dtype=torch.int32)
            call.share((per_rank, per_host, per_expert, in_rank))
        return per_rank, per_host, per_expert, in_rank, call.event

    def dispatch(
        self,
        x: Rows,
        handle: EPHandle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        *,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **others: object,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, EPHandle | None, EventOverlap]:
        """Return the rows, their local ids and weights, each expert's count, a handle and an event.

        `topk_idx` decides the routing, and the layout only tells the number of experts. With `handle`, the rows take
        that routing again.
        """
        refuse_others("dispatch", others)
        order = Order(previous_event, async_finish, allocate_on_comm_stream)
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise Error("a dispatch with a handle takes neither topk_idx nor topk_weights.")
            again = _handle.redispatch(x, handle, None, order)
            return again.rows, None, None, None, None, again.event
        if topk_idx is None or not isinstance(num_tokens_per_expert, Tensor):
            raise Error(
                "a dispatch without a handle needs topk_idx, and num_tokens_per_expert from get_dispatch_layout."
            )
        batch = checked_batch(x, topk_idx, topk_weights, num_tokens_per_expert.numel(), self._transport.device)
        request = Request(count("expert_alignment", expert_alignment), (config or self).num_sms)
        rows, ids, weights, made, event = _high_throughput.dispatch(self._transport, batch, request, order)
        return rows, ids, weights, list(made.num_recv_tokens_per_expert_list), made, event

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        *,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **others: object,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Return each token's unweighted sum, each column's weight from the rank of its expert, and an event."""
        refuse_others("combine", others)
        return _handle.combine(x, handle, topk_weights, Order(previous_event, async_finish, allocate_on_comm_stream))

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        *,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **others: object,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, EventOverlap, Hook]:
        """Return a block of rows for each local expert, their counts, a handle, an event and a hook.

        With a hook the call only sends, and the results are there once the hook has been called. Two such calls
        can be in flight.
        """
        refuse_others("low_latency_dispatch", others)
        return self._low_latency.dispatch(
            x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts,
            Quantization(use_fp8, round_scale, use_ue8m0), async_finish, bool(return_recv_hook),
        )  # fmt: skip

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        *,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        **others: object,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Return each token's weighted sum, an event and a hook. `topk_idx` must be that of the handle's dispatch."""
        refuse_others("low_latency_combine", others)
        return self._low_latency.combine(x, topk_idx, topk_weights, handle, out, async_finish, bool(return_recv_hook))

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """The two modes share no memory, so there is nothing to clean."""

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Write 1 for each masked rank, and 0 for each active one."""
        self._low_latency.query_mask(mask_status)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        self._low_latency.update_mask(rank_to_mask, mask)

    def low_latency_clean_mask_buffer(self) -> None:
        """Make every rank active again. It waits for the ranks that are active, which must call it too."""
        self._low_latency.clean_mask()
