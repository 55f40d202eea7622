// How a group fails, and how the failure travels.
//
// A rank that fails or leaves writes a notice into its peers' windows. A peer reads the notices whenever it has waited
// for a while, so a healthy call pays nothing for them. Without masks it then fails with the same cause.
#pragma once

#include "jit_templates/group/send_queue.cuh"

namespace laneway {

inline bool hasFailed(const Peers& peers) { return hw::peek(&peers.state->failed) != 0; }

// With links only along rails, a notice from another team lies at the sender's relay.
inline uint64_t noticeFrom(const Peers& peers, int seat) {
  const bool relayed = !spec::kAllPairs && isBehindRelay(peers, seat);
  const uint64_t offset = WindowHead::notice(seat);
  return hw::peek(relayed ? wordsOn(peers, placeOf(seat), offset) : ownWords(peers, offset));
}

// Whether the notice says no more than that its sender, `rank`, has destroyed a healthy group.
inline bool isFarewell(uint64_t notice, int rank) {
  return incidentIn(notice).kind == IncidentKind::kLeft && incidentIn(notice).origin == rank;
}

// Whether the notice from `rank` says that it will not do its part of `call`. A rank is at most one call ahead.
inline bool forsakes(uint64_t notice, int rank, uint32_t call) {
  return notice != kUnwritten && (!isFarewell(notice, rank) || static_cast<uint32_t>(notice) - call > 1);
}

// None crosses the network to a rank that has sent its own, since its window may be gone.
inline LANEWAY_APART void sendNotices(const Peers& peers, uint64_t notice) {
  LANEWAY_ROLLED
  for (int seat = 0; seat < spec::kRanks; ++seat) {
    const bool linked = spec::kAllPairs || relaysFor(peers, seat);
    if (isTeammate(peers, seat) || (linked && noticeFrom(peers, seat) == kUnwritten))
      postWord(peers, seat, WindowHead::notice(ownSeat(peers)), notice);
  }
}

// Tells the host and the peers. It then waits for the host's log, since the program may end with the kernel.
inline void reportFailure(const Peers& peers, const Incident& incident) {
  constexpr uint64_t kLoggingNs = 1'000'000'000;
  IncidentRecord& record = peers.records[kFailureRecord];
  record.incident = incident;
  hw::postFlag(&record.posted, 1);
  sendNotices(peers, noticeOf(incident, incident.origin < 0 ? peers.rank : incident.origin));
  if constexpr (kAcrossTeams) flushAll(peers, kLastWordsNs);
  pollAtMost(kLoggingNs, [&] { return hw::loadFlag(&record.logged) != 0; });
}

// Fails the group, which ends every wait of this rank. Only the first incident is reported, and only for that one this
// returns true.
inline LANEWAY_APART bool failGroup(const Peers& peers, Incident incident) {
  if (hasFailed(peers) || hw::exchange(&peers.state->failed, 1) == 1) return false;
  reportFailure(peers, incident);
  return true;
}

// Reports a failure that a kernel of the caller's has only marked.
inline LANEWAY_APART void reportLateTile(const Peers& peers) {
  const uint32_t mark = hw::peek(&peers.state->failed);
  if (mark < kFirstLateTile || hw::exchange(&peers.state->failed, 1) == 1) return;
  reportFailure(peers,
                {.kind = IncidentKind::kNoSignal, .operation = Operation::kDispatch, .found = mark - kFirstLateTile});
}

// Fails the group if a peer has forsaken this rank's call. A failure says more than a farewell, so it goes first.
inline LANEWAY_APART void heedNotices(const Peers& peers) {
  const uint32_t call = hw::peek(&peers.state->call);
  uint64_t cause = kUnwritten;
  LANEWAY_ROLLED
  for (int seat = 0; seat < spec::kRanks; ++seat) {
    const uint64_t notice = noticeFrom(peers, seat);
    const int rank = rankAt(peers, seat);
    if (forsakes(notice, rank, call) && (cause == kUnwritten || !isFarewell(notice, rank))) cause = notice;
  }
  if (cause != kUnwritten) failGroup(peers, incidentIn(cause));
}

// For a thread that is waiting. One thread of the rank reads the notices in each beat of about 17 ms.
inline void heedNoticesNowAndThen(const Peers& peers, uint64_t now, uint64_t waitedNs) {
  constexpr int kBeatBits = 24;
  const auto beat = static_cast<uint32_t>(now >> kBeatBits);
  if (waitedNs >> kBeatBits != 0 && hw::exchange(&peers.state->noticesReadAt, beat) != beat) heedNotices(peers);
}

// Collective over the warp. Returns false, and has failed the group, if a peer has forsaken this rank's call.
inline bool peersPersist(const Peers& peers) {
  bool quiet = true;
  warpFor(spec::kRanks, [&](int seat) { quiet = quiet && noticeFrom(peers, seat) == kUnwritten; });
  if (warpAll(quiet)) return true;
  if (leadsWarp()) heedNotices(peers);
  return warpAll(!leadsWarp() || !hasFailed(peers));
}

// Masks a peer that is late or has forsaken the call, and tells the host.
inline LANEWAY_APART void maskRank(const Peers& peers, Operation operation, int peer, uint32_t call) {
  hw::exchange(reinterpret_cast<uint32_t*>(&peers.state->active[peer]), 0);
  IncidentRecord& record = peers.records[maskRecord(peer)];
  if (hw::loadFlag(&record.posted) != 0) return;
  const uint64_t notice = noticeFrom(peers, seatOf(peers, peer));
  const int64_t cause = notice == kUnwritten ? 0 : static_cast<int64_t>(notice);
  record.incident = {IncidentKind::kMasked, operation, peer, Lane::number(), call, cause};
  hw::postFlag(&record.posted, 1);
}

}  // namespace laneway
