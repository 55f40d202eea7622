// The steps of an exchange that are not rows. Each lane tells the same lane of every rank, with one flag, that its part
// has been sent. Sending waits for a peer only to write into its output. For rows with tags the flag
// says only which call they are of, and takes no fence.
#pragma once

#include "jit_templates/group/writers.cuh"
#include "jit_templates/hw/lsa.cuh"
#include "jit_templates/ll/pacing.cuh"
#include "jit_templates/ll/tags.cuh"

namespace laneway::ll {

// Below the call's number a flag has its signature and then a batch. In place of that it may have this, or -1 for a
// home that was masked.
constexpr int32_t kGreeting = -2;
inline uint32_t batchMask(const ExchangeCall& call) { return (1U << call.batchBits) - 1; }
inline uint64_t flagOf(const ExchangeCall& call, int32_t batch) {
  return flagValue(exchange().call, exchange().signature | ((batch - kGreeting) & batchMask(call)));
}
inline int32_t batchIn(const ExchangeCall& call, uint64_t flag) {
  return static_cast<int32_t>(flag & batchMask(call)) + kGreeting;
}
inline bool isOfThisCall(uint64_t flag) { return flag >> 32 == exchange().call; }

inline uint64_t* flagOn(const ExchangeCall& call, int rank, int sender, int lane = Lane::number()) {
  auto* flags = reinterpret_cast<uint64_t*>(exchange().controls[rank] + call.control.flags);
  return flags + (exchange().call % kCallBanks * spec::kRanks + sender) * call.control.lanes + lane;
}
inline uint64_t flagFrom(const ExchangeCall& call, int sender, int lane = Lane::number()) {
  if constexpr (kAcrossTeams) {
    if (isLinked(call, sender)) return batchTo(call, sender).flag();
  }
  return hw::loadFlag(flagOn(call, call.peers.rank, sender, lane));
}

// Collective over a warp.
inline void numberCall(const ExchangeCall& call, uint32_t salt) {
  uint64_t* clocks = ownWords(call.peers, call.control.clocks);
  auto clock = hw::bitCast<Clock>(clocks[Lane::number()]);
  uint32_t* earlierCalls = ownWords<uint32_t>(call.peers, call.control.earlierCalls);
  const uint32_t earlier = call.overtaken ? earlierCalls[Lane::number()] : clock.call;
  const bool healthy = leadsWarp() && beginCall(call.peers, call.operation);
  if (spec::kMasks && call.sends) clock = inNewestEra(call, clock);
  hw::syncWarp();
  if (!leadsWarp()) return;
  ++clock.call;
  LANEWAY_ROLLED
  for (int lane = Lane::number(); call.sends && lane < call.control.lanes; lane += Lane::kCount) {
    clocks[lane] = hw::bitCast<uint64_t>(clock);
    if (!call.receives) earlierCalls[lane] = earlier;
  }
  if (call.sends && Lane::number() == 0) hw::exchange(&call.peers.state->call, clock.call);
  exchange().call = call.sends ? clock.call : earlier;
  exchange().taggedTokens = sweeps(clock.call) ? -1 : call.taggedTokens;
  exchange().salt = salt;
  exchange().signature = (call.signature + salt) << call.batchBits;
  exchange().failedAtEntry = !healthy;
  exchange().lost = exchange().pulsedAt = 0;
  for (int32_t& job : exchange().nextJobs) job = kWarps;
}

// A sender's flag may be held up by its relay.
inline int suspectFor(const ExchangeCall& call, int sender) {
  if (isNear(call, sender) || isLinked(call, sender)) return sender;
  const int relay = rankAt(call.peers, relayOf(call.peers, seatOf(call.peers, sender)));
  return isOfThisCall(flagFrom(call, relay)) ? sender : relay;
}

// For one thread.
inline void awaitFlag(const ExchangeCall& call, int sender, int lane, bool greetingSuffices = false) {
  uint64_t flag = 0;
  WaitMeter meter(call.peers, sender, lane);
  const bool came = awaitWhileAlive(call, sender, [&] {
    flag = flagFrom(call, sender, lane);
    const bool suffices = isOfThisCall(flag) && (greetingSuffices || flag != flagOf(call, kGreeting));
    return meter(suffices, [&] { return suspectFor(call, sender) != sender; }) || isGivenUp(call, sender);
  });
  if (came && (flag & ~uint64_t{batchMask(call)}) == flagValue(exchange().call, exchange().signature)) {
    // A combine needs them only to learn who has masked it, and its other warps may still be reading those it sends to.
    if (lane == Lane::number() && (spec::kMasks || call.operation == Operation::kDispatch))
      exchange().batches[sender] = batchIn(call, flag);
    return;
  }
  if constexpr (spec::kMasks && kAcrossTeams && !spec::kIsolatesPeers) suspectNetwork(call, sender, !came);
  if (spec::kMasks && !hasFailed(call.peers)) {
    hw::setBits(&exchange().late[sender], 1);
  } else {
    failCall(call, came ? IncidentKind::kMismatch : IncidentKind::kTimeout, came ? sender : suspectFor(call, sender));
  }
}

// For one thread. Passes the flag of a sender on this rail on to this lane of each teammate. It does so inside the
// poll, since a thread that has left its loop still waits for the rest of its warp.
inline void relayFlag(const ExchangeCall& call, int sender) {
  WaitMeter meter(call.peers, sender, Lane::number());
  const bool came = awaitWhileAlive(call, sender, [&] {
    const uint64_t flag = flagFrom(call, sender);
    if (!meter(isOfThisCall(flag))) return false;
    LANEWAY_ROLLED
    for (int place = 0; place < spec::kTeamSize; ++place)
      hw::postFlag(flagOn(call, rankAt(call.peers, seatAt(ownTeam(call.peers), place)), sender), flag);
    return true;
  });
  if (!came) failCall(call, IncidentKind::kTimeout, sender);
}

// The rest is collective over the lane, and in the order of a call.

// No thread may spoil the call before the lane has synchronized after this.
inline void clearExchange() {
  if (Lane::thread() == 0) exchange().spoiled = 0;
  startPacing();
}

// The lane must synchronize before it sends or receives. Only the last warp waits for the call's number, so the others
// can prepare their work meanwhile. `salt` must be equal on all ranks, as the signature must.
inline void openExchange(const ExchangeCall& call, uint32_t salt) {
  if (Lane::warp() == kWarps - 1) return numberCall(call, salt);
  warpFor(Lane::warp() == kWarps / 2 ? spec::kRanks : 0, [&](int rank) {
    const int place = placeOf(seatOf(call.peers, rank));
    exchange().controls[rank] = hw::peerWindow(call.peers, place);
    exchange().inboxes[rank] = hw::windowOn(call.inbox.window, place);
    if (spec::kMasks) exchange().active[rank] = isActiveNow(call.peers, rank);
    exchange().late[rank] = 0;
  });
}

// A rank's output may be written once it has begun the call with the same signature, which covers where the output
// lies. These two tell each rank so, and wait for the same from it. They serve one team without masks.
inline void greet(const ExchangeCall& call) {
  Lane::dealFromLast(spec::kRanks, [&](int rank) {
    paceFlag();
    hw::postCredit(flagOn(call, rank, call.peers.rank), flagOf(call, kGreeting));
  });
}
inline void awaitGreetings(const ExchangeCall& call) {
  if (Lane::warp() == kWarps / 2 && !peersPersist(call.peers)) spoil();
  Lane::dealFromLast(spec::kRanks,
                     [&](int sender) { awaitFlag(call, sender, Lane::number(), /*greetingSuffices=*/true); });
  Lane::sync();
}

// Collective over one warp, in place of `postFlags` if all that the lane sends has tags. It may go ahead of the rows.
template <class BatchFor>
void announce(const ExchangeCall& call, BatchFor batchFor) {
  paceTagged();
  warpFor(spec::kRanks,
          [&](int rank) { hw::postCredit(flagOn(call, rank, call.peers.rank), flagOf(call, batchFor(rank))); });
}

// Says to each active rank that all which the lane has written is there, and passes it `batchFor(rank)`. Across teams
// the last lane to get here first calls `sendRest`, which is collective.
template <class BatchFor, class SendRest>
void postFlags(const ExchangeCall& call, BatchFor batchFor, SendRest sendRest) {
  sweepTags(call);
  syncAndReport(call);
  Lane::dealFromLast(spec::kRanks, [&](int rank) {
    if (!isActive(rank) || !isNear(call, rank) || isSpoiled()) return;
    uint64_t* flag = flagOn(call, rank, call.peers.rank);
    const int32_t batch = batchFor(rank);
    if (!isTagged(batch)) paceFence();
    paceFlag();
    isTagged(batch) ? hw::postCredit(flag, flagOf(call, batch)) : hw::postFlag(flag, flagOf(call, batch));
  });
  if constexpr (kAcrossTeams) {
    if (Lane::thread() == 0) {
      RankState& state = *call.peers.state;
      const bool last = Lane::finishesLast(&state.finishedLanes);
      if (last) state.outboxTaken = state.outboxSent = 0;
      // A rank that failed while it sent has left rows out.
      exchange().last = last && !hasFailed(call.peers);
    }
    Lane::sync();
    if (!exchange().last) return;
    sendRest();
    Lane::sync();
    Lane::deal(spec::kRanks, [&](int rank) {
      if (isActive(rank) && isLinked(call, rank)) batchTo(call, rank).close(flagOf(call, batchFor(rank)));
    });
  }
}

// In place of `awaitFlags`, for a combine with tags. Only the last warp waits, while the others take the rows.
inline void checkFlags(const ExchangeCall& call) {
  if (Lane::warp() != kWarps - 1) return;
  warpFor(spec::kRanks, [&](int sender) { awaitFlag(call, sender, Lane::number()); });
  hw::syncWarp();
  // Any sooner, that kernel could take the SMs of a peer that shares the GPU and has not begun.
  hw::letNextKernelLaunch();
}

// Waits for every active rank. Returns false if the group has failed. With masks a late rank is masked instead, and all
// lanes must agree on that, so each of them waits for all of its lanes.
inline bool awaitFlags(const ExchangeCall& call) {
  const Peers& peers = call.peers;
  // Other threads then write the batches than `postFlags` read them with.
  if constexpr (spec::kMasks || kAcrossTeams) Lane::sync();
  // A relay's teammates wait for it, so it hears its rail before any of them.
  Lane::deal(kAcrossTeams && call.relayed ? kTeams : 0, [&](int team) {
    if (team != ownTeam(peers)) relayFlag(call, rankAt(peers, railSeat(peers, team)));
  });
  Lane::dealFromLast(spec::kRanks * (spec::kMasks ? Lane::kCount : 1), [&](int index) {
    const int sender = index % spec::kRanks;
    const int lane = spec::kMasks ? index / spec::kRanks : Lane::number();
    if (isActive(sender) && (lane == Lane::number() || isNear(call, sender))) awaitFlag(call, sender, lane);
  });
  Lane::sync();
  if constexpr (spec::kMasks) {
    Lane::deal(isSpoiled() ? 0 : spec::kRanks, [&](int sender) {
      const bool late = !isActive(sender) || exchange().late[sender] != 0;
      if (!countsInCall(call, sender, late)) {
        exchange().batches[sender] = -1;
      } else if (late) {
        exchange().batches[sender] = batchIn(call, flagFrom(call, sender));
      }
    });
    Lane::sync();
  }
  hw::letNextKernelLaunch();
  return warpAll(!isSpoiled());
}

// A `writer` has begun to be one; see writers.cuh. `clear` is as for `endCall`.
template <class Clear>
void closeExchange(const ExchangeCall& call, bool writer, Clear clear) {
  syncAndReport(call);
  if (Lane::warp() != 0) return;
  if (writer && leadsWarp()) endWriting(call.peers);
  endCall(call.peers, !exchange().failedAtEntry && !isSpoiled() && exchange().lost == 0, [&] {
    if (call.receives) clear();
  });
}

}  // namespace laneway::ll
