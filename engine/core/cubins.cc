#include "engine/core/cubins.h"

#include "runtime/kernel_cache.h"

namespace laneway {

Cubins::Cubins(const GroupPlan& plan, const std::filesystem::path& cache) : plan_(plan) {
  for (const KernelSpec& kernel : plan.kernels) {
    const auto [entry, isNew] = byKey_.try_emplace(cacheKey(kernel.program));
    if (!isNew) continue;
    entry->second = std::async(std::launch::async, [this, cache, program = kernel.program, key = entry->first] {
      return cached(cache, key, [&] {
        ++compiled_;
        return compile(program);
      });
    });
  }
}

std::vector<Kernel> Cubins::load() const {
  std::vector<Kernel> loaded;
  loaded.reserve(plan_.kernels.size());
  for (const auto& [program, entry, blocks, warps] : plan_.kernels) {
    const Module module(byKey_.at(cacheKey(program)).get());
    loaded.push_back(module.load(entry, blocks, warps * kThreadsPerWarp, plan_.config.device.sharedBytes));
  }
  return loaded;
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
