// The warps that pass a lane's flags. Through them the workers never pay for a system-scope release or for a poll,
// steps that end during one release share the next flag, and no flag is held back by a worker that waits.
//
// All calls are collective over the warp.
#pragma once

#include "jit_templates/ht/greeting.cuh"
#include "jit_templates/ht/ring.cuh"

namespace laneway::ht {

// Meets one warp of every teammate on an LSA barrier session, or returns false if the group fails.
inline LANEWAY_APART bool meet(const PipeCall& call, int session) {
  hw::Barrier barrier(call.devComm, session);
  paceFlag();
  barrier.arrive();
  return warpAll(awaitPeers(call, [&] { return barrier.passed(); }));
}

// For each thread on its own. Whether its share of the teammates have left the rings of the last call. Their last
// credits of that call say so, and have mostly come by now.
inline bool ringsAreFree(const PipeCall& call) {
  bool free = true;
  warpFor(spec::kTeamSize, [&](int place) {
    const int seat = seatAt(ownTeam(call.peers), place);
    const uint64_t flag = hw::loadFlag(flagIn(call.peers.localWindow, call.layout, kConsumed, Lane::number(), seat));
    free = free && progressIn(pipe().call - 1, flag) >= kFinished;
  });
  return free;
}

// Lets the producers start if the rings are `free`.
inline bool enterIf(bool free) {
  if (free && leadsWarp()) hw::announce(&pipe().entered, 1);
  return free;
}

// Waits until all workers of a side have finished that many steps. Returns how many they have, or 0 on failure.
inline uint32_t awaitWorkers(const PipeCall& call, Side side, uint32_t steps) {
  const uint32_t* positions = &pipe().positions[side == kProduced ? 0 : call.crew.producers];
  uint32_t least = kFinished;
  warpFor(side == kProduced ? call.crew.producers : call.crew.consumers, [&](int worker) {
    least = lesser(least, awaitWord(call, positions + worker, steps) ? hw::observe(positions + worker) : 0);
  });
  return hw::warpMin(least);
}

// Tells every teammate how far a side has come. With `publishes`, they then see what this warp has seen written.
inline void postPosition(const PipeCall& call, Side side, uint32_t position, bool publishes) {
  paceFlag();
  warpFor(spec::kTeamSize, [&](int place) {
    uint64_t* flag = flagIn(pipe().windows[place], call.layout, side, Lane::number(), ownSeat(call.peers));
    const uint64_t value = flagValue(pipe().call, position);
    publishes ? hw::postFlag(flag, value) : hw::postCredit(flag, value);
  });
}

// A herald's work. Its first flag says that this rank has made the call, so that no peer blames it for another's
// absence.
template <Side kSide>
void postProgress(const PipeCall& call) {
  for (uint32_t position = 0;;) {
    postPosition(call, kSide, position, position != 0 && kSide == kProduced);
    if (position == kFinished) return;
    position = awaitWorkers(call, kSide, position == 0 && kSide == kProduced ? call.firstSteps : position + 1);
    if (position == 0) return;
    if (position == kFinished) readUpTo(kFinished);
  }
}

// For one thread. Repeats a seat's flag in shared memory.
inline void hear(const PipeCall& call, Side side, int seat) {
  const int64_t steps = lesser<int64_t>(progressOf(call, side, Lane::number(), seat), kFinished);
  uint32_t* heard = &pipe().heard[side][seat];
  if (steps > hw::observe(heard)) hw::announce(heard, static_cast<uint32_t>(steps));
}

// The listener's work. In each round it also calls `tendNetwork`, across teams. It needs no deadline of its own, since
// it ends when the other warps have finished or one of them has given up.
template <class TendNetwork>
void hearPeers(const PipeCall& call, TendNetwork tendNetwork) {
  const auto finished = [&](Role role) {
    const int warp = call.crew.workers() + static_cast<int>(role) - static_cast<int>(Role::kProducersHerald);
    return hw::observe(&pipe().positions[warp]) == kFinished;
  };
  pollFor(call.peers, kNoLimit, [&] {
    // Asked first, so that all that has landed is relayed before the end.
    const bool closed = !kAcrossTeams || finished(Role::kGateway);
    if constexpr (kAcrossTeams) tendNetwork();
    // Both sides' flags are in flight at once.
    warpFor(2 * spec::kTeamSize, [&](int index) {
      hear(call, static_cast<Side>(index / spec::kTeamSize), seatAt(ownTeam(call.peers), index % spec::kTeamSize));
    });
    if (!finished(Role::kProducersHerald)) return false;
    // A transport that runs on the GPU may still need the SMs.
    if constexpr (!kAcrossTeams) hw::letNextKernelLaunch();
    return closed && finished(Role::kConsumersHerald);
  });
}

}  // namespace laneway::ht
