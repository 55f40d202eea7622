// Low latency's messages to the ranks of other teams.
//
// Lanes do not signal across the network one by one, which would take more messages than the rows do. Each put adds 1
// to the receiver's signal for its sender and bank. The last lane to finish then sends two words: how many puts it has
// ever sent to that signal, and the flag. Both name the call, so they may overtake the puts and each other.
#pragma once

#include "jit_templates/group/wait.cuh"
#include "jit_templates/ll/parameters.h"

namespace laneway::ll {

inline bool isTeammateRank(const Peers& peers, int rank) { return isTeammate(peers, seatOf(peers, rank)); }

// Stores a word in any rank's part of the group's window. It announces no other data.
inline void postWord(const Peers& peers, int rank, uint64_t offset, uint64_t value) {
  const int seat = seatOf(peers, rank);
  if (isTeammate(peers, seat)) {
    hw::postFlag(reinterpret_cast<uint64_t*>(hw::peerWindow(peers, placeOf(seat)) + offset), value);
  } else if constexpr (kAcrossTeams) {
    hw::putWord(peers, pairContext(peers, seat), seat, offset, value);
  }
}

// One thread's view of the messages of one call between this rank and one in another team.
class Post {
 public:
  Post(const Common& common, uint32_t call, int rank)
      : common_(common),
        peers_(common.peers),
        call_(call),
        seat_(seatOf(peers_, rank)),
        context_(pairContext(peers_, seat_)) {}

  // The offsets are in the inbox's window.
  void put(uint64_t to, uint64_t from, uint32_t bytes) const {
    hw::add(sent(), 1);
    hw::put(peers_, context_, seat_, common_.inbox.window, to, from, bytes, indexOf(ownSeat(peers_)));
  }

  // Follows the last put of all lanes.
  void close(uint64_t flag) const {
    const uint64_t own = sizeof(uint64_t) * indexOf(ownSeat(peers_));
    const uint32_t total = static_cast<uint32_t>(hw::add(sent(), 0)) - kCallBeforeFirst;
    hw::putWord(peers_, context_, seat_, common_.control.totals + own, flagValue(call_, total));
    hw::putWord(peers_, context_, seat_, common_.control.heads + own, flag);
  }

  // The rank's flag. It speaks of another call until all its puts have landed.
  uint64_t flag() const {
    const uint64_t total = wordFrom(common_.control.totals);
    const bool landed = total >> 32 == call_ &&
                        hasReached(hw::readSignal(peers_, context_, indexOf(seat_)), static_cast<uint32_t>(total));
    return landed ? wordFrom(common_.control.heads) : flagValue(call_ - 1, 0);
  }

 private:
  int indexOf(int seat) const { return static_cast<int>(call_ % 2) * spec::kRanks + seat; }
  int32_t* sent() const {
    return reinterpret_cast<int32_t*>(peers_.localWindow + common_.control.sent) + indexOf(seat_);
  }
  uint64_t wordFrom(uint64_t words) const {
    return hw::loadFlag(reinterpret_cast<const uint64_t*>(peers_.localWindow + words) + indexOf(seat_));
  }

  const Common& common_;
  const Peers& peers_;
  uint32_t call_;
  int seat_;
  int context_;
};

}  // namespace laneway::ll
