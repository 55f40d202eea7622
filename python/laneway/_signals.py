"""What the kernels of others need to work beside a dispatch or a combine."""

from typing import NamedTuple

from torch import Tensor


class Signal(NamedTuple):
    """The flags through which a kernel of yours follows a dispatch, or feeds a combine."""

    flags: Tensor
    """1D int32, and -1 at first. Flag i becomes i when part i is there."""
    granularity: int
    """A part's received rows in a dispatch, a power of two. In a combine its columns, a multiple of 512 bytes."""


class Watch(NamedTuple):
    """What `laneway.triton.wait_for_tile` needs of a group. Pass it to the kernel as one argument."""

    failed: int
    deadline_ns: int
