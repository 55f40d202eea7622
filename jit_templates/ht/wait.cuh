// Waiting in high throughput, where a peer that is late may itself be waiting for the one to blame.
//
// So a rank that has waited for half of the timeout tells the others that it is stalled, and is not suspected.
#pragma once

#include "jit_templates/wait.cuh"
#include "spec.h"

namespace laneway::ht {

inline LANEWAY_APART void tellStalled(const Peers& peers, bool stalled) {
  LANEWAY_ROLLED
  for (int rank = 0; rank < spec::kRanks; ++rank) {
    hw::postCredit(reinterpret_cast<uint64_t*>(hw::peerWindow(peers, rank)) + peers.rank, stalled ? 1 : 0);
  }
}

// Waits under the group's timeout. If this returns false, the caller must see to it that the group has failed.
template <class Ready>
bool await(const Peers& peers, Ready ready) {
  LANEWAY_ROLLED
  for (int half = 0; half < 2; ++half) {
    const bool came = pollFor(peers, peers.timeoutNs / 2, ready);
    if (came ? half == 1 : half == 0 && !hasFailed(peers)) tellStalled(peers, !came);
    if (came) return true;
  }
  return false;
}

// The peer to blame for a timeout, or -1: the one that is furthest behind by `progress(rank, lane)`, among those that
// are not stalled if there are any.
template <class Progress>
int suspect(const Peers& peers, Progress progress) {
  constexpr int64_t kExcuse = int64_t{1} << 48;
  int slowest = -1;
  int64_t lowest = 2 * kExcuse;
  LANEWAY_ROLLED
  for (int index = 0; index < NBLOCKS * spec::kRanks; ++index) {
    const int rank = index % spec::kRanks;
    const bool stalled = hw::loadFlag(reinterpret_cast<const uint64_t*>(peers.localWindow) + rank) == 1;
    const int64_t standing = greater(progress(rank, index / spec::kRanks), -kExcuse / 2) + (stalled ? kExcuse : 0);
    if (rank == peers.rank || standing >= lowest) continue;
    lowest = standing;
    slowest = rank;
  }
  return slowest;
}

}  // namespace laneway::ht
