// The ranks of one group that are threads of this process on one GPU.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>

namespace laneway {

// Freeing memory waits for the whole GPU and can hold up a roommate's launch, while a kernel spins for that launch.
// So roommates meet before and after they free. A rank with a GPU or a process of its own never waits here.
class Roommates {
 public:
  // `group` is the same number on all ranks of one group and on no other.
  static std::shared_ptr<Roommates> join(uint64_t group, int device, int rank);

  int count() const;

  // The two halves of a meeting, for a caller that polls.
  size_t arrive();
  bool allArrived(size_t turn) const;

  // Waits for the others, by default only briefly: one thread may be destroying the ranks in turn.
  void meet(std::chrono::nanoseconds patience = std::chrono::seconds(5));

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::set<int> ranks_;
  size_t arrivals_ = 0;
  bool gaveUp_ = false;
};

}  // namespace laneway
