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

// Deals the numbers below `jobs` to whichever warp is free. Each queue is used once in a call.
inline int nextJob(Queue queue) { return claimFrom(&exchange().nextJobs[static_cast<int>(queue)]); }
template <class Visit>
void forEachJob(Queue queue, int jobs, Visit visit) {
  LANEWAY_ROLLED
  for (int job = Lane::warp(); job < jobs; job = jobs <= kWarps ? jobs : nextJob(queue)) visit(job);
}

// Deals out the tiles of this lane's tokens of the homes with tags, or of the others, as `visit(home, share, token,
// tile)`. One loop for both kinds would not fit the registers. Each rank starts at the home after its own, so that no
// link is hot.
template <bool kTagged, class Visit>
void forEachTile(int rank, int tiles, bool mayShare, Visit visit) {
  if constexpr (kTagged && !kMayTag) return;
  const auto shareFrom = [&](int home) {
    return isTagged(exchange().batches[home]) == kTagged ? shareOf(exchange().batches[home], mayShare) : Share{};
  };
  int longest = 0;
  warpFor(spec::kRanks, [&](int home) { longest = greater(longest, shareFrom(home).tokens); });
  longest = static_cast<int>(warpMax(longest));
  forEachJob(kTagged ? Queue::kTaggedHomes : Queue::kOtherHomes, longest * tiles * spec::kRanks, [&](uint32_t job) {
    const int home = static_cast<int>((job + rank + 1) % spec::kRanks);
    const int index = static_cast<int>(job / spec::kRanks / tiles);
    const Share share = shareFrom(home);
    if (index < share.tokens) visit(home, share, share.first + index, job / spec::kRanks - index * tiles);
  });
}

inline float weightAt(Weights weights, int64_t index) {
  if (!weights.narrow) return static_cast<const float*>(weights.data)[index];
  return hw::bitCast<float>(uint32_t{static_cast<const uint16_t*>(weights.data)[index]} << 16);
}

}  // namespace laneway::ll
