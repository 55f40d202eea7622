// The one way to wait for a peer.
#pragma once

#include "jit_templates/group/incidents.cuh"

namespace laneway {

constexpr uint64_t kNoLimit = ~uint64_t{0};

// Polls until `ready()` holds and returns true. Returns false once the group has failed, or after `limitNs`.
// A wait need not heed the notices if another thread of the kernel is sure to be doing so.
template <bool kHeeds = !spec::kMasks, class Ready>
bool pollFor(const Peers& peers, uint64_t limitNs, Ready ready) {
  return pollUntil(ready, [&](uint64_t now, uint64_t waitedNs) {
    if constexpr (kHeeds) heedNoticesNowAndThen(peers, now, waitedNs);
    return hasFailed(peers) || waitedNs > limitNs;
  });
}

// Adds to the statistics how long one thread waits for one peer. The clock is read inside the poll, since a thread that
// has left its loop still waits for the rest of its warp, and only by the first lane, which stands for all.
class WaitMeter {
 public:
  WaitMeter(const Peers& peers, int peer, int peersLane)
      : total_(&peers.state->waitedNs[peer]), on_(Lane::number() == 0 && peersLane == 0 && peer != peers.rank) {}

  // Takes the result of each poll, and passes it on.
  bool operator()(bool came) {
    if (!on_ || came == (since_ == 0)) return came;
    const uint64_t now = hw::nanoseconds();
    if (came) hw::tally(total_, now - since_);
    since_ = came ? 0 : now;
    return came;
  }
  // The same, but no time counts while `excused()`.
  template <class Excused>
  bool operator()(bool came, Excused excused) {
    (*this)(came || (on_ && excused()));
    return came;
  }

 private:
  uint64_t* total_;
  bool on_;
  uint64_t since_ = 0;
};

}  // namespace laneway
