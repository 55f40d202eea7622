// The last kernel of a rank. It says farewell, so that no peer waits for a call that this rank will never make.
#include "jit_templates/group/incidents.cuh"

namespace laneway {

// Across teams it also says whether all messages have left, since a peer would wait for them in vain if the group were
// freed under them. The host asks again until they have: a transport that runs on the GPU may be queued behind this.
LANEWAY_KERNEL(leave, 1, LeaveCall) {
  const Peers& peers = call.peers;
  if (!leadsWarp()) return;
  const Incident farewell{.kind = IncidentKind::kLeft, .operation = call.refused, .found = peers.state->call};
  reportLateTile(peers);
  if (!call.again && !hasFailed(peers)) sendNotices(peers, noticeOf(farewell, peers.rank));
  *call.drained = 1;
  if constexpr (kAcrossTeams) *call.drained = hasFailed(peers) || flushAll(peers, 0) ? 1 : 0;
}

}  // namespace laneway
