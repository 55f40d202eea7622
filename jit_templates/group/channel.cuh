// All that a rank sends to one rank of another team, and how the receiver learns that it has landed.
//
// Each put adds 1 to a signal, in any order. So a receiver needs to know the count that a batch of puts ends at. Either
// both ends know it beforehand (`send`), or the sender says it afterwards (`OpenBatch`).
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
// lane has its own, and the lanes are dealt over GIN's contexts.
class Channel {
 public:
  Channel(const Peers& peers, int seat)
      : peers_(peers),
        seat_(seat),
        context_((spec::kAllPairs ? ownSeat(peers) + seat : Lane::number()) % peers.contexts),
        firstSignal_(spec::kAllPairs ? 0 : Lane::number() / peers.contexts * peers.laneSignals) {}
  static Channel onRail(const Peers& peers, int team) { return {peers, railSeat(peers, team)}; }

  // Sends `parcelAt(0)` to `parcelAt(count - 1)` from the group's window, which adds exactly `count` to the signal.
  template <class ParcelAt>
  void send(int signal, int count, Sharer sharer, ParcelAt parcelAt) const {
    sharer.deal(count, [&](int index) {
      if (const Parcel parcel = parcelAt(index); parcel.bytes != 0) put(peers_.window, parcel, signal);
    });
    uint32_t empty = 0;
    Sharer::alone().deal(sharer.leads() ? count : 0, [&](int index) { empty += parcelAt(index).bytes == 0 ? 1 : 0; });
    raise(signal, empty);
  }
  void put(void* window, const Parcel& parcel, int signal) const {
    hw::put(peers_, context_, seat_, window, parcel.to, parcel.from, parcel.bytes, numberOf(signal, ownSeat(peers_)));
  }
  void raise(int signal, uint32_t amount) const {
    if (amount != 0) hw::raise(peers_, context_, seat_, numberOf(signal, ownSeat(peers_)), amount);
  }
  void putWord(uint64_t to, uint64_t value) const { hw::putWord(peers_, context_, seat_, to, value); }

  // What the other end has added to a signal, and whether that has reached a count, all modulo 2^kSignalBits.
  uint32_t count(int signal) const { return hw::readSignal(peers_, context_, numberOf(signal, seat_)); }
  bool hasReached(int signal, uint32_t wanted) const {
    return static_cast<int32_t>((count(signal) - wanted) << (32 - kSignalBits)) >= 0;
  }

 private:
  int numberOf(int signal, int sender) const {
    return firstSignal_ + (spec::kAllPairs ? signal * spec::kRanks + sender : signal * kTeams + teamOf(sender));
  }

  const Peers& peers_;
  int seat_;
  int context_;
  int firstSignal_;
};

// The puts of one call to one peer, which all lanes make and count. Signalling lane by lane would take more messages
// than the rows do. So the last lane sends two words: how many puts this rank has ever sent to the signal, and a flag.
// Both name the call, so they may overtake the puts and each other. Calls take turns on kCallBanks signals.
class OpenBatch {
 public:
  OpenBatch(const Peers& peers, const BatchWords& words, uint32_t call, int seat)
      : peers_(peers), words_(words), channel_(peers, seat), call_(call), seat_(seat) {}

  void put(void* window, const Parcel& parcel) const {
    hw::add(sent(), 1);
    channel_.put(window, parcel, bank());
  }

  // Follows the last put of all lanes.
  void close(uint64_t flag) const {
    const uint64_t own = sizeof(uint64_t) * indexOf(ownSeat(peers_));
    const uint32_t total = static_cast<uint32_t>(hw::add(sent(), 0)) - kCallBeforeFirst;
    channel_.putWord(words_.totals + own, flagValue(call_, total));
    channel_.putWord(words_.flags + own, flag);
  }

  // The peer's flag. It speaks of another call until all of its puts have landed.
  uint64_t flag() const {
    const uint64_t total = wordFrom(words_.totals);
    const bool landed = total >> 32 == call_ && channel_.hasReached(bank(), static_cast<uint32_t>(total));
    return landed ? wordFrom(words_.flags) : flagValue(call_ - 1, 0);
  }

 private:
  int bank() const { return static_cast<int>(call_ % kCallBanks); }
  int indexOf(int seat) const { return bank() * spec::kRanks + seat; }
  int32_t* sent() const { return ownWords<int32_t>(peers_, words_.sent) + indexOf(seat_); }
  uint64_t wordFrom(uint64_t words) const { return hw::loadFlag(ownWords(peers_, words) + indexOf(seat_)); }

  const Peers& peers_;
  const BatchWords& words_;
  Channel channel_;
  uint32_t call_;
  int seat_;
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
