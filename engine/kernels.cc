#include "engine/kernels.h"

#include <atomic>
#include <future>
#include <map>

#include "jit_templates/ll/parameters.h"
#include "runtime/kernel_cache.h"

namespace laneway {

Kernels::Kernels(const KernelSpec& spec, const DeviceLimits& device, const std::filesystem::path& cache) {
  std::atomic<int> compiled = 0;
  std::map<std::string, std::shared_future<std::string>> cubins;
  const auto fetch = [&](Operation operation, Pass pass = kForward) {
    const Program program = programFor(spec, operation, device.architecture, pass);
    const auto [entry, isNew] = cubins.try_emplace(cacheKey(program));
    if (isNew) {
      entry->second = std::async(std::launch::async, [&, program, key = entry->first] {
        return cached(cache, key, [&] {
          ++compiled;
          return compile(program);
        });
      });
    }
    return entry->second;
  };
  // All programs start before any is awaited.
  for (const Pass pass : {kForward, kBackward}) {
    fetch(Operation::kDispatch, pass);
    fetch(Operation::kCombine, pass);
  }
  const auto load = [&](const Module& module, const char* name, int blocks, int warps) {
    return module.load(name, blocks, warps * kThreadsPerWarp, device.sharedBytes);
  };

  if (!spec.lowLatency) route_ = load(Module(fetch(Operation::kRoute).get()), "route", spec.routeBlocks, kMaxWarps);
  if (spec.masks) {
    const Module masks(fetch(Operation::kMask).get());
    maskUpdate_ = load(masks, "mask_update", 1, 1);
    maskClean_ = load(masks, "mask_clean", 1, 1);
  }
  for (const Pass pass : {kForward, kBackward}) {
    const Module dispatch(fetch(Operation::kDispatch, pass).get());
    const int warps = spec.lowLatency ? ll::kWarps : spec.dispatchWarps();
    dispatch_[pass] = {load(dispatch, "dispatch", spec.dispatchBlocks[pass], warps),
                       load(dispatch, "dispatch_computing", spec.dispatchBlocks[pass], warps)};
    const Module combine(fetch(Operation::kCombine, pass).get());
    constexpr std::array kEntries{"combine_bf16", "combine_fp16", "combine_fp32", "combine_nvfp4"};
    for (size_t format = 0; format < (spec.lowLatency ? kEntries.size() : kPlainFormats); ++format) {
      combine_[pass][format] = load(combine, kEntries[format], spec.combineBlocks[pass],
                                    spec.lowLatency ? ll::kWarps : spec.combineCrews[format].warps());
    }
  }
  if (spec.acrossTeams()) drain_ = load(Module(fetch(Operation::kDispatch).get()), "drain_messages", 1, 1);
  compiledPrograms_ = compiled;
}

}  // namespace laneway
