// The guard around a dispatch that writes rows straight into its peers' tensors, which is memory that they may reuse.
//
// A block counts itself as a writer and then reads the notices. A rank that gives up sends its notice, and reads the
// count before its ncclEpGroupDestroy returns. So either the block does not write, or that rank waits for it.
#pragma once

#include "jit_templates/incidents.cuh"

namespace laneway {

inline uint64_t* writersOf(const Peers& peers) {
  return reinterpret_cast<uint64_t*>(peers.localWindow + WindowHead{spec::kRanks}.writers());
}

// Collective over a warp. The block may write once a later `peersPersist` of this warp has returned true.
inline void beginWriting(const Peers& peers) {
  if (leadsWarp()) {
    hw::tally(writersOf(peers), 1);
    hw::fenceSystem();
  }
  hw::syncWarp();
}

// For one thread, once the block has synchronized after its stores have landed.
inline void endWriting(const Peers& peers) {
  hw::fenceSystem();
  hw::tallyInOrder(writersOf(peers), ~uint64_t{0});
}

}  // namespace laneway
