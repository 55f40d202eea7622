#include "engine/kernels.h"

#include <atomic>
#include <future>

#include "jit_templates/ll/parameters.h"
#include "runtime/kernel_cache.h"

namespace laneway {

Kernels::Kernels(const KernelSpec& spec, const DeviceLimits& device, const std::filesystem::path& cache) {
  std::atomic<int> compiled = 0;
  const auto fetch = [&](Operation operation, Pass pass = kForward) {
    const Program program = programFor(spec, operation, device.architecture, pass);
    return cached(cache, cacheKey(program), [&] {
      ++compiled;
      return compile(program);
    });
  };
  // A backward pass on as many SMs as the forward one runs the same program.
  const auto start = [&](Operation operation, const PerPass<int>& blocks) {
    const auto of = [&](Pass pass) { return std::async(std::launch::async, fetch, operation, pass).share(); };
    const auto forward = of(kForward);
    return PerPass<std::shared_future<std::string>>{forward,
                                                    blocks[kBackward] == blocks[kForward] ? forward : of(kBackward)};
  };
  // NVRTC parses one program at a time and optimizes them in parallel, so the one that takes longest goes first.
  const auto combineCubins = start(Operation::kCombine, spec.combineBlocks);
  const auto dispatchCubins = start(Operation::kDispatch, spec.dispatchBlocks);
  const auto load = [&](const Module& module, const char* name, int blocks, int warps) {
    return module.load(name, blocks, warps * kThreadsPerWarp, device.sharedBytes);
  };

  if (!spec.lowLatency) route_ = load(Module(fetch(Operation::kRoute)), "route", spec.routeBlocks, kMaxWarps);
  if (spec.masks) {
    const Module masks(fetch(Operation::kMask));
    maskUpdate_ = load(masks, "mask_update", 1, 1);
    maskClean_ = load(masks, "mask_clean", 1, 1);
  }
  for (const Pass pass : {kForward, kBackward}) {
    dispatch_[pass] = load(Module(dispatchCubins[pass].get()), "dispatch", spec.dispatchBlocks[pass],
                           spec.lowLatency ? ll::kWarps : spec.dispatchWorkers + ht::kFlagWarps);
    const Module combine(combineCubins[pass].get());
    constexpr std::array kEntries{"combine_bf16", "combine_fp16", "combine_fp32", "combine_nvfp4"};
    for (size_t format = 0; format < (spec.lowLatency ? kEntries.size() : kPlainFormats); ++format) {
      combine_[pass][format] = load(combine, kEntries[format], spec.combineBlocks[pass],
                                    spec.lowLatency ? ll::kWarps : spec.combineCrews[format].warps());
    }
  }
  compiledPrograms_ = compiled;
}

}  // namespace laneway
