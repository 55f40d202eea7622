// The guard around a dispatch that writes rows straight into its peers' tensors, which is memory that they may reuse.
//
// A lane counts itself as a writer and then reads the notices. A rank that gives up sends its notice, and reads the
// count before its ncclEpGroupDestroy returns. So either the lane does not write, or that rank waits for it.
#pragma once

#include "jit_templates/group/incidents.cuh"

namespace laneway {

inline uint64_t* writersOf(const Peers& peers) { return ownWords(peers, WindowHead{spec::kRanks}.writers()); }

// For one thread. The lane may write once it has synchronized and `peersPersist` has then returned true. The count and
// the notices both lie in this GPU's memory, so the count has been raised for every reader when this returns.
inline void beginWriting(const Peers& peers) { hw::addAcquiring(writersOf(peers), 1); }

// For one thread, once the lane has synchronized after the flags that announce its rows.
inline void endWriting(const Peers& peers) { hw::tallyInOrder(writersOf(peers), ~uint64_t{0}); }

}  // namespace laneway
