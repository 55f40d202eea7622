// The last kernel of a group across teams. A call may end while its messages are still leaving this rank, and a peer
// would wait for them in vain if the group were freed under them.
#include "jit_templates/teams.cuh"

namespace laneway {

LANEWAY_KERNEL(drain, 1, Peers) {
  // Messages for a dead peer never leave.
  constexpr uint64_t kPatienceNs = 5'000'000'000;
  if (leadsWarp()) flushAll(call, lesser(call.timeoutNs, kPatienceNs));
}

}  // namespace laneway
