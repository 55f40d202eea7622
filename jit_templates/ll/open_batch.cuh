// The puts of one call to one peer, which all lanes make. Signalling lane by lane would take more messages than the
// rows do. So the last lane sends two words: how much this rank has ever added to the signal, and a flag. Both name the
// call, so they may overtake the puts and each other. Calls take turns on kCallBanks signals.
#pragma once

#include "jit_templates/group/channel.cuh"

namespace laneway::ll {

class OpenBatch {
 public:
  OpenBatch(const Peers& peers, const BatchWords& words, uint32_t call, int seat)
      : peers_(peers), words_(words), channel_(peers, seat), call_(call), seat_(seat) {}

  void put(void* window, const Parcel& parcel) const {
    if constexpr (!spec::kOrdered) hw::add(sent(), 1);
    channel_.put(window, parcel, bank());
  }

  // Follows the last put of all lanes.
  void close(uint64_t flag) const {
    const uint64_t own = sizeof(uint64_t) * indexOf(ownSeat(peers_));
    constexpr uint32_t kOwnSignals = spec::kOrdered ? 1 : 0;
    channel_.send(kOwnSignals + 2, [&](const SendQueue& queue) {
      const uint32_t total = hw::add(sent(), kOwnSignals) + kOwnSignals - kCallBeforeFirst;
      if constexpr (spec::kOrdered) queue.signalAfterPuts(bank());
      queue.putWord(words_.totals + own, flagValue(call_, total));
      queue.putWord(words_.flags + own, flag);
    });
    channel_.reopen();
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

}  // namespace laneway::ll
