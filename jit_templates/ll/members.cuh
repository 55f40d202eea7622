// Who takes part in a call: telling a slow rank from a dead one and, with masks, going on without the dead.
#pragma once

#include "jit_templates/ll/inbox.cuh"

namespace laneway::ll {

// As the mask says now, and as it said when this call began.
inline bool isActiveNow(const Peers& peers, int rank) {
  return hw::peek(reinterpret_cast<uint32_t*>(&peers.state->active[rank])) != 0;
}
inline bool isActive(int rank) { return !spec::kMasks || exchange().active[rank]; }

// Collective over a warp. A rank joins the newest era that an active rank has announced; see masks.cu.
inline Clock inNewestEra(const ExchangeCall& call, Clock clock) {
  int32_t ahead = 0;
  warpFor(spec::kRanks, [&](int rank) {
    const auto era = static_cast<uint32_t>(hw::loadFlag(ownWords(call.peers, call.control.eras) + rank));
    if (isActiveNow(call.peers, rank)) ahead = greater(ahead, static_cast<int32_t>(era - clock.era));
  });
  const uint32_t era = clock.era + warpMax(ahead);
  // Eras start far apart, so that no flag of an earlier one is taken for a new one.
  return era == clock.era ? clock : Clock{era * 0x9E3779B1, era};
}

// Tells the others that this rank is alive. Few pulses cross the network, where each to a dead peer may have to wait.
inline void sendPulses(const ExchangeCall& call) {
  const Peers& peers = call.peers;
  const uint64_t now = hw::nanoseconds();
  const uint64_t pulse = flagValue(exchange().call, static_cast<uint32_t>(now >> 10));
  const auto beat = static_cast<uint32_t>(now / (peers.timeoutNs / 8 + 1));
  const bool far = kAcrossTeams && Lane::number() == 0 && hw::exchange(&exchange().pulsedAt, beat) != beat;
  LANEWAY_ROLLED
  for (int rank = 0; rank < spec::kRanks; ++rank) {
    if (isActive(rank) && (far || isNear(call, rank)))
      postWord(peers, seatOf(peers, rank), call.control.pulses + sizeof(uint64_t) * peers.rank, pulse);
  }
}

// A rank that died in the last call may have signalled this rank but not the sender, which is then late through no
// fault of its own. So a waiting rank sends pulses, and the deadline moves while they come from one of the two calls
// before.
template <class Ready>
bool awaitWhileAlive(const ExchangeCall& call, int sender, Ready ready) {
  constexpr int kPulsesPerTimeout = 4;
  uint64_t lastPulse = 0;
  LANEWAY_ROLLED
  for (int quiet = 0; quiet < kPulsesPerTimeout; ++quiet) {
    if (pollFor(call.peers, call.peers.timeoutNs / kPulsesPerTimeout, ready)) return true;
    if (hasFailed(call.peers)) return false;
    sendPulses(call);
    const uint64_t pulse = hw::loadFlag(ownWords(call.peers, call.control.pulses) + sender);
    if (pulse != lastPulse && exchange().call - 1 - static_cast<uint32_t>(pulse >> 32) < 2) quiet = -1;
    lastPulse = pulse;
  }
  return false;
}

// With masks, whether it is no use to wait any longer for a sender.
inline bool isGivenUp(const ExchangeCall& call, int sender) {
  return spec::kMasks && (hw::peek(&exchange().late[sender]) != 0 ||
                          forsakes(noticeFrom(call.peers, seatOf(call.peers, sender)), sender, exchange().call));
}

// With masks, for a sender that is about to be masked. Where a dead peer holds up the messages for others too, the
// sender may be healthy. So this fails the group if this rank's messages do not leave, or if the sender says so of its
// own.
inline LANEWAY_APART void suspectNetwork(const ExchangeCall& call, int sender, bool silent) {
  const Peers& peers = call.peers;
  const uint64_t notice = noticeFrom(peers, seatOf(peers, sender));
  if (notice != kUnwritten) {
    if (incidentIn(notice).kind == IncidentKind::kNetwork) failGroup(peers, incidentIn(notice));
  } else if (silent && !isNear(call, sender) && !flushAll(peers, peers.timeoutNs / 4)) {
    failToSend(peers);
  }
}

// The first lane to get here decides for all whether the sender counts in this call. It says so only if it has seen
// all of the sender's flags, so the data of every lane is there.
inline bool countsInCall(const ExchangeCall& call, int sender, bool late) {
  uint64_t* word = ownWords(call.peers, call.control.verdicts) + sender;
  const uint64_t seen = hw::loadFlag(word);
  if (seen >> 32 == exchange().call) return seen % 2 != 0;
  const uint64_t before = hw::compareExchange(word, seen, flagValue(exchange().call, late ? 0 : 1));
  if (before != seen) return before % 2 != 0;
  if (late && isActive(sender)) maskRank(call.peers, call.operation, sender, exchange().call);
  return !late;
}

}  // namespace laneway::ll
