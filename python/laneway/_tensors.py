"""Making tensors for the kernels, at the least cost to the host."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

# Takes the sizes, the strides and the dtype.
Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


def traceable_allocator(device: torch.device) -> Allocate:
    return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device)


def allocator_finder(device: torch.device) -> Callable[[], Allocate]:
    """Return what gives the quickest allocator for the device now.

    Allocating is half of a dispatch's time on the host. PyTorch's compiled code has a way that takes half as long as
    `torch.empty`, but only on the current device.
    """
    usual, index = traceable_allocator(device), device.index
    if device.type == "cpu":
        return lambda: usual
    current = torch._C._cuda_getDevice
    return lambda: _empty_strided_cuda if current() == index else usual


def new_matrix(new: Allocate, rows: int, columns: int, dtype: torch.dtype, column_major: bool = False) -> Tensor:
    """Each column of a column-major one starts at a multiple of 16 bytes, as a GEMM's bulk loads need."""
    if not column_major:
        return new((rows, columns), (columns, 1), dtype)
    unit = 16 // dtype.itemsize
    return new((rows, columns), (1, (rows + unit - 1) // unit * unit), dtype)


def in_float32(tensor: Tensor) -> Tensor:
    """`float()` is slow to find that it has nothing to do."""
    return tensor if tensor.dtype == torch.float32 else tensor.float()


def dense(tensor: Tensor) -> Tensor:
    """The kernels need rows that start at multiples of 16 bytes."""
    ready = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if ready else tensor.clone(memory_format=torch.contiguous_format)
