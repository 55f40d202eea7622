// Waiting in high throughput, where a peer that is late may itself be waiting for the one to blame.
//
// So a rank that has waited for half of the timeout tells the others that it is stalled, and is not suspected.
#pragma once

#include "jit_templates/group/call.cuh"
#include "jit_templates/group/wait.cuh"

namespace laneway::ht {

// For one thread of each lane, in place of `beginCall`. It counts the call among all of the rank's, and in this
// lane's word of those at offset `calls` in the window, which gives `number`. Its loads are all in flight at once.
inline bool beginCountedCall(const Peers& peers, Operation operation, uint64_t calls, uint32_t& number) {
  uint32_t* word = ownWords<uint32_t>(peers, calls) + Lane::number();
  const uint32_t before = hw::peek(word);
  if (Lane::number() == 0) hw::add(reinterpret_cast<int32_t*>(&peers.state->call), 1);
  const bool healthy = beginCall(peers, operation);
  number = *word = before + 1;
  return healthy;
}

// Another team finds the word at this rank's relay. Only changes go there; see kRailMessages.
inline LANEWAY_APART void tellStalled(const Peers& peers, bool stalled) {
  const uint32_t word = stalled ? 1 : 0;
  const uint64_t offset = WindowHead{spec::kRanks}.stalled(ownSeat(peers));
  const bool changed = kAcrossTeams && hw::exchange(&peers.state->stalled, word) != word;
  LANEWAY_ROLLED
  for (int seat = 0; seat < spec::kRanks; ++seat) {
    if (isTeammate(peers, seat) || (changed && relaysFor(peers, seat))) postWord(peers, seat, offset, word);
  }
}

inline bool isStalled(const Peers& peers, int seat) {
  const int place = isTeammate(peers, seat) ? ownPlace(peers) : placeOf(seat);
  return hw::loadFlag(wordsOn(peers, place, WindowHead{spec::kRanks}.stalled(seat))) == 1;
}

// Waits under the group's timeout. If this returns false, the caller must see to it that the group has failed.
template <bool kHeeds = true, class Ready>
bool await(const Peers& peers, Ready ready) {
  bool stalled = false;
  while (!pollFor<kHeeds>(peers, peers.timeoutNs / 2, ready)) {
    if (stalled || hasFailed(peers)) return false;
    stalled = true;
    tellStalled(peers, true);
  }
  if (stalled) tellStalled(peers, false);
  return true;
}

// The progress of a rank that has not begun the call.
constexpr int64_t kAbsent = -1;

// The rank to blame for a timeout, or -1: the one that is furthest behind by `progress(seat, lane)`, among those that
// are not stalled if there are any. A relay goes before those behind it, whose flags it may have held up. Unless it is
// stalled itself they count as stalled, since their word does not reach a dead relay.
template <class Progress>
int suspect(const Peers& peers, Progress progress) {
  constexpr int64_t kExcuse = int64_t{1} << 48;
  int slowest = -1;
  int64_t lowest = 2 * kExcuse;
  LANEWAY_ROLLED
  for (int seat = 0; seat < spec::kRanks; ++seat) {
    if (seat == ownSeat(peers)) continue;
    const bool unheard = isBehindRelay(peers, seat) && !isStalled(peers, relayOf(peers, seat));
    const int64_t excuse = (unheard || isStalled(peers, seat) ? kExcuse : 0) + (isTeammate(peers, seat) ? 0 : 1);
    LANEWAY_ROLLED
    for (int lane = 0; lane < Lane::kCount; ++lane) {
      const int64_t standing = 2 * progress(seat, lane) + excuse;
      if (standing >= lowest) continue;
      lowest = standing;
      slowest = rankAt(peers, seat);
    }
  }
  return slowest;
}

}  // namespace laneway::ht
