// The one way to wait, and the report that goes to the host when something is wrong.
#pragma once

#include "jit_templates/threads.cuh"

namespace laneway {

// A flag holds the number of a call above the progress made in it. Flags only grow, modulo 2^64.
constexpr uint64_t flagValue(uint32_t call, uint32_t progress) { return uint64_t{call} << 32 | progress; }

// Negative while the flag still speaks of an earlier call.
constexpr int64_t progressIn(uint32_t call, uint64_t flag) { return static_cast<int64_t>(flag - flagValue(call, 0)); }

inline bool hasFailed(const Peers& peers) { return hw::peek(&peers.state->failed) != 0; }

// Hands the first incident of its kind to the host. A grave one fails the group, which ends every wait of this rank.
inline LANEWAY_APART void report(const Peers& peers, Incident incident) {
  const int kind = static_cast<int>(incident.kind);
  // A wait that another incident has ended is no news.
  if (incident.kind == IncidentKind::kTimeout && hasFailed(peers)) return;
  if (hw::exchange(&peers.state->reported[kind], 1) != 0) return;
  peers.records[kind].incident = incident;
  hw::postFlag(&peers.records[kind].posted, 1);
  if (failsGroup(incident.kind)) hw::exchange(&peers.state->failed, 1);
}

// Masks a late peer, and tells the host.
inline LANEWAY_APART void maskRank(const Peers& peers, Operation operation, int peer, uint32_t call) {
  hw::exchange(reinterpret_cast<uint32_t*>(&peers.state->active[peer]), 0);
  IncidentRecord& record = peers.records[kFirstMaskedRecord + peer];
  if (hw::loadFlag(&record.posted) != 0) return;
  record.incident = {IncidentKind::kMasked, operation, peer, hw::block(), call, 0, 0};
  hw::postFlag(&record.posted, 1);
}

constexpr uint64_t kNoLimit = ~uint64_t{0};

// Polls until `ready()` holds and returns true. Returns false once the group has failed, or after `limitNs`.
// Each thread waits on its own.
template <class Ready>
bool pollFor(const Peers& peers, uint64_t limitNs, Ready ready) {
  constexpr uint32_t kPollsPerCheck = 64;
  uint64_t start = 0;
  bool givenUp = false;
  // One more poll follows the deadline, since the last may be old if the GPU ran another process in between.
  for (uint32_t polls = 1; !ready(); ++polls) {
    if (givenUp) return false;
    hw::pause();
    if (polls % kPollsPerCheck != 0) continue;
    const uint64_t now = hw::nanoseconds();
    if (start == 0) start = now;
    givenUp = hasFailed(peers) || now - start > limitNs;
  }
  return true;
}

// Adds to the statistics how long one thread waits for one peer. The clock is read inside the poll, since a thread that
// has left its loop still waits for the rest of its warp, and only by the first lane, which stands for all.
class WaitMeter {
 public:
  WaitMeter(const Peers& peers, int peer, int peersLane)
      : total_(&peers.state->waitedNs[peer]), on_(hw::block() == 0 && peersLane == 0 && peer != peers.rank) {}

  // Takes the result of each poll, and passes it on.
  bool operator()(bool came) {
    if (!on_ || came == (since_ == 0)) return came;
    const uint64_t now = hw::nanoseconds();
    if (came) hw::tally(total_, now - since_);
    since_ = came ? 0 : now;
    return came;
  }
  // The same, but no time counts while `excused()`.
  template <class Excused>
  bool operator()(bool came, Excused excused) {
    (*this)(came || (on_ && excused()));
    return came;
  }

 private:
  uint64_t* total_;
  bool on_;
  uint64_t since_ = 0;
};

}  // namespace laneway
