"""The calls of `laneway/device.cuh`, for Triton kernels that follow a dispatch or feed a combine.

All threads of a program make each call. They also run in Triton's interpreter.
"""

import time

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

__all__ = ["has_tile", "mark_block", "nanoseconds", "wait_for_tile"]

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# A group's word says that it is healthy with 0, that it has failed with 1, and from here on which tile never came.
_FIRST_LATE_TILE = tl.constexpr(2)


@triton.jit
def ptx(instruction: tl.constexpr) -> None:
    """Run an instruction that only orders bulk copies. The interpreter and GPUs before sm_90 have none."""
    if not INTERPRETED and tl.target_info.cuda_capability_geq(9, 0):
        tl.inline_asm_elementwise(instruction + "; // $0", "=r", [], dtype=tl.int32, is_pure=False, pack=1)


if INTERPRETED:

    def nanoseconds() -> tl.tensor:
        return tl.full([], time.monotonic_ns(), tl.int64)

else:
    nanoseconds = globaltimer


@triton.jit
def has_tile(flags: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Return whether the dispatch has flagged the tile. If so, any kind of load may read it."""
    flagged = tl.atomic_add(flags + tile, 0, sem="acquire", scope="gpu") == tile
    ptx("fence.proxy.async.global")
    return flagged


@triton.jit
def wait_for_tile(flags: tl.tensor, tile: tl.tensor, watch: tl.tuple) -> tl.tensor:
    """Wait until `has_tile` and return true, or until the group has failed and return false.

    `watch` is the group's. A tile that misses its deadline fails the group.
    """
    flagged = has_tile(flags, tile)
    if not flagged:
        failed = watch.failed.to(tl.pointer_type(tl.int32))
        start = nanoseconds()
        healthy = not flagged
        while healthy and not flagged:
            # The threads' clocks differ, so they all go by the result of the one atomic.
            verdict = tl.where(nanoseconds() - start > watch.deadline_ns, _FIRST_LATE_TILE + tile, 0).to(tl.int32)
            healthy = tl.atomic_cas(failed, 0, verdict, sem="relaxed", scope="gpu") == 0
            flagged = has_tile(flags, tile)
    return flagged


@triton.jit
def mark_block(flags: tl.tensor, block: tl.tensor, done: tl.tensor, total: tl.tensor) -> None:
    """Say that this program has stored `done` more of the `total` pieces of a block of columns, by any kind of store.

    The call that completes the block flags it for the combine.
    """
    ptx("cp.async.bulk.wait_group 0")
    tl.debug_barrier()
    earlier = -1 - tl.atomic_add(flags + block, -done, sem="acq_rel", scope="gpu")
    if earlier + done == total:
        tl.atomic_xchg(flags + block, block, sem="release", scope="gpu")
