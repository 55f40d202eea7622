// The host's ways to wait with a deadline.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <thread>

namespace laneway {

using Duration = std::chrono::nanoseconds;

inline double secondsIn(Duration duration) { return std::chrono::duration<double>(duration).count(); }

class Deadline {
 public:
  explicit Deadline(Duration timeout) : end_(std::chrono::steady_clock::now() + timeout) {}

  Duration left() const { return std::max<Duration>(end_ - std::chrono::steady_clock::now(), {}); }

  // Polls until `ready()` holds and returns true. The last poll follows the deadline.
  template <class Ready>
  bool pollFor(const Ready& ready) const {
    constexpr std::chrono::microseconds kLongestPause(500);
    for (std::chrono::microseconds pause(10);; pause = std::min(2 * pause, kLongestPause)) {
      const bool last = left() == Duration::zero();
      if (ready()) return true;
      if (last) return false;
      std::this_thread::sleep_for(pause);
    }
  }

  // Runs a call that has no deadline of its own on another thread, in this one's context, and passes on what it
  // throws. If this returns false the call goes on, so `work` must own all that it touches.
  bool runs(std::function<void()> work) const;

 private:
  std::chrono::steady_clock::time_point end_;
};

}  // namespace laneway
