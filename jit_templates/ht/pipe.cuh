// The flow control of dispatch and combine: in each lane, producers fill a ring and consumers on any rank empty it.
//
// Every worker warp announces, in shared memory, the first step that it has not finished. A herald warp for each side
// posts the least of these to the same lane of every teammate. So workers never pay for a system-scope release, steps
// that end during one release share the next flag, and no flag is held back by a worker that waits. One listener warp
// polls the flags and repeats them in shared memory, which keeps that round trip out of every worker's cycle too.
//
// Across teams a rank has a ring for each home on its rail, and a gateway warp sends to the other teams.
//
// This cannot deadlock: whoever holds the oldest unfinished step of a lane depends only on older steps, or on the
// producers of the same step. The first steps, which share a flag, depend on no consumer.
#pragma once

#include "jit_templates/ht/gateway.cuh"
#include "jit_templates/ht/greeting.cuh"

namespace laneway::ht {

// Collective over a warp. Meets one warp of every teammate on an LSA barrier session, or returns false if the group
// fails.
inline LANEWAY_APART bool meet(const PipeCall& call, int session) {
  hw::Barrier barrier(call.devComm, session);
  paceFlag();
  barrier.arrive();
  return warpAll(awaitPeers(call, [&] { return barrier.passed(); }));
}

// One warp's view of its lane. All calls are collective over the warp; a wait returns false if the group has failed.
class Pipe {
 public:
  // The producers are the first warps of the block, and the consumers follow.
  enum class Role : uint8_t { kProducer, kConsumer, kProducersHerald, kConsumersHerald, kListener, kGateway };

  // Collective over the block. If `lane().failedAtEntry` after it, nothing may trust the row map.
  Pipe(const PipeCall& call, Operation operation) : call_(call), crew_(call.crew) {
    blockFor(crew_.warps(), spec::kRanks, [&](int seat) {
      if (seat < spec::kTeamSize) lane().windows[seat] = hw::peerWindow(call.peers, seat);
      lane().heard[kProduced][seat] = lane().heard[kConsumed][seat] = 0;
      if constexpr (kAcrossTeams) {
        lane().relayed[seat] = 0;
        if (seat < kTeams) lane().links[seat] = {};
      }
    });
    if (leadsWarp()) lane().positions[hw::warp()] = 0;
    if (role() == Role::kListener && leadsWarp()) startCall(operation);
    hw::syncBlock();
  }

  Role role() const {
    if (hw::warp() < crew_.workers()) return hw::warp() < crew_.producers ? Role::kProducer : Role::kConsumer;
    return static_cast<Role>(static_cast<int>(Role::kProducersHerald) + hw::warp() - crew_.workers());
  }

  // Where a record of `step` lies in the ring of `home`, which in another team is at its relay.
  char* record(const Ring& ring, int home, uint32_t step, uint32_t term = 0) const {
    return lane().windows[placeOf(home)] + recordAt(call_.layout.rings, ring, teamOf(home), step, term);
  }

  // Says that this warp is done with all steps before `step`.
  void reach(uint32_t step) const {
    hw::syncWarp();
    if (!leadsWarp()) return;
    if (role() == Role::kProducer || feedsGateway(kConsumed)) return hw::announce(&lane().positions[hw::warp()], step);
    hw::announceCredit(&lane().positions[hw::warp()], step);
  }
  void finish() const { reach(kFinished); }

  // Whether every worker of the block has finished. Valid once the block has synchronized after its work.
  bool completed() const {
    bool finished = lane().greeted != 0;
    warpFor(crew_.workers(), [&](int worker) { finished = finished && lane().positions[worker] == kFinished; });
    return warpAll(finished);
  }

  // Waits until `seat`, or every teammate, has produced `step`. The greetings have been heard then.
  bool awaitProduced(int seat, uint32_t step) const {
    return warpAll(awaitWord(call_, &lane().heard[kProduced][seat], step + 1));
  }
  bool awaitProduced(uint32_t step) const { return awaitAll(kProduced, step + 1); }

