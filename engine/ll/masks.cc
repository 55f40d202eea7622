#include "engine/ll/algorithm.h"
#include "runtime/error.h"

namespace laneway::ll {
namespace {

Algorithm& algorithmOf(const Group& group) { return static_cast<Algorithm&>(group.algorithm()); }
MaskCall maskCallFor(const Group& group) { return {group.peers(), algorithmOf(group).plan().control, {}}; }

}  // namespace

void queryMask(const Group& group, int* deviceMask, CUstream stream) {
  const ContextScope context(group.device().context());
  require(captureOf(stream) || group.device().reaches(deviceMask),
          "mask_status is at {}, which is not memory that the GPU can reach.", fmt::ptr(deviceMask));
  copyOn(stream, deviceMask, &group.peers().state->active[0], group.config().ranks * sizeof(int));
}

// The mask travels in the kernel's argument, so the caller's array is free at once and nothing waits.
void updateMask(const Group& group, const int* hostMask, CUstream stream) {
  const ContextScope context(group.device().context());
  MaskCall call = maskCallFor(group);
  for (int rank = 0; rank < group.config().ranks; ++rank)
    call.activeBits[rank / 32] |= (hostMask[rank] != 0 ? 1U : 0U) << rank % 32;
  group.kernel(algorithmOf(group).plan().maskUpdate).launch(&call, sizeof(call), 0, stream);
}

void cleanMask(const Group& group, CUstream stream) {
  const ContextScope context(group.device().context());
  requireUsage(!captureOf(stream), "this call waits for its stream, so it cannot be captured.");
  group.watcher().requireHealthy();
  for (const Pending& pending : std::exchange(algorithmOf(group).pending, {})) pending.handle->losePendingCall();
  MaskCall call = maskCallFor(group);
  group.kernel(algorithmOf(group).plan().maskClean).launch(&call, sizeof(call), 0, stream);
  synchronize(stream);
}

}  // namespace laneway::ll
