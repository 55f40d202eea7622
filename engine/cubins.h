// The compiled programs of one kernel spec. They need no GPU.
#pragma once

#include <atomic>
#include <filesystem>
#include <future>
#include <map>

#include "engine/kernel_spec.h"

namespace laneway {

class Cubins {
 public:
  // Starts to take every program from the cache, or to compile it into the cache, all at once.
  Cubins(const KernelSpec& spec, int architecture, const std::filesystem::path& cache);

  const std::string& await(Operation operation, Pass pass = kForward) const;

  // Whether every program is ready, or has failed, within that time.
  bool readyWithin(Duration timeout) const;
  // Returns how many programs were not in the cache.
  int awaitAll() const;
  bool allIn(const std::filesystem::path& cache) const;

 private:
  KernelSpec spec_;
  int architecture_;
  std::atomic<int> compiled_ = 0;
  std::map<std::string, std::shared_future<std::string>> byKey_;  // last, so that its threads end first
};

}  // namespace laneway
