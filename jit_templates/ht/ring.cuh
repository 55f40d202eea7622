// A worker's side of the rings. All calls but the first two are collective over the warp, and a wait returns false if
// the group has failed.
#pragma once

#include "jit_templates/ht/pipe.cuh"

namespace laneway::ht {

// The offset in a window of a record of `step` in this lane's ring for a team.
inline uint64_t recordAt(const Rings& rings, const Ring& ring, int team, uint32_t step, uint32_t term = 0) {
  const uint32_t index = (step - ring.byDepth.divide(step) * ring.depth) * ring.recordsPerStep + term;
  return rings.offset + (team * Lane::kCount + Lane::number()) * rings.laneBytes + index * ring.recordBytes;
}

// Where a record of `step` lies in the ring of `home`, which in another team is at its relay.
inline char* recordOf(const PipeCall& call, const Ring& ring, int home, uint32_t step, uint32_t term = 0) {
  return pipe().windows[placeOf(home)] + recordAt(call.layout.rings, ring, teamOf(home), step, term);
}

// These say that the warp has written, or only read, all of its records before `step`.
inline void writtenUpTo(uint32_t step) {
  hw::syncWarp();
  if (leadsWarp()) hw::announce(&pipe().positions[Lane::warp()], step);
}
inline void readUpTo(uint32_t step) {
  hw::syncWarp();
  if (leadsWarp()) hw::announceCredit(&pipe().positions[Lane::warp()], step);
}

// Waits until every teammate has finished that many steps on one side.
inline bool awaitTeam(const PipeCall& call, Side side, uint32_t steps) {
  const uint32_t* heard = &pipe().heard[side][seatAt(ownTeam(call.peers), 0)];
  bool came = true;
  warpFor(spec::kTeamSize, [&](int place) { came = came && awaitWord(call, heard + place, steps); });
  return warpAll(came);
}

// Waits until `seat` has produced `step`. The greetings have been heard then.
inline bool awaitProduced(const PipeCall& call, int seat, uint32_t step) {
  return warpAll(awaitWord(call, &pipe().heard[kProduced][seat], step + 1));
}

// For each thread on its own. Waits until the record that `step` overwrites has reached a team and been used there.
inline bool awaitCredit(const PipeCall& call, int team, uint32_t step) {
  const uint32_t depth = call.networkRing.depth;
  return step < depth || awaitWord(call, &pipe().channels[team].freed, step - depth + 1);
}

// These wait until the record that `step` overwrites is done with. In a ring that many ranks fill, its one reader
// consumes no step before all have produced it. Here each thread may name another home and step.
inline bool awaitRoomOn(const PipeCall& call, int home, uint32_t step) {
  const uint32_t* consumed = &pipe().heard[kConsumed][relayOf(call.peers, home)];
  const bool first = step < call.ring.depth;
  return warpAll(awaitWord(call, first ? &pipe().entered : consumed, first ? 1 : step - call.ring.depth + 1));
}
// Readers of this rank's own ring pass over the steps that they do not need, even those that are still being written.
inline bool awaitOwnRoom(const PipeCall& call, const Ring& ring, uint32_t step) {
  if (step < ring.depth) return warpAll(awaitWord(call, &pipe().entered, 1));
  bool credited = true;
  forOtherTeams(call.peers, [&](int team) { credited = credited && awaitCredit(call, team, step); });
  return (!kAcrossTeams || warpAll(credited)) && awaitTeam(call, kConsumed, step - ring.depth + 1) &&
         awaitProduced(call, ownSeat(call.peers), step - ring.depth);
}

}  // namespace laneway::ht
