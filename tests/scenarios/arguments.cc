// A bad call returns a code and a message before it communicates. Only one rank makes these calls, so a kernel that
// slipped out would put it out of step, and the good calls that follow would fail.
#include "tests/scenarios/mistakes.h"

namespace laneway {
namespace {

constexpr Shape kShape;

std::vector<Mistake> updateMistakes() {
  return {
      {[](Arguments& call) { call.ids.magic = 0; }, "topk_idx has a wrong size or magic"},
      {[](Arguments& call) { call.ids.ndim = 1; }, "topk_idx has 1 dimensions"},
      {[](Arguments& call) { call.ids.sizes = nullptr; }, "topk_idx.sizes is NULL"},
      {[](Arguments& call) { call.ids.datatype = ncclFloat32; }, "must be int32 or int64"},
      {[](Arguments& call) { call.ids.data = nullptr; }, "neither data nor a window"},
      {[](Arguments& call) { call.ids.extents[0] = 41; }, "max_dispatch_tokens_per_rank is 40"},
      {[](Arguments& call) { call.ids.extents[1] = 3; }, "the handle's top-k is 4"},
      {[](Arguments& call) { call.info.size = 8; }, "layout_info.size is 8"},
      {[](Arguments& call) { call.expertRows.extents[0] = 5; }, "expert_counters has 5 entries"},
      {[](Arguments& call) { call.expertRows.datatype = ncclInt64; }, "expert_counters has dtype int64"},
  };
}

std::vector<Mistake> dispatchMistakes() {
  return {
      {[](Arguments& call) { call.sent.size = 24; }, "inputs.size is 24"},
      {[](Arguments& call) { call.arrived.magic = 1; }, "outputs.magic is 0x1"},
      {[](Arguments& call) { call.sent.tokens = nullptr; }, "inputs.tokens is NULL"},
      {[](Arguments& call) { call.sent.topk_weights = nullptr; }, "inputs.topk_weights is NULL"},
      {[](Arguments& call) { call.arrived.topk_idx = nullptr; }, "outputs.topk_idx is NULL"},
      {[](Arguments& call) { call.sent.scales = &call.weights; }, "inputs.scales must be NULL"},
      {[](Arguments& call) { call.tokens.datatype = ncclInt8; }, "inputs.tokens has dtype int8"},
      {[](Arguments& call) { storeNumber(call.tokens.datatype, 99); }, "inputs.tokens has dtype 99"},
      {[](Arguments& call) { call.receivedTokens.datatype = ncclFloat16; }, "outputs.tokens has dtype fp16"},
      {[](Arguments& call) { call.receivedIds.datatype = ncclInt32; }, "must be int64"},
      {[](Arguments& call) { call.tokens.extents[0] = 39; }, "Pass 40 rows"},
      {[](Arguments& call) { call.tokens.extents[1] = 12; }, "multiple of 16"},
      {[](Arguments& call) { call.tokens.extents[1] = 72; }, "max_token_bytes is 128"},
      {[](Arguments& call) { call.tokens.extents[1] = (size_t{1} << 63) + 8; }, "max_token_bytes is 128"},
      {[](Arguments& call) { call.receivedTokens.extents[0] = 159; }, "Pass at least 160 rows"},
      {[](Arguments& call) { call.receivedTokens.extents[0] = size_t{1} << 60; }, "the limit is"},
      {[](Arguments& call) { call.receivedTokens.extents[1] = 32; }, "Pass 64 columns"},
      {[](Arguments& call) { call.receivedWeights.extents[0] = 10; }, "Pass at least 160 rows"},
      {[](Arguments& call) { call.weights.extents[1] = 2; }, "Pass 4 columns"},
      {[](Arguments& call) { call.tokens.data = static_cast<char*>(call.tokens.data) + 2; }, "aligned to 16 bytes"},
      {[](Arguments& call) { storeNumber(call.dispatchConfig.quant_recipe, -3); }, "quant_recipe is -3"},
      {[](Arguments& call) { storeNumber(call.dispatchConfig.pass_direction, 2); }, "pass_direction is 2"},
      {[](Arguments& call) { call.dispatchConfig.quant_recipe = NCCL_EP_DISP_QUANT_DS_FP8E3M4; }, "low-latency"},
      {[](Arguments& call) { call.dispatchConfig.quant_recipe = NCCL_EP_DISP_QUANT_FWD; }, "inputs.scales is NULL"},
      {[](Arguments& call) { call.dispatchConfig.pass_direction = NCCL_EP_BWD_PASS; },
       "must be NULL in a backward dispatch"},
  };
}

std::vector<Mistake> combineMistakes() {
  return {
      {[](Arguments& call) { call.returned.size = 0; }, "inputs.size is 0"},
      {[](Arguments& call) { call.combineConfig.magic = 0; }, "config.magic"},
      {[](Arguments& call) { call.summed.tokens = nullptr; }, "outputs.tokens is NULL"},
      {[](Arguments& call) { call.returned.topk_weights = &call.receivedWeights; }, "unweighted"},
      {[](Arguments& call) { call.results.datatype = ncclFloat8e4m3; }, "inputs.tokens has dtype e4m3"},
      {[](Arguments& call) { call.combined.datatype = ncclFloat32; }, "outputs.tokens has dtype fp32"},
      {[](Arguments& call) { call.combined.extents[0] = 41; }, "Pass 40 rows"},
      {[](Arguments& call) { call.combined.data = static_cast<char*>(call.combined.data) + 8; }, "aligned to 16 bytes"},
      {[](Arguments& call) { call.combineConfig.quant_recipe = NCCL_EP_COMB_QUANT_NVFP4; }, "low-latency"},
      {[](Arguments& call) { call.combineConfig.pass_direction = NCCL_EP_BWD_PASS; }, "inputs.topk_weights is NULL"},
  };
}

void makeBadCalls(Layer& layer, ncclEpHandle_t handle, CUstream stream) {
  expectEach(layer, updateMistakes(),
             [&](Arguments& call) { return ncclEpUpdateHandle(handle, &call.ids, &call.info, stream); });
  expectEach(layer, dispatchMistakes(), [&](Arguments& call) {
    return ncclEpDispatch(handle, &call.sent, &call.arrived, &call.info, &call.dispatchConfig, stream);
  });
  expectEach(layer, combineMistakes(), [&](Arguments& call) {
    return ncclEpCombine(handle, &call.returned, &call.summed, &call.combineConfig, stream);
  });
  const Arguments good(layer);
  expectError(ncclEpUpdateHandle(handle, nullptr, nullptr, stream), kArgument, "topk_idx is NULL");
  expectError(ncclEpDispatch(nullptr, &good.sent, &good.arrived, nullptr, nullptr, stream), kArgument,
              "handle is NULL");
  expectError(ncclEpDispatch(handle, nullptr, &good.arrived, nullptr, nullptr, stream), kArgument, "inputs is NULL");
  expectError(ncclEpCombine(handle, &good.returned, nullptr, nullptr, stream), kArgument, "outputs is NULL");
  expectError(ncclEpAfCombine(handle, &good.returned, &good.summed, nullptr, stream), kUsage, "num_attn_ranks");
}

std::vector<Mistake> backwardMistakes() {
  return {
      {[](Arguments& call) { call.returned.topk_weights = nullptr; }, "inputs.topk_weights is NULL"},
      {[](Arguments& call) { call.summed.topk_weights = nullptr; }, "outputs.topk_weights is NULL"},
      {[](Arguments& call) { call.receivedWeights.extents[1] = 3; }, "Pass 4 columns"},
      {[](Arguments& call) { call.receivedWeights.extents[0] = 0; }, "both empty or neither"},
      {[](Arguments& call) { call.receivedWeights.datatype = ncclBfloat16; }, "must be fp32"},
      {[](Arguments& call) { call.weights.extents[0] = 39; }, "Pass 40 rows"},
  };
}

void makeBadTrainingCalls(Layer& layer, ncclEpHandle_t handle, CUstream stream) {
  layer.combineInputs.topk_weights = layer.receivedWeights.get();
  layer.combineOutputs.topk_weights = layer.weights.get();
  expectEach(layer, backwardMistakes(), [&](Arguments& call) {
    call.combineConfig.pass_direction = NCCL_EP_BWD_PASS;
    return ncclEpCombine(handle, &call.returned, &call.summed, &call.combineConfig, stream);
  });
  Arguments call(layer);
  layer.combineInputs.topk_weights = layer.combineOutputs.topk_weights = nullptr;
  const auto quantize = [&](lanewayQuantization_t quantization) {
    return lanewayDispatchQuantized(handle, &call.sent, &call.arrived, nullptr, &call.dispatchConfig, quantization,
                                    stream);
  };
  lanewayQuantization_t unknown = LANEWAY_QUANT_MXFP8;
  storeNumber(unknown, 5);
  expectError(quantize(unknown), kArgument, "quantization is 5");
  expectError(quantize(LANEWAY_QUANT_NONE), kArgument, "needs one");
  expectError(quantize(LANEWAY_QUANT_MXFP8), kArgument, "must be e4m3");
  call.receivedTokens.datatype = ncclFloat8e4m3;
  expectError(quantize(LANEWAY_QUANT_MXFP8), kArgument, "outputs.scales is NULL");
  call.dispatchConfig.quant_recipe = NCCL_EP_DISP_QUANT_FWD;
  expectError(quantize(LANEWAY_QUANT_MXFP8), kArgument, "quant_recipe must be 0");
  expectError(lanewayCombineWeighted(handle, &call.returned, &call.summed, nullptr, stream), kArgument,
              "it must have 1");
  expectError(lanewayCombineWeightedBackward(handle, &call.returned, &call.tokens, &call.arrived, stream), kArgument,
              "gradients.topk_idx must be NULL");
  call.arrived.topk_idx = nullptr;
  expectError(lanewayCombineWeightedBackward(handle, &call.returned, nullptr, &call.arrived, stream), kArgument,
              "output_gradient is NULL");
  call.combineConfig.pass_direction = NCCL_EP_BWD_PASS;
  expectError(lanewayCombineWeighted(handle, &call.returned, &call.summed, &call.combineConfig, stream), kArgument,
              "lanewayCombineWeightedBackward");
  call.combineConfig.quant_recipe = NCCL_EP_COMB_QUANT_MXFP8;
  call.results.datatype = ncclFloat16;
  expectError(ncclEpCombine(handle, &call.returned, &call.summed, &call.combineConfig, stream), kArgument,
              "needs bf16");
}

void badCalls(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(kShape));
  Layer layer(trial.rank, Workload(kShape, trial.seed));
  const OwnedHandle handle = initHandle(group, kShape);
  CUstream stream = trial.rank.stream().get();
  trial.rank.meet();
  expectError(ncclEpDispatch(handle.get(), &layer.dispatchInputs, &layer.dispatchOutputs, nullptr, nullptr, stream),
              kUsage, "Call ncclEpUpdateHandle first");
  layer.update(handle);
  if (trial.rank.index() == 1) makeBadCalls(layer, handle.get(), stream);
  if (trial.rank.index() == 2) makeBadTrainingCalls(layer, handle.get(), stream);
  layer.dispatch(handle);
  layer.combine(handle);
  layer.checkAll();
  trial.rank.meet();
}

std::vector<Mistake> lowLatencyDispatchMistakes(bool expertMajor) {
  std::vector<Mistake> mistakes{
      {[](Arguments& call) { call.receivedTokens.extents[1] -= 1; }, "outputs.tokens has the shape ["},
      {[](Arguments& call) { call.receivedTokens.ndim = 2; }, "outputs.tokens has 2 dimensions"},
      {[](Arguments& call) { call.receivedTokens.datatype = ncclFloat16; }, "outputs.tokens has dtype fp16"},
      {[](Arguments& call) { call.tokens.extents[0] = 39; }, "Pass 40 rows"},
      {[](Arguments& call) { call.tokens.extents[1] = 65; }, "max_token_bytes is 128"},
      {[](Arguments& call) { call.expertRows.extents[0] = 3; }, "counters has the shape [3]"},
      {[](Arguments& call) { call.arrived.scales = &call.weights; }, "outputs.scales must be NULL"},
      {[](Arguments& call) { call.dispatchConfig.quant_recipe = NCCL_EP_DISP_QUANT_FWD; }, "inputs.scales is NULL"},
      {[](Arguments& call) { call.dispatchConfig.quant_recipe = NCCL_EP_DISP_QUANT_DS_FP8E3M4; }, "multiple of 256"},
      {[](Arguments& call) { call.dispatchConfig.pass_direction = NCCL_EP_BWD_PASS; }, "no backward pass", kUsage},
  };
  if (expertMajor) {
    mistakes.push_back(
        {[](Arguments& call) { call.sent.topk_weights = &call.weights; }, "inputs.topk_weights must be NULL"});
    mistakes.push_back({[](Arguments& call) { call.info.expert_counters = nullptr; }, "expert_counters is NULL"});
  } else {
    mistakes.push_back({[](Arguments& call) { call.sent.topk_weights = nullptr; }, "inputs.topk_weights is NULL"});
    mistakes.push_back({[](Arguments& call) { call.receivedIds.datatype = ncclInt64; }, "must be int32"});
    mistakes.push_back({[](Arguments& call) { call.receivedWeights.extents[2] = 1; }, "must be [4, 40, 4]"});
  }
  return mistakes;
}

std::vector<Mistake> lowLatencyCombineMistakes(bool expertMajor) {
  std::vector<Mistake> mistakes{
      {[](Arguments& call) { call.results.extents[0] -= 1; }, "inputs.tokens has the shape ["},
      {[](Arguments& call) { call.results.datatype = ncclUint8; }, "inputs.tokens has dtype uint8"},
      {[](Arguments& call) { call.combined.extents[0] = 41; }, "Pass 40 rows"},
      {[](Arguments& call) { call.combined.extents[1] = 32; }, "inputs.tokens has the shape ["},
      {[](Arguments& call) { call.returned.scales = &call.weights; }, "inputs.scales must be NULL"},
      {[](Arguments& call) { call.combineConfig.quant_recipe = NCCL_EP_COMB_QUANT_MXFP8; }, "high-throughput"},
  };
  if (expertMajor)
    mistakes.push_back({[](Arguments& call) { call.summed.topk_weights = nullptr; }, "outputs.topk_weights is NULL"});
  return mistakes;
}

void badLowLatencyCalls(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  CUstream stream = trial.rank.stream().get();
  for (const bool expertMajor : {false, true}) {
    const Shape shape = trial.fit({.expertMajor = expertMajor});
    Layer layer(trial.rank, Workload(shape, trial.seed));
    const OwnedHandle handle = initHandle(group, shape);
    const auto dispatch = [&](Arguments& call) {
      return ncclEpDispatch(handle.get(), &call.sent, &call.arrived, &call.info, &call.dispatchConfig, stream);
    };
    const auto combine = [&](Arguments& call) {
      return ncclEpCombine(handle.get(), &call.returned, &call.summed, &call.combineConfig, stream);
    };
    Arguments good(layer);
    trial.rank.meet();
    expectError(dispatch(good), kUsage, "Call ncclEpUpdateHandle first");
    expectError(ncclEpUpdateHandle(handle.get(), &good.ids, &good.info, stream), kArgument,
                "only a dispatch takes them");
    layer.update(handle);
    expectError(combine(good), kUsage, "Call ncclEpDispatch first");
    if (trial.rank.index() == 1) expectEach(layer, lowLatencyDispatchMistakes(expertMajor), dispatch);
    layer.dispatch(handle);
    expectError(lanewayCombineWeighted(handle.get(), &good.returned, &good.summed, nullptr, stream), kUsage,
                "high-throughput");
    if (trial.rank.index() == 1) expectEach(layer, lowLatencyCombineMistakes(expertMajor), combine);
    layer.combine(handle);
    layer.checkAll();
    trial.rank.meet();
  }
}

void badHandles(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(kShape));
  ncclEpHandle_t handle = nullptr;
  const auto init = [&](ncclEpLayout_t layout, int topk, size_t alignment, const ncclEpTensor_t* memory = nullptr) {
    ncclEpHandleConfig_t config = NCCL_EP_HANDLE_CONFIG_INIT;
    config.dispatch_output_per_expert_alignment = alignment;
    return ncclEpInitHandle(&handle, group.get(), layout, &config, topk, memory);
  };
  DeviceTensor small(trial.rank.stream(), ncclUint8, {64});
  expectError(init(NCCL_EP_LAYOUT_UNSET, 4, 0), kArgument, "layout is 0");
  expectError(init(NCCL_EP_LAYOUT_RANK_MAJOR, 4, 0), kArgument, "layout is 2");
  expectError(init(NCCL_EP_LAYOUT_FLAT, -1, 0), kUsage, "top-k is -1");
  expectError(init(NCCL_EP_LAYOUT_FLAT, 65, 0), kUsage, "limit of 64");
  expectError(init(NCCL_EP_LAYOUT_EXPERT_MAJOR, 4, 24), kArgument, "power of two");
  expectError(init(NCCL_EP_LAYOUT_EXPERT_MAJOR, 4, size_t{1} << 40), kArgument, "the limit of");
  expectError(init(NCCL_EP_LAYOUT_FLAT, 4, 0, small.get()), kArgument, "handle_mem has 64 bytes");
  expectError(ncclEpInitHandle(nullptr, group.get(), NCCL_EP_LAYOUT_FLAT, nullptr, 4, nullptr), kArgument,
              "handle is NULL");
  expectError(ncclEpMaskClean(group.get(), nullptr), kUsage, "enable_mask");
  expect(handle == nullptr, "a failed call wrote its out-pointer");
  checkOn(trial, group, Workload(kShape, trial.seed));
}

// A GPU that can page in any host memory takes it, so this is for the emulator.
void hostPointers(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(kShape));
  Layer layer(trial.rank, Workload(kShape, trial.seed));
  std::vector<int64_t> host(kShape.tokens * kShape.topk);
  Spoilable ids(layer.ids);
  ids.data = host.data();
  expectError(ncclEpUpdateHandle(initHandle(group, kShape).get(), &ids, nullptr, nullptr), kArgument,
              "not memory that the GPU can reach");
}

}  // namespace

std::vector<Scenario> argumentScenarios() {
  return {
      {"bad calls leave the group usable", 4, badCalls, kProtocol | kFixedRanks},
      {"bad calls leave the group usable", 4, badLowLatencyCalls, kProtocol | kLowLatency | kFixedRanks},
      {"bad handle options", 4, badHandles, kFixedRanks},
      {"a tensor in host memory", 4, hostPointers, kEmulatorOnly | kFixedRanks},
  };
}

}  // namespace laneway
