// The part of a lane that crosses to the other teams. With each it has a channel, and a ring in both directions.
//
// A ring is kChunks chunks of steps. Every step of a chunk adds 1 to that chunk's signal, with its put if it has one.
// So a full count says that the chunk has landed, in whatever order, and the receiver needs to know no routing. It
// gives a credit for each chunk that has landed and been used, and only then is the chunk's signal used again. A lane
// ends with all credits in hand, so the next call finds the rings empty.
//
// Each operation describes its `Cargo`:
//   kMakers                 the side whose workers make the records that leave
//   parcel(team, step)      such a record
//   stepsTo(team), stepsFrom(team)
//   stepsUsed()             of those that have come from every other team
#pragma once

#include "jit_templates/ht/heralds.cuh"

namespace laneway::ht {

inline uint32_t chunkSteps(const PipeCall& call) { return call.networkRing.depth / kChunks; }
inline int chunkSignal(const PipeCall& call, uint32_t chunk) {
  return call.layout.firstSignal + static_cast<int>(chunk % kChunks);
}

// This lane's steps for the batch of the home on this rail in a team.
inline uint32_t stepsOfTeam(const PipeCall& call, int team) {
  return stepsFor(call.tiling, boundedBatch(call.map, call.map.batches[railSeat(call.peers, team)]));
}

// The gateway's work. Collective over the warp.
template <class Cargo>
void sendChunks(const PipeCall& call, const Cargo& cargo) {
  if (!awaitGreetings(call)) return;
  uint32_t most = 0;
  forOtherTeams(call.peers, [&](int team) { most = greater(most, cargo.stepsTo(team)); });
  const uint32_t steps = chunkSteps(call);
  const uint32_t chunks = divideUp(warpMax(most), steps);
  constexpr int kAtOnce = lesser(greater(kTeams - 1, 1), hw::kWarpWidth);
  const Sharer sharer = Sharer::among(kAtOnce);
  for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
    if (awaitWorkers(call, Cargo::kMakers, (chunk + 1) * steps) == 0) return;
    LANEWAY_ROLLED
    for (int index = sharer.job; index < kTeams - 1; index += kAtOnce) {
      const int team = nthTeam(call.peers, index);
      const uint32_t first = chunk * steps;
      const uint32_t end = cargo.stepsTo(team);
      Channel::onRail(call.peers, team).send(chunkSignal(call, chunk), first < end ? steps : 0, sharer, [&](int next) {
        return first + next < end ? cargo.parcel(team, first + next) : Parcel{};
      });
    }
  }
  bool closed = true;
  forOtherTeams(call.peers, [&](int team) { closed = closed && awaitWord(call, &pipe().channels[team].closed, 1); });
  if (warpAll(closed)) writtenUpTo(kFinished);
}

// For one thread of the listener. Takes note of the chunks and credits that have come from a team, and gives credits.
template <class Cargo>
void tendChannel(const PipeCall& call, const Cargo& cargo, int team) {
  ChannelState& state = pipe().channels[team];
  if (hw::observe(&state.closed) != 0) return;
  const Channel channel = Channel::onRail(call.peers, team);
  const uint32_t steps = chunkSteps(call);
  const uint32_t stepsIn = cargo.stepsFrom(team);
  // Signals start at 0, and these counts at kCallBeforeFirst.
  uint32_t* counts =
      ownWords<uint32_t>(call.peers, call.layout.signalCounts) + (Lane::number() * kTeams + team) * kPipeSignals;
  uint32_t landed = hw::observe(&state.landed) / steps;
  for (; landed * steps < stepsIn; ++landed) {
    if (!channel.hasReached(chunkSignal(call, landed), counts[landed % kChunks] - kCallBeforeFirst + steps)) break;
    counts[landed % kChunks] += steps;
    hw::announce(&state.landed, (landed + 1) * steps);
  }

  const int creditSignal = call.layout.firstSignal + static_cast<int>(kChunks);
  const uint32_t used = cargo.stepsUsed();
  const uint32_t free = greater(used >= stepsIn ? landed : lesser(landed, used / steps), state.credited);
  channel.raise(creditSignal, free - state.credited);
  state.credited = free;

  const uint32_t credits = (channel.count(creditSignal) + kCallBeforeFirst - counts[kChunks]) % (1U << kSignalBits);
  if (credits * steps > hw::observe(&state.freed)) hw::announce(&state.freed, credits * steps);
  if (credits * steps < cargo.stepsTo(team) || free * steps < stepsIn) return;
  counts[kChunks] += credits;
  hw::announce(&state.closed, 1);
}

// For each thread of the listener on its own. Tells the teammates how far the records of the homes on this rail have
// come, and hears the same of the other rails.
inline void relayProgress(const PipeCall& call) {
  warpFor(spec::kRanks, [&](int seat) {
    if (isTeammate(call.peers, seat)) return;
    if (const uint32_t landed = hw::observe(&pipe().channels[teamOf(seat)].landed); landed != pipe().relayed[seat]) {
      pipe().relayed[seat] = landed;
      const int home = railSeat(call.peers, teamOf(seat));
      hw::postFlag(flagIn(pipe().windows[placeOf(seat)], call.layout, kProduced, Lane::number(), home),
                   flagValue(pipe().call, landed));
    }
    hear(call, kProduced, seat);
  });
}

}  // namespace laneway::ht
