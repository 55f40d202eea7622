// The part of a lane that crosses to the other teams. With each it has a channel, and a ring in both directions.
//
// A ring is kChunks chunks of steps. Each chunk is a batch with a put for each step that has a record, so the receiver
// needs to know no routing. It gives a credit for each chunk that has landed and been used. That is a word, which takes
// no atomic, and each chunk of the ring has its own, so they may come in any order. A lane ends with all credits in
// hand, so the next call finds the rings empty.
//
// Each operation describes its `Cargo`:
//   kMakers                 the side whose workers make the records that leave
//   parcel(team, step)      such a record
//   stepsTo(team), stepsFrom(team)
//   stepsUsed()             of those that have come from every other team
#pragma once

#include "jit_templates/ht/heralds.cuh"
#include "jit_templates/ht/rail.cuh"

namespace laneway::ht {

inline uint32_t chunkSteps(const PipeCall& call) { return call.networkRing.depth / kChunks; }
inline Rail railTo(const PipeCall& call, int team) { return {call.peers, call.layout.rails, team}; }

// The offset in a window of the word for a team's credit of a chunk, and what it then holds.
inline uint64_t creditAt(const PipeCall& call, int team, uint32_t chunk) {
  return call.layout.credits + sizeof(uint64_t) * ((Lane::number() * kTeams + team) * kChunks + chunk % kChunks);
}
inline uint64_t creditFor(uint32_t chunk) { return flagValue(pipe().call, chunk); }

// This lane's steps for the batch of the home on this rail in a team.
inline uint32_t stepsOfTeam(const PipeCall& call, int team) {
  return stepsFor(call.tiling, boundedBatch(call.map, call.map.batches[railSeat(call.peers, team)]));
}

// Collective over the warp. Returns false if the group has failed.
inline bool awaitRails(const PipeCall& call) {
  bool came = true;
  forOtherTeams(call.peers,
                [&](int team) { came = came && awaitPeers(call, [&] { return railTo(call, team).hasRoom(); }); });
  return warpAll(came);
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
    if (!spec::kOrdered && !awaitRails(call)) return;
    LANEWAY_ROLLED
    for (int index = sharer.job; index < kTeams - 1; index += kAtOnce) {
      const int team = nthTeam(call.peers, index);
      const uint32_t first = chunk * steps;
      const auto count = static_cast<int>(lesser(steps, greater(cargo.stepsTo(team), first) - first));
      railTo(call, team).send(sharer.hasPart() ? count : 0, sharer, [&](int next) {
        return cargo.parcel(team, first + next);
      });
    }
    hw::syncWarp();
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
  const Rail rail = railTo(call, team);
  const uint32_t steps = chunkSteps(call);
  const uint32_t stepsIn = cargo.stepsFrom(team);
  uint32_t landed = hw::observe(&state.landed) / steps;
  for (; landed * steps < stepsIn && rail.hasLanded(); ++landed) {
    rail.take();
    hw::announce(&state.landed, (landed + 1) * steps);
  }

  const uint32_t used = cargo.stepsUsed();
  const uint32_t free = used >= stepsIn ? landed : lesser(landed, used / steps);
  for (; state.credited < free; ++state.credited)
    rail.putWord(creditAt(call, ownTeam(call.peers), state.credited), creditFor(state.credited));

  uint32_t freed = hw::observe(&state.freed) / steps;
  for (; hw::loadFlag(ownWords(call.peers, creditAt(call, team, freed))) == creditFor(freed); ++freed)
    hw::announce(&state.freed, (freed + 1) * steps);
  if (freed * steps >= cargo.stepsTo(team) && state.credited * steps >= stepsIn) hw::announce(&state.closed, 1);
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
