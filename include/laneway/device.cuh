// For a CUDA kernel that follows a dispatch or feeds a combine, through the flags of an ncclEpSignal_t. It needs no
// other library, in nvcc or NVRTC. The kernel must run in the default memory synchronization domain.
//
// One thread makes each call. Other threads take part through a barrier, after a wait and before a mark.
#pragma once

#include <laneway/watch.h>

namespace laneway {

// A compiler without PTX must be given this namespace beforehand.
#ifdef __CUDACC__
namespace ptx {

__device__ inline int loadAcquiring(const int* word) {
  int value = 0;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}
__device__ inline void storeReleasing(int* word, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}
__device__ inline int addInOrder(int* word, int amount) {
  int before = 0;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %2;" : "=r"(before) : "l"(word), "r"(amount) : "memory");
  return before;
}
__device__ inline unsigned replaceZero(unsigned* word, unsigned value) { return atomicCAS(word, 0U, value); }
#if __CUDA_ARCH__ >= 900
__device__ inline void fenceBulkLoads() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
__device__ inline void awaitBulkStores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
#else
__device__ inline void fenceBulkLoads() {}
__device__ inline void awaitBulkStores() {}
#endif
__device__ inline void pause() { __nanosleep(200); }
__device__ inline unsigned long long nanoseconds() {
  unsigned long long now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace ptx
#endif

// Whether the dispatch has flagged a tile, which is `granularity` received rows with their weights and scales. If so,
// this thread may read it, also with bulk (TMA) loads.
__device__ inline bool hasTile(const int* flags, int tile) {
  if (ptx::loadAcquiring(flags + tile) != tile) return false;
  ptx::fenceBulkLoads();
  return true;
}

// Waits until `hasTile` and returns true, or until the group has failed and returns false. A tile that misses the
// deadline fails the group, whose next call reports it.
__device__ inline bool waitForTile(const int* flags, int tile, lanewayWatch_t watch) {
  constexpr unsigned kFirstLateTile = 2;
  const unsigned long long start = ptx::nanoseconds();
  while (!hasTile(flags, tile)) {
    const bool late = ptx::nanoseconds() - start > watch.deadline_ns;
    if (ptx::replaceZero(watch.failed, late ? kFirstLateTile + tile : 0) != 0) return false;
    ptx::pause();
  }
  return true;
}

// Says that `done` more of the `total` pieces of a block of columns have been stored, by this thread with any kind of
// store or by others with ordinary ones. The call that completes the block flags it for the combine. Until then the
// flag counts the pieces, downwards from -1. A block without pieces needs one call with zeros.
__device__ inline void markBlock(int* flags, int block, int done, int total) {
  ptx::awaitBulkStores();
  if (-1 - ptx::addInOrder(flags + block, -done) + done == total) ptx::storeReleasing(flags + block, block);
}

}  // namespace laneway
