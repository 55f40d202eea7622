// The one polling loop.
#pragma once

#include "jit_templates/group/threads.cuh"

namespace laneway {

// Polls until `ready()` holds and returns true, or until `givesUp(now, waitedNs)` does and returns false. Each thread
// waits on its own.
template <class Ready, class GivesUp>
bool pollUntil(Ready ready, GivesUp givesUp) {
  uint64_t start = 0;
  bool givenUp = false;
  // One more poll follows the deadline, since the last may be old if the GPU ran another process in between.
  for (uint32_t polls = 1; !ready(); ++polls) {
    if (givenUp) return false;
    hw::pause();
    if (polls % hw::kPollsPerCheck != 0) continue;
    const uint64_t now = hw::nanoseconds();
    if (start == 0) start = now;
    givenUp = givesUp(now, now - start);
  }
  return true;
}

template <class Ready>
bool pollAtMost(uint64_t limitNs, Ready ready) {
  return pollUntil(ready, [&](uint64_t /*now*/, uint64_t waitedNs) { return waitedNs > limitNs; });
}

}  // namespace laneway