  // These wait until the step whose place in a ring `step` takes is done with. In a ring that many ranks fill, its one
  // reader consumes no step before all have produced it. Here each thread may name another home and step.
  bool awaitRoomOn(int home, const Ring& ring, uint32_t step) const {
    const uint32_t* consumed = &lane().heard[kConsumed][relayOf(call_.peers, home)];
    const bool first = step < ring.depth;
    return warpAll(awaitWord(call_, first ? &lane().entered : consumed, first ? 1 : step - ring.depth + 1));
  }
  // Readers of this rank's own ring pass over the steps that they do not need, even those that are still being written.
  bool awaitOwnRoom(const Ring& ring, uint32_t step) const {
    if (step < ring.depth) return warpAll(awaitWord(call_, &lane().entered, 1));
    bool credited = true;
    forOtherTeams(call_.peers, [&](int team) { credited = credited && awaitCredit(call_, team, step); });
    return (!kAcrossTeams || warpAll(credited)) && awaitAll(kConsumed, step - ring.depth + 1) &&
           awaitProduced(ownSeat(call_.peers), step - ring.depth);
  }

  // The work of the heralds, the listener and the gateway. It ends with that of the workers. `publishes` is as for
  // `greet`, and `parcelOf` as for `sendChunk`.
  template <class ParcelOf>
  void passFlags(bool publishes, ParcelOf parcelOf) const {
    if (role() == Role::kListener) {
      greet(call_, publishes);
      if (hearGreetings(call_)) listen();
    } else if (!kAcrossTeams || role() != Role::kGateway) {
      const Side side = role() == Role::kProducersHerald ? kProduced : kConsumed;
      if (side == kProduced || enter()) herald(side);
    } else if constexpr (kAcrossTeams) {
      sendChunks(parcelOf);
    }
  }

 private:
  void startCall(Operation operation) const {
    const RowMap& map = call_.map;
    const RowMapHeader header = *map.header;
    const int32_t batch = map.batches[ownSeat(call_.peers)];
    const bool healthy = beginCountedCall(call_.peers, operation, call_.layout.calls, lane().call);
    // Handle memory is the caller's, and may hold anything.
    const bool prepared = header.stamp == map.stamp && batch == call_.tokens;
    const int32_t received = lesser(header.totalRows, map.capacity);
    const bool proceeds = healthy && prepared && received <= call_.rows;
    lane().signature = signatureOf(call_.signature, header.update);
    lane().operation = operation;
    lane().greeted = lane().entered = 0;
    lane().claimedBundles = 0;
    lane().direct = false;
    lane().writer = proceeds && operation == Operation::kDispatch && call_.window != nullptr;
    lane().failedAtEntry = proceeds ? 0 : 1;
    if (lane().writer) beginWriting(call_.peers);
    if (!prepared) {
      failCall(call_, IncidentKind::kUnprepared, -1, call_.tokens, header.stamp == map.stamp ? batch : -1);
    } else if (received > call_.rows) {
      failCall(call_, IncidentKind::kShortTensor, -1, call_.rows, received);
    }
  }

  // Lets the producers start once the rings are free. The teammates' last credits of the call before say so, and they
  // have mostly come by now, while a barrier also waits for the slowest to begin this call. A dispatch takes whichever
  // is first.
  bool enter() const {
    const auto credited = [&] {
      bool all = true;
      warpFor(spec::kTeamSize, [&](int place) {
        const int seat = seatAt(ownTeam(call_.peers), place);
        all = all && progressOf(call_, kConsumed, hw::block(), seat) >= progressIn(1, flagValue(0, kFinished));
      });
      return all;
    };
    const auto enterIf = [](bool free) {
      if (free && leadsWarp()) hw::announce(&lane().entered, 1);
      return free;
    };
    if (lane().operation == Operation::kCombine) return enterIf(warpAll(awaitPeers(call_, credited)));
    enterIf(warpAll(credited()));
    return enterIf(meet(call_, hw::block()));
  }

  bool awaitAll(Side side, uint32_t steps) const {
    bool came = true;
    warpFor(spec::kTeamSize, [&](int place) { came = came && awaitWord(call_, heardOf(side, place), steps); });
    return warpAll(came);
  }
  uint32_t* heardOf(Side side, int place) const { return &lane().heard[side][seatAt(ownTeam(call_.peers), place)]; }

  // The gateway sends what a dispatch's producers have staged, or what a combine's consumers have summed.
  static bool feedsGateway(Side side) {
    return kAcrossTeams && (side == kProduced) == (lane().operation == Operation::kDispatch);
  }

