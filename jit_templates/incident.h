// What kernels report: to their host as an incident, and to the other ranks as a notice. Both sides compile this file.
#pragma once

#include <stdint.h>

namespace laneway {

enum class Operation : int32_t { kRoute, kDispatch, kCombine, kMask, kNone };

// The numbers are those of lanewayIncident_t. All kinds but kMasked fail the group.
enum class IncidentKind : int32_t {
  kOverflow = 1,
  kUnprepared,
  kMismatch,
  kNoSignal,
  kTimeout,
  kBadExpert,
  kShortTensor,
  kMasked = 9,
  kLeft,
  kOverlap,
  kLongBatch,
  kBadTable,
  kNetwork
};

// A bad table differs from that of `peer`, or lacks the expert `found`, or has the id `found` minus this.
constexpr int64_t kIdBeyondExperts = int64_t{1} << 31;

struct Incident {
  IncidentKind kind;
  Operation operation;
  int32_t peer = -1;  // the rank to blame, if there is one
  int32_t lane = 0;
  uint32_t call = 0;
  int64_t found = 0;  // kLeft: the rank's last call; kMasked: the peer's notice, or 0
  int64_t limit = 0;
  int32_t origin = -1;  // the rank whose notice this is, or -1 for this rank's own incident
};

// An incident in host memory.
struct IncidentRecord {
  Incident incident;
  uint64_t posted;  // set by the device once `incident` is complete
  uint64_t logged;  // set by the host
};
constexpr int kFailureRecord = 0;
constexpr int maskRecord(int rank) { return 1 + rank; }

// A notice is the gist of an incident in one word, which crosses any link in one piece. A rank sends at most one: when
// its group fails, or else when it leaves. From the top, it holds the kind, the operation, the origin, the peer and
// the low half of `found`.
constexpr uint64_t noticeOf(const Incident& incident, int origin) {
  constexpr int64_t kLargest = 0xFFFFFFFF;
  return static_cast<uint64_t>(incident.kind) << 60 | static_cast<uint64_t>(incident.operation) << 56 |
         static_cast<uint64_t>(origin) << 44 | static_cast<uint64_t>(incident.peer + 1) << 32 |
         static_cast<uint32_t>(incident.found < kLargest ? incident.found : kLargest);
}

constexpr Incident incidentIn(uint64_t notice) {
  return {.kind = static_cast<IncidentKind>(notice >> 60),
          .operation = static_cast<Operation>(notice >> 56 & 0xF),
          .peer = static_cast<int32_t>(notice >> 32 & 0xFFF) - 1,
          .found = static_cast<uint32_t>(notice),
          .origin = static_cast<int32_t>(notice >> 44 & 0xFFF)};
}

}  // namespace laneway
