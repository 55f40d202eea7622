"""A persistent grouped matrix product in BF16, whose programs take their tiles from a queue.

An expert has the rows from its start to its end. Loads and stores are cut there, so the other rows may hold anything.
Each element is summed in one order, whatever the order of the tiles and the number of programs.
"""

import contextlib
import threading
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from laneway._signals import Watch
from laneway.triton import INTERPRETED, mark_block, nanoseconds, ptx, wait_for_tile

TILE_ROWS, TILE_COLUMNS, TILE_DEPTH = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)
# Tiles that run at one time share their operands in L2 if they lie in a patch of about this many rows of tiles.
_PATCH = tl.constexpr(8)
_LAUNCH = {"num_warps": 8, "num_stages": 4}


class Zones(NamedTuple):
    starts: Tensor
    ends: Tensor
    rows: int
    """Those of the tensors, beyond which an end may lie."""


class Follows(NamedTuple):
    """The product runs beside the dispatch before it, and waits for each `TILE_ROWS` of its rows."""

    flags: Tensor
    watch: Watch


class Feeds(NamedTuple):
    """The product runs beside the combine after it. It makes its columns block by block, and marks each."""

    flags: Tensor
    block_tiles: int
    leavers: int
    """The programs that end with the first block, and leave their SMs to the combine."""


class Outputs(NamedTuple):
    """What the last step of a tile works on. Triton takes a descriptor only as an argument of its own."""

    output: TensorDescriptor
    kept: TensorDescriptor | None = None
    more: object = None


class Queue(NamedTuple):
    """One launch's."""

    programs: int
    taken: Tensor
    """[1], int32, and -1 at first."""
    times: Tensor | None = None
    """[tiles, 4], int64. Gets each tile's program, and when it was taken, had its rows and was stored."""


@triton.jit
def store_rows(
    to: tl.tensor_descriptor, start: tl.tensor, count: tl.tensor, row: tl.tensor, at: tl.tuple, tile: tl.tensor
) -> None:
    """Store a tile from `row` of the `count` rows at `start`, and from `at` in the other dimensions."""
    first, second, third = to_ragged_indices(start, count, row)
    to.store([first, second, third] + at, tile.to(tl.bfloat16).reshape(to.block_shape))  # noqa: RUF005 - Triton cannot unpack


@triton.jit
def _take(taken: tl.tensor) -> tl.tensor:
    return tl.atomic_add(taken, 1, sem="relaxed") + 1


@triton.jit
def _note(times: tl.tensor, tile: tl.tensor, column: tl.constexpr) -> None:
    if times is not None:
        tl.store(times + 4 * tile + column, nanoseconds() if column else tl.program_id(0))


