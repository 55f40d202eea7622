// The first and the last step of every lane of a collective kernel.
//
// A word of the rank's state holds the sum of a ticket for each running lane. That shows when two calls of a group run
// at once, and lets a lane of a failed call wait until no other can write the outputs.
#pragma once

#include "jit_templates/group/incidents.cuh"

namespace laneway {

// A ticket is the launch's number above a count of one.
constexpr int kRunningLanesBits = 12;
constexpr uint64_t kOneEndedLane = uint64_t{1} << kEndedLanesShift;
inline uint64_t ticket() { return (uint64_t{hw::launch()} << kRunningLanesBits | 1) % kOneEndedLane; }
constexpr uint64_t runningLanes(uint64_t word) { return word % (1 << kRunningLanesBits); }

inline bool runsAlone(uint64_t word) { return (word - runningLanes(word) * ticket()) % kOneEndedLane == 0; }

// For one thread of each lane of an early kernel, before `beginCall`. It then sees all that earlier calls have done.
inline void awaitEarlierCalls(const Peers& peers) {
  pollAtMost(deadlineOf(peers), [&] { return runsAlone(hw::loadFlag(&peers.state->lanes)); });
}

// For one thread of each lane. Returns false if the group has failed.
inline bool beginCall(const Peers& peers, Operation operation) {
  const uint64_t before = hw::add(&peers.state->lanes, ticket());
  const bool failed = hasFailed(peers);
  if (runsAlone(before)) return !failed;
  failGroup(peers, {IncidentKind::kOverlap, operation});
  return false;
}

// Whether this lane is to clear the outputs. If so, all lanes that may write them have ended. Those that start later
// find the group failed.
inline LANEWAY_APART bool takesClearing(const Peers& peers) {
  constexpr uint64_t kPatienceNs = 5'000'000'000;
  reportLateTile(peers);
  const uint32_t own = hw::launch() | 1U << 31;
  const bool takes = hw::exchangeInOrder(&peers.state->clearing, own) != own;
  hw::tallyInOrder(&peers.state->lanes, kOneEndedLane - ticket());
  if (takes) pollAtMost(kPatienceNs, [&] { return runningLanes(hw::loadFlag(&peers.state->lanes)) == 0; });
  return takes;
}

// Collective over one warp of each lane, once the lane has synchronized after all its work. If any lane has not
// `succeeded`, one calls `clear`, which is collective over the warp and writes what a failed call leaves in the
// outputs.
template <class Clear>
void endCall(const Peers& peers, bool succeeded, Clear clear) {
  if (succeeded) {
    if (leadsWarp()) hw::tallyInOrder(&peers.state->lanes, kOneEndedLane - ticket());
    return;
  }
  if (warpAll(!leadsWarp() || !takesClearing(peers))) return;
  clear();
  hw::syncWarp();
  if (leadsWarp()) hw::exchangeInOrder(&peers.state->clearing, 0);
}

// Collective over the warp. `to` may be null.
template <class Word>
void fillWords(Word* to, int64_t count, Word value) {
  LANEWAY_ROLLED
  for (int64_t at = hw::thread(); to != nullptr && at < count; at += hw::kWarpWidth) to[at] = value;
}

// Collective over the warp. The bytes are NaN in every format that has one, from E4M3 to FP32.
inline LANEWAY_APART void fillWithNan(void* to, int64_t bytes) {
  if ((reinterpret_cast<uintptr_t>(to) | bytes) % kVectorBytes != 0)
    return fillWords(static_cast<char*>(to), bytes, '\xFF');
  fillWords(static_cast<hw::Vector*>(to), bytes / kVectorBytes, hw::Vector{{~0U, ~0U, ~0U, ~0U}});
}

}  // namespace laneway
