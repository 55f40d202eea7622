// Moving a tile of a row through registers: one load, any number of stores. It starts sooner than a bulk copy.
#pragma once

#include "jit_templates/group/threads.cuh"
#include "jit_templates/ll/parameters.h"

namespace laneway::ll {

// Collective over the warp. Copies `bytes` to each of `to(0)` to `to(copies - 1)`. Unless all of these are `aligned` to
// vectors, it goes byte by byte.
template <class To>
void move(const char* from, hw::Use fromUse, uint32_t bytes, bool aligned, int copies, To to, hw::Use toUse) {
  if (!aligned) {
    warpFor(static_cast<int>(bytes), [&](int at) {
      const char byte = hw::loadPeer(from + at);
      LANEWAY_ROLLED
      for (int copy = 0; copy < copies; ++copy) hw::storePeer(to(copy) + at, byte);
    });
    return;
  }
  constexpr int kVectors = kLargestTile / kThreadsPerWarp / kVectorBytes;
  constexpr uint32_t kStride = hw::kWarpWidth * kVectorBytes;
  LANEWAY_ROLLED
  for (uint32_t at = hw::thread() * kVectorBytes; at < bytes; at += kVectors * kStride) {
    hw::Vector held[kVectors];
    // With a condition on each access in place of these breaks, a short tile costs as many instructions as a long one.
    LANEWAY_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      if (at + vector * kStride >= bytes) break;
      held[vector] = hw::loadVector(from + at + vector * kStride, fromUse);
    }
    LANEWAY_ROLLED
    for (int copy = 0; copy < copies; ++copy) {
      char* target = to(copy) + at;
      LANEWAY_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        if (at + vector * kStride >= bytes) break;
        hw::storeVector(target + vector * kStride, held[vector], toUse);
      }
    }
  }
}

}  // namespace laneway::ll