@triton.jit
def _place_in_patches(tile: tl.tensor, tall: tl.tensor, wide: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the row and the column of a tile among `tall` times `wide`."""
    height = tl.cdiv(tall, tl.maximum((tall + _PATCH // 2) // _PATCH, 1))
    top = tile // (height * wide) * height
    inside, own_height = tile - top * wide, tl.minimum(height, tall - top)
    return top + inside % own_height, inside // own_height


@triton.jit
def _add_product(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # it has no arithmetic in BF16
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, sums)


@triton.jit
def _weights_tile(weights: tl.tensor_descriptor, expert: tl.tensor, column: tl.tensor, depth: tl.tensor) -> tl.tensor:
    parts: tl.constexpr = weights.block_shape[0]
    if weights.block_shape[2] == TILE_COLUMNS:
        tile = weights.load([expert, depth, column * TILE_COLUMNS]).reshape(TILE_DEPTH, TILE_COLUMNS)
    else:
        at = [expert * parts, column * (TILE_COLUMNS // parts), depth]
        tile = weights.load(at).reshape(TILE_COLUMNS, TILE_DEPTH).T
    return tile


@triton.jit(do_not_specialize=["experts", "column_tiles", "depth"])
def _multiply_rows(
    rows: tl.tensor_descriptor, weights: tl.tensor_descriptor, zones: tl.tuple, follows: tl.tuple, feeds: tl.tuple,
    taken: tl.tensor, times: tl.tensor, output: tl.tensor_descriptor, kept: tl.tensor_descriptor, more: tl.tuple,
    finish: tl.constexpr, experts: tl.tensor, expert_room: tl.constexpr, column_tiles: tl.tensor, depth: tl.tensor,
) -> None:  # fmt: skip
    block_tiles = column_tiles
    if feeds is not None:
        ptx("griddepcontrol.launch_dependents")
        block_tiles = feeds.block_tiles
    numbers = tl.arange(0, expert_room)
    starts = tl.load(zones.starts + numbers, numbers < experts, 0)
    counts = tl.maximum(tl.minimum(tl.load(zones.ends + numbers, numbers < experts, 0), zones.rows) - starts, 0)
    heights = tl.cdiv(counts, TILE_ROWS)
    through, all_height = tl.cumsum(heights), tl.sum(heights)
    tiles, full_block = all_height * column_tiles, all_height * block_tiles
    if feeds is not None:  # noqa: SIM102 - the first test is made while compiling
        if tiles == 0 and tl.program_id(0) == 0:
            for empty in range(tl.cdiv(column_tiles, block_tiles)):
                mark_block(feeds.flags, empty, 0, 0)
    tile, unmarked = _take(taken), 0
    while tile < tiles:
        _note(times, tile, 0)
        _note(times, tile, 1)
        block = tile // full_block
        wide, inside = tl.minimum(block_tiles, column_tiles - block * block_tiles), tile - block * full_block
        earlier = through <= inside // wide
        expert = tl.sum(earlier.to(tl.int32))
        start, count = tl.sum(tl.where(numbers == expert, starts, 0)), tl.sum(tl.where(numbers == expert, counts, 0))
        inside -= tl.sum(tl.where(earlier, heights, 0)) * wide
        row, column = _place_in_patches(inside, tl.cdiv(count, TILE_ROWS), wide)
        row, column = row * TILE_ROWS, block * block_tiles + column
        if follows is not None:
            end = start + tl.minimum(row + TILE_ROWS, count)
            for part in range((start + row) // TILE_ROWS, tl.cdiv(end, TILE_ROWS)):
                wait_for_tile(follows.flags, part, follows.watch)
        _note(times, tile, 2)
        sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for at in range(0, depth, TILE_DEPTH):
            left = load_ragged(rows, start, count, [row, at])
            sums = _add_product(left, _weights_tile(weights, expert, column, at), sums)
        finish(sums, output, kept, more, start, count, row, column)
        _note(times, tile, 3)
        if feeds is None:
            tile = _take(taken)
        else:
            if tl.program_id(0) < feeds.leavers and tile + tl.num_programs(0) >= full_block:
                tile = tiles
            else:
                tile = _take(taken)
            unmarked += 1
            if tile >= tl.minimum((block + 1) * full_block, tiles):
                mark_block(feeds.flags, block, unmarked, all_height * wide)
                unmarked = 0
    # What comes after this kernel is then also after the dispatch.
    if follows is not None:  # noqa: SIM102
        if tl.program_id(0) == 0:
            ptx("griddepcontrol.wait")


@triton.jit(do_not_specialize=["experts", "tall", "wide"])
def _sum_over_rows(
    left: tl.tensor_descriptor, right: tl.tensor_descriptor, output: tl.tensor_descriptor, zones: tl.tuple,
    taken: tl.tensor, experts: tl.tensor, tall: tl.tensor, wide: tl.tensor,
) -> None:  # fmt: skip
    tile = _take(taken)
    while tile < experts * tall * wide:
        expert = tile // (tall * wide)
        row, column = _place_in_patches(tile % (tall * wide), tall, wide)
        start = tl.load(zones.starts + expert)
        count = tl.maximum(tl.minimum(tl.load(zones.ends + expert), zones.rows) - start, 0)
        sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for at in range(0, count, TILE_DEPTH):
            across = load_ragged(left, start, count, [at, row * TILE_ROWS]).T
            sums = _add_product(across, load_ragged(right, start, count, [at, column * TILE_COLUMNS]), sums)
        output.store([expert, row * TILE_ROWS, column * TILE_COLUMNS], sums.to(tl.bfloat16)[None])
        tile = _take(taken)
    if tl.program_id(0) == 0:
        ptx("griddepcontrol.wait")


# The interpreter changes Triton's modules while it runs.
_turn = threading.Lock() if INTERPRETED else contextlib.nullcontext()


def ragged(tensor: Tensor, *block: int) -> TensorDescriptor:
    return create_ragged_descriptor(tensor, [int(size) for size in block])


def multiply_rows(
    rows: Tensor, weights: Tensor, zones: Zones, queue: Queue, finish: object, outputs: Outputs, *,
    parts: int = 1, follows: Follows | None = None, feeds: Feeds | None = None,
) -> None:  # fmt: skip
    """Multiply each expert's `rows` [N, K] by its `weights` [experts, K, columns], which may be a transposed view.

    `finish(sums, *outputs, start, count, row, column)` stores a tile. With several `parts`, the columns are that many
    runs, and a tile has the same piece of each.
    """
    experts, depth, columns = weights.shape
    if weights.is_contiguous():
        described = TensorDescriptor.from_tensor(weights, [1, TILE_DEPTH.value, TILE_COLUMNS.value])
    else:
        stored = weights.mT.view(experts * parts, columns // parts, depth)
        described = TensorDescriptor.from_tensor(stored, [parts, TILE_COLUMNS.value // parts, TILE_DEPTH.value])
    with _turn:
        _multiply_rows[(queue.programs,)](
            ragged(rows, TILE_ROWS, TILE_DEPTH), described, zones, follows, feeds, queue.taken, queue.times, *outputs,
            finish, experts, max(triton.next_power_of_2(experts), 32), triton.cdiv(columns, TILE_COLUMNS.value),
            depth, launch_pdl=follows is not None, **_LAUNCH,
        )  # fmt: skip


def sum_over_rows(left: Tensor, right: Tensor, output: Tensor, zones: Zones, queue: Queue, *, early: bool) -> None:
    """For each expert, store the product of its `left` rows, transposed, and its `right` rows.

    If `early`, it runs beside the kernel before it, once that allows.
    """
    experts, height, width = output.shape
    described = TensorDescriptor.from_tensor(output, [1, TILE_ROWS.value, TILE_COLUMNS.value])
    with _turn:
        _sum_over_rows[(queue.programs,)](
            ragged(left, TILE_DEPTH, TILE_ROWS), ragged(right, TILE_DEPTH, TILE_COLUMNS), described, zones, queue.taken,
            experts, triton.cdiv(height, TILE_ROWS.value), triton.cdiv(width, TILE_COLUMNS.value),
            launch_pdl=early, **_LAUNCH,
        )  # fmt: skip
