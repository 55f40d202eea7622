"""The C interface on PyTorch's tensors. binding/ has its source.

Tensors must be dense, but for scales. `stream` is a CUDA stream's address. A call is ordered after the group's earlier
ones on whatever stream, and on the emulator it has ended when it returns.
"""

from collections.abc import Callable
from typing import NewType

from torch import Tensor

Communicator = NewType("Communicator", object)
Group = NewType("Group", object)
HandleKind = NewType("HandleKind", object)

FP8_BLOCK128: int
FP8_BLOCK128_UE8M0: int
MXFP8: int
NVFP4: int
SPLIT_FIRST: int
SPLIT_EVEN: int
SPLIT_BY_BATCH: int
SUM_BY_RANK: int
SUM_INVARIANT: int

def emulated() -> bool: ...
def check_libraries() -> None: ...
def new_communicator(*, device: int, timeout_ns: int) -> Communicator: ...
def make_id(communicator: Communicator, /) -> bytes: ...
def connect(communicator: Communicator, unique_id: bytes, /, *, ranks: int, rank: int) -> None: ...
def disconnect(communicator: Communicator, /) -> None: ...
def new_group(
    communicator: Communicator,
    explain: Callable[[str], Exception],
    /,
    *,
    low_latency: bool,
    experts: int,
    slots: int,
    topk: int,
    max_tokens: int,
    row_bytes: int,
    capacity: int | None,
    sms: int,
    timeout_ns: int,
    masks: bool,
    stage_whole_batch: bool = False,
    tables: bool = False,
    spare_slots: int = 0,
    sum: int = 0,
) -> Group:
    """Collective. `explain` makes an exception of each of its messages. Rows beyond a capacity are dropped.

    `slots` are the entries of this rank's tensors that have one for each slot.
    """

def choose_placement(
    *, tokens: Tensor, counted: Tensor, experts: int, spare_slots: int, min_replicas: int, table: Tensor
) -> None:
    """Fill `table` [ranks, slots]. `tokens`, in int64, count for the experts in `counted`. All are on the CPU."""

def close(group: Group, /) -> None: ...
def new_handle_kind(
    group: Group, /, *, flat: bool, topk: int, alignment: int, max_tokens: int, packed: bool = False
) -> tuple[HandleKind, int]:
    """Return it with the bytes of its routings. Flat rows keep the source's columns."""

def allocate_buffers(group: Group, kind: HandleKind, /, *, routing: Tensor) -> None:
    """Collective. Do now what the first call of low latency would, which inside a graph it could not."""

def route(
    group: Group,
    stream: int,
    kind: HandleKind,
    /,
    *,
    routing: Tensor,
    ids: Tensor,
    table: Tensor | None = None,
    split: int = 0,
    counts: Tensor | None = None,
    offsets: Tensor | None = None,
    total: Tensor | None = None,
    longest_batch: Tensor | None = None,
    expert_ends: Tensor | None = None,
    rank_ends: Tensor | None = None,
) -> None: ...
def dispatch(
    group: Group,
    stream: int,
    kind: HandleKind,
    /,
    *,
    routing: Tensor,
    tokens: Tensor,
    rows: Tensor,
    ids: Tensor | None = None,
    table: Tensor | None = None,
    split: int = 0,
    counts: Tensor | None = None,
    offsets: Tensor | None = None,
    expert_ends: Tensor | None = None,
    rank_tokens: Tensor | None = None,
    weights: Tensor | None = None,
    row_weights: Tensor | None = None,
    row_ids: Tensor | None = None,
    scales: Tensor | None = None,
    row_scales: Tensor | None = None,
    quantization: int = 0,
    round_scales: bool = False,
    zero_unused_rows: bool = False,
    skip_padding: bool = False,
    flags: Tensor | None = None,
    granularity: int = 0,
    backward: bool = False,
    send_only: bool = False,
) -> None:
    """`ids`, `table`, `split` and `counts` are for low latency, whose rows and their scales may be 2D.

    `offsets`, `expert_ends` and `rank_tokens`, the tokens that came from each rank, are for its packed layout.
    """

def combine(
    group: Group,
    stream: int,
    kind: HandleKind,
    /,
    *,
    routing: Tensor,
    rows: Tensor,
    sums: Tensor,
    ids: Tensor | None = None,
    row_weights: Tensor | None = None,
    weights: Tensor | None = None,
    quantization: int = 0,
    flags: Tensor | None = None,
    granularity: int = 0,
    backward: bool = False,
    send_only: bool = False,
) -> None:
    """It applies `row_weights`, or in low latency `weights`. Backward, it takes `row_weights` home into `weights`."""

def combine_weighted_backward(
    group: Group,
    stream: int,
    kind: HandleKind,
    /,
    *,
    routing: Tensor,
    rows: Tensor,
    row_weights: Tensor,
    sum_grads: Tensor,
    row_grads: Tensor,
    row_weight_grads: Tensor,
) -> None: ...
def sms(group: Group, /) -> int: ...
def team_size(group: Group, /) -> int: ...
def watch(group: Group, /) -> tuple[int, int]: ...
def sends(group: Group, /) -> int:
    """Return the number of the latest call with `send_only`. The group keeps its tensors until it is completed."""

def complete(group: Group, stream: int, send: int, /) -> None:
    """Make the stream wait for the whole of that call.

    Later calls of the group complete it too, but for the next if that has `send_only` and another routing.
    """

def wait(group: Group, stream: int, /) -> None: ...
def check(group: Group, /) -> None:
    """Raise if the group has failed."""

def statistics(
    group: Group, stream: int, /, *, expert_tokens: Tensor, dropped_rows: Tensor, wait_ns: Tensor
) -> None: ...
def query_mask(group: Group, stream: int, /, *, active: Tensor) -> None: ...
def update_mask(group: Group, stream: int, /, *, active: Tensor) -> None:
    """`active` is on the CPU."""

def clean_mask(group: Group, stream: int, /) -> None: ...
