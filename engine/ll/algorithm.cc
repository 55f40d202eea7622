#include "engine/ll/algorithm.h"

#include <algorithm>
#include <bit>

#include "engine/core/digest.h"
#include "runtime/format.h"

namespace laneway::ll {

Plan::Plan(const GroupConfig& resolved) : GroupPlan(resolved, "jit_templates/ll", /*allPairs=*/true) {
  const ControlPlan planned = planControl(config);
  control = planned.layout;
  windowBytes = controlBytes = planned.bytes;
  addRowKernels(std::vector(static_cast<size_t>(Entry::kDispatchGradients), kWarps),
                formatted("constexpr bool kTables = {};\n{}", config.tables, config.pacing.lines()));
  if (config.masks) {
    maskUpdate = addKernel("masks.cu", "mask_update", 1, 1);
    maskClean = addKernel("masks.cu", "mask_clean", 1, 1);
  }
  // A sender uses one context, and a few of them reach every NIC of a GPU. All lanes share a signal for each bank.
  addNetwork(/*usualContexts=*/4, config.ranks - config.teamSize, kCallBanks);
}

Handle::Handle(Algorithm& algorithm, Group& group, const HandleShape& shape, const ncclEpTensor_t* memory)
    : laneway::Handle(group, shape, memory), algorithm_(algorithm) {
  const ContextScope context(group.device().context());
  inbox_ = algorithm.inboxFor(shape);
  takeMemory();
}

void Handle::requireAllowed(const void* signal, bool quantized, bool sendOnly) const {
  requireUsage(!quantized || group().config().attentionRanks == 0,
               "a group with num_attn_ranks takes no quant_recipe.");
  require(signal == nullptr, "the low-latency algorithm takes no signal.");
  const std::vector<Pending>& pending = algorithm_.pending;
  if (pending.empty()) return;
  requireUsage(sendOnly && pending[0].handle != this && !pending[0].overtaken,
               "a call with send_only is still pending. Call ncclEpComplete first. Only one more call may overtake it, "
               "with send_only and another handle.");
  requireUsage(std::min(inbox_.banks, pending[0].handle->inbox_.banks) == kCallBanks,
               "a call with send_only is still pending, and the buffers have no room for a second. Call ncclEpComplete "
               "first, or pass 0 as rdma_buffer_size.");
}

ExchangeCall Handle::exchange(Operation operation) const {
  const auto batchBits = static_cast<int32_t>(std::bit_width(static_cast<unsigned>(group().config().maxTokens) + 2));
  return {group().peers(), algorithm_.plan().control, inbox_, operation, 0, batchBits, -1, false, false, false, false};
}

RowMap Handle::rowMap(const Launch& launch) const {
  const Peers& peers = group().peers();
  return rowMapIn(launch.handleMemory(), group().config(), digestOf(peers.groupId, peers.rank), shape());
}

void Handle::update(const Tensor& ids, const ncclEpLayoutInfo_t& info, CUstream stream) {
  require(!hasCounters(info), "layout_info has a counter, but in low latency only a dispatch takes them.");
  const Launch launch(*this, stream);
  const Routing routing = routingOf(ids, launch.addresses());
  require(routing.tokens == 0 || group().hasTokens(), "topk_idx has {} rows, but an expert rank has no tokens.",
          routing.tokens);
  routing_ = routing;
}

bool Handle::hasPendingCall() const { return std::ranges::count(algorithm_.pending, this, &Pending::handle) != 0; }

// Clients differ on which stream they expect the work on, so it is ordered on both.
void Handle::complete(CUstream stream) {
  requireUsage(
      !std::exchange(lostPending_, false),
      "ncclEpMaskClean has dropped the call with send_only, so its outputs were never written. Make the call again.");
  if (const auto own = std::ranges::find(algorithm_.pending, this, &Pending::handle); own != algorithm_.pending.end()) {
    const Pending pending = std::move(*own);
    algorithm_.pending.erase(own);
    Launch launch(*this, pending.stream, Launch::Half::kSecond);
    const bool second = stream != pending.stream && inSameCapture(stream, pending.stream);
    if (second) group().bridge().order(stream, pending.stream);
    pending.finish(launch, pending.overtaken);
    if (second) group().bridge().order(pending.stream, stream);
  }
  group().watcher().requireHealthy();
}

}  // namespace laneway::ll
