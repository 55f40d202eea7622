// The last kernel of a rank. It says farewell, so that no peer waits for a call that this rank will never make.
#include "jit_templates/incidents.cuh"

namespace laneway {

// Across teams it also gives the messages of the last call time to leave, since a peer would wait for them in vain if
// the group were freed under them.
LANEWAY_KERNEL(leave, 1, LeaveCall) {
  const Peers& peers = call.peers;
  if (!leadsWarp() || hasFailed(peers)) return;
  const Incident farewell{.kind = IncidentKind::kLeft, .operation = call.refused, .found = peers.state->call};
  sendNotices(peers, noticeOf(farewell, peers.rank), drainingNs(peers));
}

}  // namespace laneway
