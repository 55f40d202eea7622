// The last kernel of a group across teams. A call may end while its messages are still leaving this rank, and a peer
// would wait for them in vain if the group were freed under them.
#include "jit_templates/teams.cuh"

namespace laneway {

LANEWAY_KERNEL(drain_messages, 1, Peers) {
  if (leadsWarp()) drain(call);
}

}  // namespace laneway
