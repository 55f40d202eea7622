#include "engine/cubins.h"

#include "runtime/kernel_cache.h"

namespace laneway {

Cubins::Cubins(const KernelSpec& spec, int architecture, const std::filesystem::path& cache)
    : spec_(spec), architecture_(architecture) {
  const auto start = [&](Operation operation, Pass pass = kForward) {
    const Program program = programFor(spec, operation, architecture, pass);
    const auto [entry, isNew] = byKey_.try_emplace(cacheKey(program));
    if (!isNew) return;
    entry->second = std::async(std::launch::async, [this, cache, program, key = entry->first] {
      return cached(cache, key, [&] {
        ++compiled_;
        return compile(program);
      });
    });
  };
  for (const Pass pass : {kForward, kBackward}) {
    start(Operation::kDispatch, pass);
    start(Operation::kCombine, pass);
  }
  if (!spec.lowLatency) start(Operation::kRoute);
  if (spec.masks) start(Operation::kMask);
}

const std::string& Cubins::await(Operation operation, Pass pass) const {
  return byKey_.at(cacheKey(programFor(spec_, operation, architecture_, pass))).get();
}

bool Cubins::readyWithin(Duration timeout) const {
  const Deadline deadline(timeout);
  return std::ranges::all_of(
      byKey_, [&](const auto& entry) { return entry.second.wait_for(deadline.left()) == std::future_status::ready; });
}

int Cubins::awaitAll() const {
  for (const auto& [key, cubin] : byKey_) static_cast<void>(cubin.get());
  return compiled_;
}

bool Cubins::allIn(const std::filesystem::path& cache) const {
  return std::ranges::all_of(byKey_, [&](const auto& entry) { return isCached(cache, entry.first); });
}

}  // namespace laneway
