// The compiled programs of a group's kernels. Compiling needs no GPU.
#pragma once

#include <atomic>
#include <filesystem>
#include <future>
#include <map>

#include "engine/core/group_plan.h"

namespace laneway {

class Cubins {
 public:
  // Starts to take every program from the cache, or to compile it into the cache, all at once.
  Cubins(const GroupPlan& plan, const std::filesystem::path& cache);

  // Whether every program is ready, or has failed, within that time.
  bool readyWithin(Duration timeout) const;
  // Returns how many programs were not in the cache.
  int awaitAll() const;
  bool allIn(const std::filesystem::path& cache) const;

  // Loads every kernel of the plan, in its order. Any later, that would use up a peer's timeout or deadlock on its
  // spinning kernel.
  std::vector<Kernel> load() const;

 private:
  const GroupPlan& plan_;
  std::atomic<int> compiled_ = 0;
  std::map<std::string, std::shared_future<std::string>> byKey_;  // last, so that its threads end first
};

}  // namespace laneway
