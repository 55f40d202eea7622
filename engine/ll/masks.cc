#include "engine/ll/masks.h"

#include "engine/handle.h"
#include "runtime/error.h"

namespace laneway::ll {
namespace {

MaskCall maskCallFor(const Group& group) { return {group.peers(), group.plan().control.layout, {}}; }

}  // namespace

Group& withMask(Group& group) {
  requireUsage(group.config().masks, "this call needs a low-latency group with enable_mask.");
  return group;
}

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
  group.kernels().maskUpdate().launch(&call, sizeof(call), 0, stream);
}

void cleanMask(Group& group, CUstream stream) {
  const ContextScope context(group.device().context());
  requireUsage(!captureOf(stream), "this call waits for its stream, so it cannot be captured.");
  group.watcher().requireHealthy();
  if (group.pending) group.pending->handle->lostPending = true;
  group.pending.reset();
  MaskCall call = maskCallFor(group);
  group.kernels().maskClean().launch(&call, sizeof(call), 0, stream);
  synchronize(stream);
}

}  // namespace laneway::ll
