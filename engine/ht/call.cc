#include "engine/ht/call.h"

namespace laneway::ht {

Counter counterIn(const Tensor& tensor, int entries, const AddressSpace& space) {
  tensor.requireEntries(entries);
  return {tensor.data(space), tensor.dtype() == ncclInt64,
          static_cast<int32_t>(std::min<size_t>(tensor.rows(), kMaxSlots))};
}

Counters countersOf(const ncclEpLayoutInfo_t& info, const ncclEpTensor_t* unpadded, const RowMap& map, int slots,
                    const AddressSpace& space) {
  std::optional<ncclDataType_t> sharedDtype;
  const auto read = [&](const char* name, const ncclEpTensor_t* given, int entries, bool mayBeWide) -> Counter {
    if (given == nullptr) return {};
    const Tensor tensor =
        mayBeWide ? Tensor(name, given, 1, {ncclInt32, ncclInt64}) : Tensor(name, given, 1, {ncclInt32});
    const Counter counter = counterIn(tensor, entries, space);
    require(!map.expertMajor || sharedDtype.value_or(tensor.dtype()) == tensor.dtype(),
            "{} differs in dtype from the other counters. Make them all int32 or all int64.", name);
    sharedDtype = tensor.dtype();
    return counter;
  };
  return {
      .expertRows = read("layout_info.expert_counters", info.expert_counters, slots, map.expertMajor),
      .expertOffsets = read("layout_info.expert_offsets", map.expertMajor ? info.expert_offsets : nullptr, slots, true),
      .totalRows = read("layout_info.recv_total_counter", info.recv_total_counter, 1, true),
      .unpaddedRows = read("options.unpadded_counters", unpadded, slots, true)};
}

void startCall(PipeCall& call, const Handle& handle, const Launch& launch, const Tensor& batch) {
  call.tokens = handle.batchOf(batch);
  call.peers = handle.group().peers();
  call.devComm = handle.group().devComm();
  call.map = handle.rowMap(launch);
  call.rows = handle.capacity();
}

Tensor tokensLike(const char* name, const ncclEpTensor_t* given, const Tensor& model) {
  Tensor tokens(name, given, 2, {model.dtype()});
  tokens.requireColumns(model.columns(), "the width of the input");
  return tokens;
}

Tensor rowWeights(const char* name, const ncclEpTensor_t* given, const Tensor& tokens, int topk) {
  Tensor weights(name, given, topk == 0 ? 1 : 2, {ncclFloat32});
  if (topk != 0) weights.requireColumns(topk, kTopk);
  require((weights.rows() == 0) == (tokens.rows() == 0), "{} has {} rows and {} has {}. Make both empty or neither.",
          name, weights.rows(), tokens.name(), tokens.rows());
  return weights;
}

// An expert-major token may have several rows on a rank, and would cross the link for each. Other teams cannot reach
// the rows at all.
void offerWindow(PipeCall& call, const GroupConfig& config, const Tensor& received, const AddressSpace& space,
                 bool mayBeDirect) {
  require(!config.windowsRequired || received.isWindow() || received.rows() == 0,
          "{} is not a window, but zero_copy is NCCL_EP_ZERO_COPY_ON.", received.name());
  if (!mayBeDirect || call.map.expertMajor || config.acrossTeams() || !received.liesInWindow(space)) return;
  call.window = received.window(space);
  call.windowOffset = received.windowOffset();
}

Signal signalOf(const char* name, const ncclEpSignal_t* given, const Handle& handle, const AddressSpace& space,
                ncclEpSignalUnit_t unit, size_t extent, const std::function<void(uint32_t)>& checkGranularity) {
  if (given == nullptr) return {};
  const ncclEpSignal_t signal = readStruct(given, name, NCCL_EP_SIGNAL_V1_SIZE);
  require(handle.shape().expertMajor && handle.group().config().flow != NCCL_EP_HT_FLOW_PUSH_PULL,
          "{} needs the expert-major layout, and another ht_flow than NCCL_EP_HT_FLOW_PUSH_PULL.", name);
  require(enumBits(signal.unit) == NCCL_EP_SIGNAL_UNIT_AUTO || enumBits(signal.unit) == unit,
          "{}.unit is {}, but it must be 0 or NCCL_EP_SIGNAL_UNIT_{}.", name, static_cast<int>(enumBits(signal.unit)),
          unit == NCCL_EP_SIGNAL_UNIT_ROWS ? "ROWS" : "COLUMNS");
  require(signal.granularity > 0, "{}.granularity is {}, but it must be positive.", name, signal.granularity);
  checkGranularity(signal.granularity);
  const size_t parts = (extent + signal.granularity - 1) / signal.granularity;
  if (parts == 0) return {};
  const Tensor flags("the signal tensor", signal.signal, 1, {ncclInt32});
  flags.requireEntries(parts);
  return {.flags = reinterpret_cast<int32_t*>(flags.data(space)),
          .parts = static_cast<int32_t>(std::min<size_t>(parts, kMaxRows)),
          .partSize = static_cast<int32_t>(std::min<size_t>(signal.granularity, kMaxRows))};
}

}  // namespace laneway::ht
