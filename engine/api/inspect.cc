// The entry points of laneway/inspect.h.
#pragma GCC visibility push(default)
#include <laneway/inspect.h>
#pragma GCC visibility pop

#include <cstring>

#include "engine/api/boundary.h"
#include "engine/core/incident_text.h"
#include "runtime/compiler.h"

namespace laneway {
namespace {

static_assert(static_cast<int>(IncidentKind::kShortTensor) == LANEWAY_INCIDENT_SHORT_TENSOR &&
              static_cast<int>(IncidentKind::kNetwork) == LANEWAY_INCIDENT_NETWORK);

// A caller with a newer header has a longer struct, whose tail is left alone.
template <class Struct>
void handOver(Struct value, Struct* given, const char* name) {
  value.size = sized(given, name).size;
  *given = value;
}

lanewayGroupInfo_t infoOf(const Group& group) {
  const SmBudget& sms = group.config().sms;
  lanewayGroupInfo_t info{};
  info.dispatch_sms = sms.dispatch;
  info.combine_sms = sms.combine;
  info.barrier_sessions = group.plan().devComm.barrierSessions;
  info.team_size = group.config().teamSize;
  info.reordered = group.seating().reordered() ? 1 : 0;
  info.gin_contexts = group.peers().contexts;
  info.compiled_programs = group.compiledPrograms();
  info.buffer_bytes = group.bufferBytes();
  return info;
}

lanewayGroupStatus_t statusOf(const Group& group) {
  const Watcher& watcher = group.watcher();
  lanewayGroupStatus_t status{};
  status.peer = -1;
  if (const auto incident = watcher.gravest()) {
    status.incident = static_cast<lanewayIncident_t>(incident->kind);
    status.failed = incident->kind != IncidentKind::kMasked ? 1 : 0;
    status.peer = culpritOf(*incident, group.peers().rank);
    watcher.describe(*incident).copy(status.message, sizeof(status.message) - 1);
  }
  return status;
}

}  // namespace
}  // namespace laneway

using namespace laneway;  // NOLINT(google-build-using-namespace): the entry points must be global

ncclResult_t lanewayCheckLibraries() {
  return guarded(__func__, [] {
    laneway::nccl();
    compilerInfo();
    driver();
  });
}

ncclResult_t lanewayGetGroupInfo(ncclEpGroup_t ep_group, lanewayGroupInfo_t* info) {
  return guarded(__func__, [&] { handOver(infoOf(required(ep_group, "ep_group")), info, "info"); });
}

ncclResult_t lanewayGetGroupStatus(ncclEpGroup_t ep_group, lanewayGroupStatus_t* status) {
  return guarded(__func__, [&] { handOver(statusOf(required(ep_group, "ep_group")), status, "status"); });
}

ncclResult_t lanewayGetTeam(ncclEpGroup_t ep_group, int rank, int* team) {
  return guarded(__func__, [&] {
    const Group& group = required(ep_group, "ep_group");
    require(rank >= 0 && rank < group.config().ranks, "rank is {}, but the group has {}.", rank, group.config().ranks);
    required(team, "team") = group.seating().seats()[rank] / group.config().teamSize;
  });
}

const char* lanewayGetLastError() { return lastError(); }
