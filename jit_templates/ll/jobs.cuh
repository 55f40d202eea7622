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

// A turn from 0 to kWarps - 1, counted downwards from the warp `first`. The steps that start a call begin at different
// warps, so that in a small batch they run side by side.
inline int turnFrom(int first) { return (first + kWarps - Lane::warp()) % kWarps; }

// Deals the numbers below `jobs` to whichever warp is free. Each queue is used once in a call.
inline int nextJob(Queue queue) { return claimFrom(&exchange().nextJobs[static_cast<int>(queue)]); }
template <class Visit>
void forEachJob(Queue queue, int jobs, Visit visit) {
  LANEWAY_ROLLED
  for (int job = Lane::warp(); job < jobs; job = jobs <= kWarps ? jobs : nextJob(queue)) visit(job);
}

// The longest batch of the homes with tags and of the others, or -1 if there are none. Collective over the warp.
struct Longest {
  Longest() {
    uint32_t ends[2] = {};
    warpFor(spec::kRanks, [&](int home) {
      const int32_t batch = exchange().batches[home];
      const auto end = static_cast<uint32_t>(greater(batch, 0) + 1);
      ends[0] = isTagged(batch) ? greater(ends[0], end) : ends[0];
      ends[1] = isTagged(batch) ? ends[1] : greater(ends[1], end);
    });
    tagged = kMayTag ? static_cast<int>(warpMax(ends[0])) - 1 : -1;
    other = static_cast<int>(warpMax(ends[1])) - 1;
  }

  int tagged;
  int other;
};

// Deals out the tiles of this lane's tokens of the homes with tags, or of the others, as `visit(home, share, token,
// tile)`. One loop for both kinds would not fit the registers. Each rank starts at the home after its own, so that no
// link is hot.
template <bool kTagged, class Visit>
void forEachTile(int rank, const Longest& longest, const Tiles& tiles, bool mayShare, Visit visit) {
  const int batch = kTagged ? longest.tagged : longest.other;
  if (batch <= 0) return;
  const int jobs = divideUp(batch, Lane::kCount) * static_cast<int>(tiles.count) * spec::kRanks;
  forEachJob(kTagged ? Queue::kTaggedHomes : Queue::kOtherHomes, jobs, [&](uint32_t job) {
    const int home = static_cast<int>((job + rank + 1) % spec::kRanks);
    const uint32_t index = tiles.byCount.divide(job / spec::kRanks);
    const Share share = shareOf(exchange().batches[home], mayShare);
    if (isTagged(exchange().batches[home]) == kTagged && static_cast<int>(index) < share.tokens)
      visit(home, share, share.first + index, job / spec::kRanks - index * tiles.count);
  });
}

inline float weightAt(Weights weights, int64_t index) {
  if (!weights.narrow) return static_cast<const float*>(weights.data)[index];
  return hw::bitCast<float>(uint32_t{static_cast<const uint16_t*>(weights.data)[index]} << 16);
}

}  // namespace laneway::ll
