// How the warps of a lane share out the pieces of its tokens, and list each token's columns.
#pragma once

#include "jit_templates/ll/chunk.cuh"
#include "jit_templates/ll/exchange.cuh"
#include "jit_templates/ll/row_map.cuh"

namespace laneway::ll {

// This warp's list in shared memory, with room for an item for each column.
template <class Item>
Item* warpList(int topk) {
  static_assert(sizeof(Item) <= sizeof(Term));
  return reinterpret_cast<Item*>(hw::sharedMemory() + kSharedStateBytes + hw::warp() * topk * sizeof(Term));
}

// Deals out the pieces of this lane's tokens of every home, as `visit(home, chunk, token, piece)`. Each rank starts at
// the home after its own, so that no link is hot.
template <class Visit>
void forEachPiece(int queue, int rank, int pieces, bool mayShare, Visit visit) {
  int longest = 0;
  warpFor(spec::kRanks,
          [&](int home) { longest = greater(longest, chunkOf(Exchange::batches()[home], mayShare).tokens); });
  longest = static_cast<int>(warpMax(longest));
  Exchange::forEachJob(queue, longest * pieces * spec::kRanks, [&](uint32_t job) {
    const int home = static_cast<int>((job + rank + 1) % spec::kRanks);
    const int index = static_cast<int>(job / spec::kRanks / pieces);
    const Chunk chunk = chunkOf(Exchange::batches()[home], mayShare);
    if (index < chunk.tokens) visit(home, chunk, chunk.first + index, job / spec::kRanks - index * pieces);
  });
}

inline float weightAt(Weights weights, int64_t index) {
  if (!weights.narrow) return static_cast<const float*>(weights.data)[index];
  return hw::bitCast<float>(uint32_t{static_cast<const uint16_t*>(weights.data)[index]} << 16);
}

}  // namespace laneway::ll
