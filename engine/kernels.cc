#include "engine/kernels.h"

#include "jit_templates/ll/parameters.h"

namespace laneway {

Kernels::Kernels(const KernelSpec& spec, const DeviceLimits& device, const Cubins& cubins) {
  const auto load = [&](const Module& module, const char* name, int blocks, int warps) {
    return module.load(name, blocks, warps * kThreadsPerWarp, device.sharedBytes);
  };

  if (!spec.lowLatency) route_ = load(Module(cubins.await(Operation::kRoute)), "route", spec.routeBlocks, kMaxWarps);
  if (spec.masks) {
    const Module masks(cubins.await(Operation::kMask));
    maskUpdate_ = load(masks, "mask_update", 1, 1);
    maskClean_ = load(masks, "mask_clean", 1, 1);
  }
  for (const Pass pass : {kForward, kBackward}) {
    const Module dispatch(cubins.await(Operation::kDispatch, pass));
    const int warps = spec.lowLatency ? ll::kWarps : spec.dispatchWarps();
    dispatch_[pass] = {load(dispatch, "dispatch", spec.dispatchBlocks[pass], warps),
                       load(dispatch, "dispatch_computing", spec.dispatchBlocks[pass], warps)};
    const Module combine(cubins.await(Operation::kCombine, pass));
    constexpr std::array kEntries{"combine_bf16", "combine_fp16", "combine_fp32", "combine_quantized"};
    for (size_t format = 0; format < kEntries.size(); ++format) {
      combine_[pass][format] = load(combine, kEntries[format], spec.combineBlocks[pass],
                                    spec.lowLatency ? ll::kWarps : spec.combineWarpsFor(static_cast<FormatId>(format)));
    }
  }
  leave_ = load(Module(cubins.await(Operation::kDispatch)), "leave", 1, 1);
  compiledPrograms_ = cubins.awaitAll();
}

}  // namespace laneway