  // Waits until all workers of a side have finished that many steps. Returns how many they have, or 0 on failure.
  uint32_t awaitWorkers(Side side, uint32_t steps) const {
    const uint32_t* positions = &lane().positions[side == kProduced ? 0 : crew_.producers];
    uint32_t least = kFinished;
    warpFor(side == kProduced ? crew_.producers : crew_.consumers, [&](int worker) {
      least = lesser(least, awaitWord(call_, positions + worker, steps) ? hw::observe(positions + worker) : 0);
    });
    return hw::warpMin(least);
  }

  // Its first flag says that this rank has made the call, so that no peer blames it for another's absence.
  void herald(Side side) const {
    for (uint32_t position = 0;;) {
      paceFlag();
      warpFor(spec::kTeamSize, [&](int place) {
        uint64_t* flag = flagIn(lane().windows[place], call_.layout, side, hw::block(), ownSeat(call_.peers));
        const uint64_t value = flagValue(lane().call, position);
        position != 0 && side == kProduced ? hw::postFlag(flag, value) : hw::postCredit(flag, value);
      });
      if (position == kFinished) return;
      position = awaitWorkers(side, position == 0 && side == kProduced ? call_.firstSteps : position + 1);
      if (position == 0) return;
      if (position == kFinished) finish();
    }
  }

  template <class ParcelOf>
  void sendChunks(ParcelOf parcelOf) const {
    if (!awaitGreetings(call_)) return;
    uint32_t steps = 0;
    forOtherTeams(call_.peers, [&](int team) { steps = greater(steps, Gateway(call_, team).stepsOut()); });
    const uint32_t chunks = divideUp(warpMax(steps), chunkSteps(call_));
    for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
      if (awaitWorkers(feedsGateway(kProduced) ? kProduced : kConsumed, (chunk + 1) * chunkSteps(call_)) == 0) return;
      sendChunk(call_, chunk, parcelOf);
    }
    bool closed = true;
    forOtherTeams(call_.peers, [&](int team) { closed = closed && awaitWord(call_, &lane().links[team].closed, 1); });
    if (warpAll(closed)) finish();
  }

  // The steps from the other teams that are done with: by the whole team in a dispatch, by this rank in a combine.
  uint32_t stepsUsed() const {
    if (lane().operation == Operation::kCombine)
      return greater(hw::observe(heardOf(kConsumed, ownPlace(call_.peers))), lagOf(call_)) - lagOf(call_);
    uint32_t used = kFinished;
    LANEWAY_ROLLED
    for (int place = 0; place < spec::kTeamSize; ++place) used = lesser(used, hw::observe(heardOf(kConsumed, place)));
    return used;
  }

  // It needs no deadline of its own, since it ends when the other warps have finished or one of them has given up.
  void listen() const {
    const auto finished = [&](Role other) {
      const int warp = crew_.workers() + static_cast<int>(other) - static_cast<int>(Role::kProducersHerald);
      return hw::observe(&lane().positions[warp]) == kFinished;
    };
    const bool relays = feedsGateway(kProduced);
    const int firstSeat = seatAt(ownTeam(call_.peers), 0);
    pollFor(call_.peers, kNoLimit, [&] {
      // Asked first, so that all that has landed is relayed before the end.
      const bool closed = !kAcrossTeams || finished(Role::kGateway);
      if constexpr (kAcrossTeams) {
        forOtherTeams(call_.peers, [&](int team) { Gateway(call_, team).tend(stepsUsed()); });
        if (relays) relayProgress(call_);
      }
      warpFor(spec::kTeamSize + (relays ? spec::kRanks : spec::kTeamSize), [&](int index) {
        const Side side = index < spec::kTeamSize ? kConsumed : kProduced;
        const int seat = (firstSeat + index - (side == kProduced ? spec::kTeamSize : 0)) % spec::kRanks;
        const int64_t steps = lesser<int64_t>(progressOf(call_, side, hw::block(), seat), kFinished);
        uint32_t* heard = &lane().heard[side][seat];
        if (steps > hw::observe(heard)) hw::announce(heard, static_cast<uint32_t>(steps));
      });
      if (!finished(Role::kProducersHerald)) return false;
      // A transport that runs on the GPU may still need the SMs.
      if constexpr (!kAcrossTeams) hw::letNextKernelLaunch();
      return closed && finished(Role::kConsumersHerald);
    });
  }

  const PipeCall& call_;
  const Crew& crew_;
};

}  // namespace laneway::ht
