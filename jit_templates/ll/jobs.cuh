// How the warps of a lane share out the tiles of its tokens, and list each token's columns.
#pragma once

#include "jit_templates/ll/flags.cuh"
#include "jit_templates/ll/row_map.cuh"
#include "jit_templates/ll/share.cuh"

namespace laneway::ll {

// This warp's list in shared memory, with room for an item for each column.
template <class Item>
Item* warpList(int topk) {
  static_assert(sizeof(Item) <= sizeof(Addend));
  return reinterpret_cast<Item*>(Lane::room() + Lane::warp() * topk * sizeof(Addend));
}

// Deals the numbers below `jobs` to whichever warp is free. `queue` is 0 or 1, and each is used once in a call.
inline int nextJob(int queue) { return claimFrom(&exchange().nextJobs[queue]); }
template <class Visit>
void forEachJob(int queue, int jobs, Visit visit) {
  LANEWAY_ROLLED
  for (int job = Lane::warp(); job < jobs; job = nextJob(queue)) visit(job);
}

// Deals out the tiles of this lane's tokens of every home, as `visit(home, share, token, tile)`. Each rank starts at
// the home after its own, so that no link is hot.
template <class Visit>
void forEachTile(int queue, int rank, int tiles, bool mayShare, Visit visit) {
  int longest = 0;
  warpFor(spec::kRanks,
          [&](int home) { longest = greater(longest, shareOf(exchange().batches[home], mayShare).tokens); });
  longest = static_cast<int>(warpMax(longest));
  forEachJob(queue, longest * tiles * spec::kRanks, [&](uint32_t job) {
    const int home = static_cast<int>((job + rank + 1) % spec::kRanks);
    const int index = static_cast<int>(job / spec::kRanks / tiles);
    const Share share = shareOf(exchange().batches[home], mayShare);
    if (index < share.tokens) visit(home, share, share.first + index, job / spec::kRanks - index * tiles);
  });
}

inline float weightAt(Weights weights, int64_t index) {
  if (!weights.narrow) return static_cast<const float*>(weights.data)[index];
  return hw::bitCast<float>(uint32_t{static_cast<const uint16_t*>(weights.data)[index]} << 16);
}

}  // namespace laneway::ll
