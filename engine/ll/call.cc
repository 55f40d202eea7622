#include "engine/ll/call.h"

#include <bit>

#include "engine/ll/operations.h"

namespace laneway::ll {

void requireAllowed(const Handle& handle, const ncclEpPassDir_t& direction, const void* signal, bool quantized) {
  requireUsage(!quantized || handle.group().config().attentionRanks == 0,
               "a group with num_attn_ranks takes no quant_recipe.");
  requireUsage(passOf(direction) == kForward, "the low-latency algorithm has no backward pass.");
  require(signal == nullptr, "the low-latency algorithm takes no signal.");
  requireUsage(!handle.group().pending, "a call with send_only is still pending. Call ncclEpComplete first.");
}

void requireReceivedShape(const Tensor& tensor, const Handle& handle, size_t width) {
  const GroupConfig& config = handle.group().config();
  const size_t ranks = config.ranks;
  const size_t tokens = config.maxTokens;
  if (!handle.shape().expertMajor) return tensor.requireShape({ranks, tokens, width});
  tensor.requireShape({static_cast<size_t>(config.localExperts()), ranks * tokens, width});
}

Weights weightsOf(const char* name, const ncclEpTensor_t* given, std::initializer_list<size_t> shape,
                  const AddressSpace& space) {
  const Tensor tensor(name, given, static_cast<unsigned>(shape.size()), {ncclFloat32, ncclBfloat16});
  tensor.requireShape(shape);
  return {.data = tensor.data(space), .narrow = tensor.dtype() == ncclBfloat16};
}

bool alignedRows(uintptr_t address, uint32_t rowBytes) { return (address | rowBytes) % kVectorBytes == 0; }

Common commonOf(const Handle& handle) {
  const Group& group = handle.group();
  const auto batchBits = static_cast<int32_t>(std::bit_width(static_cast<unsigned>(group.config().maxTokens) + 2));
  return {group.peers(), group.plan().control.layout, handle.inbox(), 0, batchBits, false, false, false};
}

RowMap rowMapOf(const Handle& handle, const Launch& launch) {
  const Group& group = handle.group();
  return rowMapIn(launch.handleMemory(), group.config(), digestOf(group.peers().groupId, group.peers().rank),
                  handle.shape());
}

void update(Handle& handle, const Tensor& ids, const ncclEpLayoutInfo_t& info, CUstream stream) {
  require(!hasCounters(info), "layout_info has a counter, but in low latency only a dispatch takes them.");
  const Launch launch(handle, stream);
  const Routing routing = handle.routingOf(ids, launch.addresses());
  require(routing.tokens == 0 || handle.group().hasTokens(), "topk_idx has {} rows, but an expert rank has no tokens.",
          routing.tokens);
  handle.setRouting(routing);
}

// Clients differ on which stream they expect the work on, so it is ordered on both.
void complete(Handle& handle, CUstream stream) {
  Group& group = handle.group();
  requireUsage(
      !std::exchange(handle.lostPending, false),
      "ncclEpMaskClean has dropped the call with send_only, so its outputs were never written. Make the call again.");
  if (!group.pending || group.pending->handle != &handle) return group.watcher().requireHealthy();
  const Pending pending = *std::exchange(group.pending, std::nullopt);
  Launch launch(handle, pending.stream, Launch::Half::kSecond);
  const bool second = stream != pending.stream && inSameCapture(stream, pending.stream);
  if (second) group.bridge().order(stream, pending.stream);
  pending.finish(launch);
  if (second) group.bridge().order(pending.stream, stream);
  group.watcher().requireHealthy();
}

}  // namespace laneway::ll
