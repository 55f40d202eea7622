// A lane's channel to the same lane on its rail in another team. It carries numbered batches of puts, for routing,
// dispatch and combine alike, and the receiver takes them in order.
//
// Where the backend orders its puts, a batch has one fence, one doorbell and one signal, which counts the batches. On
// EFA the batches take turns on two signals, which count their puts. A batch then waits until the one before last has
// been taken, so two signals are enough for a ring of any depth.
#pragma once

#include "jit_templates/group/channel.cuh"
#include "jit_templates/ht/parameters.h"

namespace laneway::ht {

class Rail {
 public:
  // `words` is the offset in the window of RailWords[lane][team].
  Rail(const Peers& peers, uint64_t words, int team)
      : channel_(peers, railSeat(peers, team)),
        window_(peers.window),
        own_(ownWords<RailWords>(peers, words)[Lane::number() * kTeams + team]),
        far_(words + sizeof(RailWords) * (Lane::number() * kTeams + ownTeam(peers))) {}

  // The next batch must wait for this.
  bool hasRoom() const {
    const uint32_t beforeLast = own_.sent - 1;
    return spec::kOrdered || progressIn(beforeLast, hw::loadFlag(&own_.receipts[beforeLast % 2])) >= 0;
  }

  // Sends `parcelAt(0)` to `parcelAt(count - 1)` from the group's window, as one batch unless `count` is 0. It is
  // collective over the warp if a job has several sharers.
  template <class ParcelAt>
  void send(int count, Sharer sharer, ParcelAt parcelAt) const {
    const uint32_t batch = own_.sent + 1;
    if constexpr (spec::kOrdered) hw::releaseToNetwork();
    sharer.deal(count, [&](int index) {
      const Parcel parcel = parcelAt(index);
      if (parcel.bytes == 0) return;
      spec::kOrdered ? channel_.queuePut(parcel) : channel_.put(window_, parcel, static_cast<int>(batch % 2));
    });
    if (sharer.threads > 1) hw::syncWarp();
    if (count == 0 || !sharer.leads()) return;
    own_.sent = batch;
    if constexpr (spec::kOrdered) return channel_.signalAfterPuts(0);
    uint32_t& puts = own_.puts[batch % 2];
    Sharer::alone().deal(count, [&](int index) { puts += parcelAt(index).bytes != 0 ? 1 : 0; });
    putFar(&own_.totals[batch % 2], flagValue(batch, puts - kCallBeforeFirst));
  }

  // Whether the first batch that has not been taken has landed.
  bool hasLanded() const {
    const uint32_t batch = own_.taken + 1;
    if constexpr (spec::kOrdered) return channel_.hasReached(0, batch - kCallBeforeFirst);
    const uint64_t total = hw::loadFlag(&own_.totals[batch % 2]);
    return total >> 32 == batch && channel_.hasReached(static_cast<int>(batch % 2), static_cast<uint32_t>(total));
  }
  // For one thread, once no other asks `hasLanded` of that batch.
  void take() const {
    const uint32_t batch = ++own_.taken;
    if constexpr (!spec::kOrdered) putFar(&own_.receipts[batch % 2], flagValue(batch, 0));
  }

  void putWord(uint64_t to, uint64_t value) const { channel_.putWord(to, value); }

 private:
  // Stores the other end's word that lies where this one does here.
  void putFar(const uint64_t* word, uint64_t value) const {
    putWord(far_ + (reinterpret_cast<const char*>(word) - reinterpret_cast<const char*>(&own_)), value);
  }

  Channel channel_;
  void* window_;
  RailWords& own_;
  uint64_t far_;
};

}  // namespace laneway::ht
