"""The C interface on PyTorch's tensors: its structs, and the group and handles behind one `Group`."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from laneway._communicator import Communicator
from laneway._library import Error, library
from laneway._messages import check, in_python_terms

MAGIC, TENSOR_MAGIC = 0xC00FFFEE, 0xCAFECAFE
LOW_LATENCY, HIGH_THROUGHPUT = 0, 1
EXPERT_MAJOR = 1
OVERFLOW_DROP = 2
BACKWARD = 1
USUAL_TIMEOUT_S = 30 * 60
SHORTEST_CONNECTING_S = 120  # NCCL may take a minute over a large communicator
DTYPES = {torch.uint8: 1, torch.int32: 2, torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}


def struct(name: str, magic: int = MAGIC, /, **fields: Any) -> Any:  # noqa: ANN401 - ctypes makes the types
    """Return a maker of a struct of nccl_ep.h, which fills in its size and magic."""
    members = [("size", c_uint), ("magic", c_uint), *fields.items()]
    kind: Any = type(name, (ctypes.Structure,), {"_fields_": members})
    return lambda **values: ctypes.pointer(kind(size=ctypes.sizeof(kind), magic=magic, **values))


# Each struct ends after the last field that is used here, at the end of one of its versions.
descriptor = struct(
    "Tensor", TENSOR_MAGIC, ndim=c_uint, datatype=c_int, data=c_void_p, win_hdl=c_void_p, win_offset=c_uint64,
    sizes=POINTER(c_size_t),
)  # fmt: skip
group_config = struct(
    "GroupConfig", version=c_uint, algorithm=c_int, num_experts=c_uint, max_dispatch_tokens_per_rank=c_uint,
    max_recv_tokens_per_rank=c_uint, max_token_bytes=c_uint, rdma_buffer_size=c_uint64, num_qp_per_rank=c_uint,
    num_channels=c_uint, max_num_sms=c_uint, alloc=c_void_p * 3, enable_mask=c_uint, timeout_ns=c_uint64,
    zero_copy=c_int, overflow_policy=c_int, num_topk=c_uint,
)  # fmt: skip
Descriptor = type(descriptor())
handle_config = struct("HandleConfig", dispatch_output_per_expert_alignment=c_size_t)
handle_state = struct("HandleState", num_tokens=c_int, num_topk=c_int, topk_idx_datatype=c_int)
layout_info = struct(
    "LayoutInfo", expert_counters=Descriptor, src_rank_counters=Descriptor, expert_offsets=Descriptor,
    recv_total_counter=Descriptor,
)  # fmt: skip
combine_config = struct("CombineConfig", send_only=c_uint, pass_direction=c_int)
# The inputs and outputs of dispatch and combine all start alike, and the fields that one lacks are ignored.
tensors = struct("Tensors", tokens=Descriptor, topk_weights=Descriptor, scales=Descriptor, topk_idx=Descriptor)


class Status(ctypes.Structure):
    _fields_ = (("size", c_uint), ("incident", c_int), ("failed", c_int), ("peer", c_int), ("message", c_char * 256))


def describe(tensor: torch.Tensor) -> object:
    """The tensor must be dense, and must outlive the call."""
    sizes = (c_size_t * tensor.dim())(*tensor.shape)
    return descriptor(ndim=tensor.dim(), datatype=DTYPES[tensor.dtype], data=tensor.data_ptr(), sizes=sizes)


def rows(tokens: torch.Tensor, weights: torch.Tensor | None = None) -> object:
    return tensors(tokens=describe(tokens), topk_weights=None if weights is None else describe(weights))


def find_device() -> torch.device:
    """Return where tensors must be, once all that the library needs has loaded."""
    emulated = hasattr(ctypes.CDLL(None), "lanewayEmulatorSetSeed")
    if not emulated and not torch.cuda.is_available():
        raise Error("PyTorch finds no GPU. To run on the CPU, start the program with `laneway run --emulate --`.")
    check(library().lanewayCheckLibraries())
    return torch.device("cpu") if emulated else torch.device("cuda", torch.cuda.current_device())


@dataclass(frozen=True)
class Shape:
    ranks: int
    experts: int
    topk: int
    max_tokens: int
    row_bytes: int
    low_latency: bool
    capacity: int | None  # rows beyond it are dropped
    alignment: int
    zeroes_unused_rows: bool

    @property
    def local_experts(self) -> int:
        return self.experts // self.ranks

    @property
    def fixed_rows(self) -> int:
        """The rows of a dispatch that cannot wait for their count: the capacity, or enough for any routing."""
        local = self.local_experts
        per_token = local if self.low_latency else min(self.topk, local)
        return self.capacity or self.ranks * self.max_tokens * per_token + local * (self.alignment - 1)

    @property
    def eager(self) -> bool:
        return not self.low_latency and self.capacity is None


class Connection:
    """A group and its own communicator. Making it is collective."""

    def __init__(self, members: dist.ProcessGroup, shape: Shape, sms: int, timeout_ns: int) -> None:
        self.shape = shape
        self.device = find_device()
        self._group = c_void_p()
        self._handle_config = handle_config(dispatch_output_per_expert_alignment=shape.alignment)
        timeout_s = max(timeout_ns / 1e9 or USUAL_TIMEOUT_S, SHORTEST_CONNECTING_S)
        self._comm = Communicator(members, self.device.index or 0, timeout_s)
        try:
            self.routing_bytes = self._create_group(sms, timeout_ns)
        except Error:
            with contextlib.suppress(Error):
                self.close()
            raise

    def _create_group(self, sms: int, timeout_ns: int) -> int:
        shape = self.shape
        config = group_config(
            version=2,
            algorithm=LOW_LATENCY if shape.low_latency else HIGH_THROUGHPUT,
            num_experts=shape.experts,
            num_topk=shape.topk,
            max_dispatch_tokens_per_rank=shape.max_tokens,
            max_token_bytes=shape.row_bytes,
            max_recv_tokens_per_rank=shape.capacity or 0,
            overflow_policy=OVERFLOW_DROP if shape.capacity else 0,
            max_num_sms=sms,
            timeout_ns=timeout_ns,
        )
        check(library().ncclEpCreateGroup(byref(self._group), self._comm.pointer, config))
        size = c_size_t()
        check(library().ncclEpHandleMemSize(self._group, EXPERT_MAJOR, self._handle_config, byref(size), shape.topk))
        # The first handle of low latency allocates, which a later one inside a graph could not.
        with self.handle(torch.empty(size.value, dtype=torch.uint8, device=self.device)):
            return size.value

    def close(self) -> None:
        try:
            check(library().ncclEpGroupDestroy(self._group))
        finally:
            self._comm.close()

    @contextlib.contextmanager
    def handle(self, routing: torch.Tensor, routed_tokens: int | None = None) -> Iterator[c_void_p]:
        """Lend a handle on `routing`, which with `routed_tokens` already holds a routing of high throughput."""
        made = c_void_p()
        start = (byref(made), self._group, EXPERT_MAJOR, self._handle_config)
        if routed_tokens is None:
            check(library().ncclEpInitHandle(*start, self.shape.topk, describe(routing)))
        else:
            dtype = DTYPES[torch.int64]
            state = handle_state(num_tokens=routed_tokens, num_topk=self.shape.topk, topk_idx_datatype=dtype)
            check(library().ncclEpImportHandle(*start, state, describe(routing)))
        try:
            yield made
        finally:
            library().ncclEpHandleDestroy(made)

    def expect_rows(self, handle: c_void_p, count: int) -> None:
        """Spare the handle's dispatches the wait for a count that is known."""
        if self.shape.eager:
            check(library().lanewayExpectRows(handle, c_size_t(count)))

    def queue(self, function: str, *arguments: object) -> None:
        """Make a call whose last argument is the stream. PyTorch reads CPU tensors at once, so for those it waits."""
        emulated = self.device.type == "cpu"
        stream = None if emulated else c_void_p(torch.cuda.current_stream(self.device).cuda_stream)
        check(getattr(library(), function)(*arguments, stream))
        if emulated:
            self._comm.make_current()
            if self._comm.driver.cuStreamSynchronize(None) != 0:
                raise Error(f"{function}: the emulator refused a kernel.")

    def incident(self) -> str:
        status = Status(size=ctypes.sizeof(Status))
        check(library().lanewayGetGroupStatus(self._group, byref(status)))
        return in_python_terms(status.message)
