// All that a rank sends to one rank of another team.
//
// A receiver learns that a batch of puts has landed from the count of a signal. Where the backend orders its puts, one
// signal follows the batch. On EFA each put has its own, in any order, and a word tells the count that the batch ends
// at. See ht/rail.cuh and ll/open_batch.cuh.
#pragma once

#include "jit_templates/group/teams.cuh"
#include "jit_templates/hw/gin.cuh"

namespace laneway {

// Bytes for one put, by their offsets in a window. Without bytes it is not sent.
struct Parcel {
  uint64_t to;
  uint64_t from;
  uint32_t bytes;
};

// One thread's end of a channel, whose signals are numbered from 0.
//
// With links between all pairs of ranks, the lanes share one channel to each peer. With links only along rails each
// lane has its own. Either way a rank's incoming channels are dealt over GIN's contexts, and have their signals there.
class Channel {
 public:
  Channel(const Peers& peers, int seat) : peers_(peers), seat_(seat), out_(wayOf(peers, ownSeat(peers), seat)) {}

  void put(void* window, const Parcel& parcel, int signal) const {
    hw::put(peers_, out_.context, seat_, window, parcel.to, parcel.from, parcel.bytes, out_.firstSignal + signal);
  }
  void queuePut(const Parcel& parcel) const {
    hw::queuePut(peers_, out_.context, seat_, parcel.to, parcel.from, parcel.bytes);
  }
  void signalAfterPuts(int signal) const {
    hw::signalAfterPuts(peers_, out_.context, seat_, out_.firstSignal + signal);
  }
  void putWord(uint64_t to, uint64_t value) const { hw::putWord(peers_, out_.context, seat_, to, value); }

  // Whether what the other end has added to a signal has reached a count, modulo 2^kSignalBits.
  bool hasReached(int signal, uint32_t wanted) const {
    const Way in = wayOf(peers_, seat_, ownSeat(peers_));
    const uint32_t count = hw::readSignal(peers_, in.context, in.firstSignal + signal);
    return static_cast<int32_t>((count - wanted) << (32 - kSignalBits)) >= 0;
  }

 private:
  struct Way {
    int context;
    int firstSignal;
  };

  // The receiver's own team takes no signals.
  static Way wayOf(const Peers& peers, int sender, int receiver) {
    const int team = teamOf(sender) - (sender > receiver ? 1 : 0);
    if constexpr (spec::kAllPairs) {
      const int number = seatAt(team, placeOf(sender));
      return {(number + receiver) % peers.contexts, number / peers.contexts * static_cast<int>(kCallBanks)};
    }
    const int turn = Lane::number() / peers.contexts;
    return {Lane::number() % peers.contexts, (turn * (kTeams - 1) + team) * railSignals(spec::kOrdered)};
  }

  const Peers& peers_;
  int seat_;
  Way out_;
};

// Stores a word in any rank's part of the group's window. It announces no other data.
inline void postWord(const Peers& peers, int seat, uint64_t offset, uint64_t value) {
  if (isTeammate(peers, seat)) {
    hw::postCredit(wordsOn(peers, placeOf(seat), offset), value);
  } else if constexpr (kAcrossTeams) {
    Channel(peers, seat).putWord(offset, value);
  }
}

// Waits until the sources of all puts so far may be overwritten. Returns false after `limitNs`, or once `givesUp()`.
// Contexts take turns, so that one with a dead peer holds up no other.
template <class GivesUp>
bool flushAll(const Peers& peers, uint64_t limitNs, GivesUp givesUp) {
  const uint64_t start = hw::nanoseconds();
  int done = 0;
  while (done < peers.contexts) {
    for (int context = done; context < peers.contexts; ++context) {
      if (hw::flush(peers, context) && context == done) ++done;
    }
    if (done < peers.contexts && (hw::nanoseconds() - start > limitNs || givesUp())) return false;
  }
  return true;
}
inline LANEWAY_APART bool flushAll(const Peers& peers, uint64_t limitNs) {
  return flushAll(peers, limitNs, [] { return false; });
}

}  // namespace laneway
