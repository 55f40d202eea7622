// The part of a lane that crosses to the other teams. With each it has a link: a ring of records in both directions.
//
// A ring is kChunks chunks of steps. Every step of a chunk adds 1 to that chunk's signal, with its put if it has one.
// So a full count says that the chunk has landed, in whatever order, and the receiver needs to know no routing. It
// gives a credit for each chunk that has landed and been used, and only then is the chunk's signal used again. A lane
// ends with all credits in hand, so the next call finds the rings empty.
#pragma once

#include "jit_templates/ht/lane.cuh"

namespace laneway::ht {

// One record to send. The offsets are in the group's window.
struct Parcel {
  uint64_t to;
  uint64_t from;
  uint32_t bytes;  // 0 if the step has nothing for that team
};

inline uint32_t chunkSteps(const PipeCall& call) { return call.networkRing.depth / kChunks; }

// A combine sums its own team's tokens this many steps after those of the others, while their sums are on the way.
inline uint32_t lagOf(const PipeCall& call) {
  return kAcrossTeams && lane().operation == Operation::kCombine ? 2 * chunkSteps(call) : 0;
}

// Each thread waits on its own in these two. They return false if the group has failed.
inline bool awaitLanded(const PipeCall& call, int team, uint32_t step) {
  return awaitWord(call, &lane().links[team].landed, step + 1);
}
// Waits until the record whose place in the ring `step` takes has reached the team and been used there.
inline bool awaitCredit(const PipeCall& call, int team, uint32_t step) {
  const uint32_t depth = call.networkRing.depth;
  return step < depth || awaitWord(call, &lane().links[team].freed, step - depth + 1);
}

// One thread's view of a link.
class Gateway {
 public:
  Gateway(const PipeCall& call, int team)
      : call_(call), link_(call.peers, team), team_(team), state_(lane().links[team]), chunkSteps_(chunkSteps(call)) {}

  uint32_t stepsOut() const { return stepsOf(dispatches() ? ownTeam(call_.peers) : team_); }

  void put(uint32_t step, const Parcel& parcel) const {
    link_.put(parcel.to, parcel.from, parcel.bytes, signalOf(step / chunkSteps_));
  }
  void skip(uint32_t chunk, uint32_t steps) const { link_.raise(signalOf(chunk), steps); }

  // Takes note of what has come, and gives credits for the steps before `used`.
  void tend(uint32_t used) const {
    if (hw::observe(&state_.closed) != 0) return;
    const uint32_t stepsIn = stepsOf(dispatches() ? team_ : ownTeam(call_.peers));
    const uint32_t landed = hearChunks(divideUp(stepsIn, chunkSteps_));
    const uint32_t free = used >= stepsIn ? landed : lesser(landed, used / chunkSteps_);
    if (free > state_.credited) link_.raise(creditSignal(), free - state_.credited);
    state_.credited = greater(state_.credited, free);
    const uint32_t credits = hearCredits();
    if (credits * chunkSteps_ < stepsOut() || state_.credited * chunkSteps_ < stepsIn) return;
    countOf(kChunks) += credits;
    hw::announce(&state_.closed, 1);
  }

 private:
  static bool dispatches() { return lane().operation == Operation::kDispatch; }
  uint32_t stepsOf(int team) const {
    return stepsFor(call_.tiling, boundedBatch(call_.map, call_.map.batches[railSeat(call_.peers, team)]));
  }
  int signalOf(uint32_t chunk) const { return call_.layout.firstSignal + static_cast<int>(chunk % kChunks); }
  int creditSignal() const { return call_.layout.firstSignal + static_cast<int>(kChunks); }

  // Signals start at 0, and these counts at kCallBeforeFirst.
  uint32_t& countOf(uint32_t signal) const {
    auto* counts = reinterpret_cast<uint32_t*>(call_.peers.localWindow + call_.layout.signalCounts);
    return counts[(hw::block() * kTeams + team_) * kPipeSignals + signal];
  }

  // Returns how many of the call's `chunks` have landed.
  uint32_t hearChunks(uint32_t chunks) const {
    uint32_t chunk = hw::observe(&state_.landed) / chunkSteps_;
    for (; chunk < chunks; ++chunk) {
      uint32_t& count = countOf(chunk % kChunks);
      if (!hasReached(link_.signal(signalOf(chunk)), count - kCallBeforeFirst + chunkSteps_)) break;
      count += chunkSteps_;
      hw::announce(&state_.landed, (chunk + 1) * chunkSteps_);
    }
    return chunk;
  }

  uint32_t hearCredits() const {
    const uint32_t credits = (link_.signal(creditSignal()) + kCallBeforeFirst - countOf(kChunks)) % (1U << kSignalBits);
    if (credits * chunkSteps_ > hw::observe(&state_.freed)) hw::announce(&state_.freed, credits * chunkSteps_);
    return credits;
  }

  const PipeCall& call_;
  Link link_;
  int team_;
  LinkState& state_;
  uint32_t chunkSteps_;
};

// Collective over a warp. Sends one chunk to every other team that has it. `parcelOf(team, step)` gives the records.
template <class ParcelOf>
void sendChunk(const PipeCall& call, uint32_t chunk, ParcelOf parcelOf) {
  const uint32_t steps = chunkSteps(call);
  warpFor(static_cast<int>(steps) * (kTeams - 1), [&](int index) {
    const int team = nthTeam(call.peers, index / static_cast<int>(steps));
    const Gateway gateway(call, team);
    const uint32_t end = gateway.stepsOut();
    const auto parcelAt = [&](uint32_t step) { return step < end ? parcelOf(team, step) : Parcel{}; };
    const uint32_t first = chunk * steps;
    const uint32_t step = first + index % steps;
    if (const Parcel parcel = parcelAt(step); parcel.bytes != 0) gateway.put(step, parcel);
    if (step != first || first >= end) return;
    uint32_t skipped = 0;
    LANEWAY_ROLLED
    for (uint32_t other = first; other < first + steps; ++other) skipped += parcelAt(other).bytes == 0 ? 1 : 0;
    if (skipped != 0) gateway.skip(chunk, skipped);
  });
}

// In a dispatch, tells each teammate how far the homes on this rail have come. Each thread works on its own.
inline void relayProgress(const PipeCall& call) {
  warpFor(spec::kRanks, [&](int seat) {
    const uint32_t landed = hw::observe(&lane().links[teamOf(seat)].landed);
    if (landed == lane().relayed[seat]) return;
    lane().relayed[seat] = landed;
    const int home = railSeat(call.peers, teamOf(seat));
    hw::postFlag(flagIn(lane().windows[placeOf(seat)], call.layout, kProduced, hw::block(), home),
                 flagValue(lane().call, landed));
  });
}

}  // namespace laneway::ht
