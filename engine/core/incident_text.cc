#include "engine/core/incident_text.h"

#include <array>

#include "jit_templates/parameters.h"
#include "runtime/format.h"

namespace laneway {
namespace {

const char* callName(Operation operation) {
  constexpr std::array kNames{"ncclEpUpdateHandle", "ncclEpDispatch", "ncclEpCombine", "ncclEpMaskClean", "a call"};
  return kNames.at(static_cast<size_t>(operation));
}

std::string peerName(int peer) { return peer < 0 ? "a peer" : formatted("rank {}", peer); }

std::string unprepared(const Incident& incident, uint32_t call) {
  if (incident.limit >= 0)
    return formatted("has {} tokens, but the routing in handle_mem has {} (call {}).", incident.found, incident.limit,
                     call);
  return formatted(
      "found no routing of this group, layout, top-k, alignment and capacity in handle_mem (call {}). Call "
      "ncclEpUpdateHandle "
      "first, or in low latency ncclEpDispatch, and keep the memory unchanged.",
      call);
}

std::string mismatch(const Incident& incident, uint32_t call) {
  if (incident.operation == Operation::kRoute) {
    return formatted("has top-k {}, but rank {} has {} (call {}). All ranks must update the same handle.",
                     incident.limit, incident.peer, incident.found, call);
  }
  return formatted(
      "and rank {} are in different calls (call {}). They must agree on the operation, handle, top-k, row sizes, "
      "recipe, weights, combine_signal and, in low latency, send_only and the outputs' windows and offsets.",
      incident.peer, call);
}

// What follows "it has".
std::string badTable(const Incident& incident) {
  if (incident.peer >= 0) return formatted("another placement table or split than rank {}", incident.peer);
  if (incident.found < kIdBeyondExperts)
    return formatted("a placement table with no slot for expert {}", incident.found);
  return formatted("a placement table with the id {}, which is beyond num_experts", incident.found - kIdBeyondExperts);
}

// What follows "rank 2".
std::string predicateOf(const Incident& incident, double timeoutSeconds) {
  const uint32_t call = incident.call - kCallBeforeFirst;
  switch (incident.kind) {
    case IncidentKind::kOverflow:
      return formatted(
          "receives {} rows, but its capacity, usually max_recv_tokens_per_rank, is {} (call {}). Raise it, or use "
          "NCCL_EP_OVERFLOW_DROP.",
          incident.found, incident.limit, call);
    case IncidentKind::kUnprepared: return unprepared(incident, call);
    case IncidentKind::kMismatch: return mismatch(incident, call);
    case IncidentKind::kNoSignal:
      if (incident.operation == Operation::kDispatch) {
        return formatted(
            "has a kernel that waited {:g} s for flag {} of dispatch_signal. Launch it after the dispatch, and let it "
            "wait only for rows that come.",
            2 * timeoutSeconds, incident.found);
      }
      return formatted("waited {:g} s for flag {} of combine_signal (call {}).", timeoutSeconds, incident.found, call);
    case IncidentKind::kTimeout:
      return formatted("waited {:g} s for {} (lane {}, call {}), which has stopped or is in another call.",
                       timeoutSeconds, peerName(incident.peer), incident.lane, call);
    case IncidentKind::kBadExpert:
      return formatted("has expert id {}, but num_experts is {} (call {}). Ids start at 0, and -1 means no expert.",
                       incident.found, incident.limit, call);
    case IncidentKind::kShortTensor:
      return formatted("received {} rows, but a tensor for them has only {} (call {}). Pass all received rows.",
                       incident.limit, incident.found, call);
    case IncidentKind::kMasked:
      if (incident.found != 0)
        return formatted("masked rank {}, since {}.", incident.peer, causeOf(incidentIn(incident.found)));
      return formatted("masked rank {}, which is in another call or did not come within {:g} s.", incident.peer,
                       timeoutSeconds);
    case IncidentKind::kOverlap:
      return "ran it while another call of the group was running. Order a group's calls, on one stream or with events.";
    case IncidentKind::kLongBatch:
      return formatted(
          "has a handle for batches of {} tokens, but rank {} has {} (call {}). Raise the handle's max_tokens.",
          incident.limit, incident.peer, incident.found, call);
    case IncidentKind::kBadTable:
      return formatted("has {} (call {}). All ranks need the same table, with each expert in some slot.",
                       badTable(incident), call);
    case IncidentKind::kNetwork:
      return "has messages for other teams that no longer leave. A rank there has died, or the network is down.";
    case IncidentKind::kLeft: break;
  }
  return "has failed.";
}

}  // namespace

std::string describe(const Incident& incident, int rank, double timeoutSeconds) {
  if (incident.origin >= 0) return formatted("rank {} has stopped, since {}.", rank, causeOf(incident));
  return formatted("{}: rank {} {}", callName(incident.operation), rank, predicateOf(incident, timeoutSeconds));
}

std::string causeOf(const Incident& notice) {
  const std::string subject = formatted("rank {} failed in {}: it", notice.origin, callName(notice.operation));
  switch (notice.kind) {
    case IncidentKind::kOverflow:
      return formatted("{} receives {} rows, more than its capacity", subject, notice.found);
    case IncidentKind::kUnprepared: return subject + " found no routing of its call in handle_mem";
    case IncidentKind::kMismatch:
      return formatted("{} and rank {} are in different calls, such as with another handle or top-k", subject,
                       notice.peer);
    case IncidentKind::kNoSignal:
      return formatted("{} waited in vain for flag {} of {}_signal", subject, notice.found,
                       notice.operation == Operation::kDispatch ? "dispatch" : "combine");
    case IncidentKind::kTimeout: return formatted("{} waited in vain for {}", subject, peerName(notice.peer));
    case IncidentKind::kBadExpert:
      return formatted("{} has expert id {}, which is beyond num_experts; -1 means no expert", subject, notice.found);
    case IncidentKind::kShortTensor:
      return formatted("{} received more rows than the {} of a tensor for them", subject, notice.found);
    case IncidentKind::kOverlap: return subject + " ran two calls of the group at once";
    case IncidentKind::kLongBatch:
      return formatted("{} has a handle whose max_tokens is below the {} tokens of rank {}", subject, notice.found,
                       notice.peer);
    case IncidentKind::kBadTable: return formatted("{} has {}", subject, badTable(notice));
    case IncidentKind::kNetwork: return subject + " has messages for other teams that no longer leave";
    case IncidentKind::kMasked:
    case IncidentKind::kLeft: break;
  }
  const bool refused = notice.operation != Operation::kNone;
  return formatted("rank {} destroyed its group{}", notice.origin,
                   refused ? formatted(" after its {} was refused", callName(notice.operation)) : "");
}

int culpritOf(const Incident& incident, int rank) {
  const bool waitedForAnother = incident.kind == IncidentKind::kTimeout && incident.peer >= 0 && incident.peer != rank;
  const bool innocent = waitedForAnother || incident.kind == IncidentKind::kNetwork;
  return incident.origin < 0 || innocent ? incident.peer : incident.origin;
}

}  // namespace laneway
