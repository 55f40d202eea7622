// What only the low-latency algorithm has.
#include <algorithm>
#include <cmath>

#include "tests/scenarios/common.h"
#include "tools/workload/graph.h"

namespace laneway {
namespace {

void anyHiddenSize(const Trial& trial) {
  for (const int hidden : {1, 7, 1029})
    checkBothLayouts(trial, {.tokens = 6, .hidden = hidden, .narrowWeights = hidden == 7});
  checkBothLayouts(trial, {.tokens = 6, .hidden = 5, .dtype = ncclFloat32}, {}, kUsualSms,
                   {.sendOnly = true, .tokensInWindow = true});
}

// On 16 SMs, batches of 1, 3, 8 and 9 tokens have 8, 4, 2 and 1 lanes for each token.
void lanesShareTokens(const Trial& trial) {
  const auto shorten = [](Workload& workload) {
    for (int home = 0; home < workload.shape().ranks; ++home)
      workload.shortenBatch(home, std::array{1, 3, 8, 9}[home % 4]);
  };
  for (const Shape& shape : {Shape{.tokens = 9, .hidden = 7168},
                             {.tokens = 9, .hidden = 4203},
                             {.tokens = 9,
                              .hidden = 2688,
                              .combinedAs = LANEWAY_QUANT_NVFP4,
                              .dispatchRecipe = NCCL_EP_DISP_QUANT_DS_FP8E3M4}}) {
    checkBothLayouts(trial, shape, shorten, /*sms=*/16, {.sendOnly = shape.quantizes()});
  }
}

// The ranks send one after the other, each to the end, so a send that waited for a peer would never finish.
void sendInTurn(const Trial& trial, const std::function<void()>& send) {
  for (int sender = 0; sender < trial.rank.ranks(); ++sender) {
    if (sender == trial.rank.index()) send();
    trial.rank.meet();
  }
}

void completeLocally(const Trial& trial, const Layer& layer, const OwnedHandle& handle) {
  if (trial.target().emulated) takeTraffic(trial);
  layer.complete(handle);
  if (!trial.target().emulated) return;
  for (const LanewayLinkTraffic& link : takeTraffic(trial)) {
    expect(link.loadedBytes + link.storedBytes + link.flags + link.messages == 0, "ncclEpComplete used a link");
  }
}

void sendOnly(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  CUstream stream = trial.rank.stream().get();
  for (const bool expertMajor : {false, true}) {
    const Shape shape = trial.fit({.expertMajor = expertMajor});
    const Layer layer(trial.rank, Workload(shape, trial.seed), {.globalIds = true, .sendOnly = true});
    const OwnedHandle handle = initHandle(group, shape);
    layer.update(handle);
    sendInTurn(trial, [&] { layer.startDispatch(handle); });
    expectError(ncclEpCombine(handle.get(), &layer.combineInputs, &layer.combineOutputs, nullptr, stream),
                ncclInvalidUsage, "still pending");
    expectError(ncclEpHandleDestroy(handle.get()), ncclInvalidUsage, "Call ncclEpComplete first");
    completeLocally(trial, layer, handle);
    sendInTurn(trial, [&] { layer.startCombine(handle); });
    completeLocally(trial, layer, handle);
    layer.complete(handle);
    layer.checkAll();
    trial.rank.meet();
  }
}

// A copy on the other stream must see the result.
void completeOnAnotherStream(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  const Layer layer(trial.rank, Workload(trial.fit(), trial.seed), {.sendOnly = true});
  const OwnedHandle handle = initHandle(group, trial.fit());
  const Stream other;
  std::vector<int> counts(trial.rank.ranks());
  layer.update(handle);
  trial.rank.meet();
  dawdle(trial, 1);
  layer.startDispatch(handle);
  expectSuccess(ncclEpComplete(handle.get(), nullptr, other.get()));
  other.copy(counts.data(), layer.dispatchCounters.expertRows.get()->data, counts.size() * sizeof(int));
  other.synchronize();
  expect(counts == layer.reference().received(trial.rank.index()).rowsAfterDispatch, "the other stream did not wait");
  layer.checkDispatch();
}

// With half of the scale that the library would derive, rows of sixes still come out exact. With none, they are zeros.
void fp4WithCallersScales(const Trial& trial) {
  const Shape shape = trial.fit({.tokens = 6, .combinedAs = LANEWAY_QUANT_NVFP4});
  Workload workload(shape, trial.seed);
  workload.drawValuesFrom(std::array{6.0F});
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  Layer layer(trial.rank, workload);
  DeviceTensor scales(trial.rank.stream(), ncclFloat32, {static_cast<size_t>(shape.ranks), 6, 1});
  layer.combineInputs.scales = scales.get();
  const OwnedHandle handle = initHandle(group, shape);
  scales.writeNumbers([](size_t /*index*/) { return 224; });
  layer.run(handle);
  scales.writeNumbers([](size_t /*index*/) { return 0; });
  trial.rank.meet();
  layer.combine(handle);
  trial.rank.meet();
  expect(std::ranges::count(layer.combined.readNumbers(), 0) == shape.tokens * shape.hidden,
         "the caller's scales were not used");
}

// Nothing is loaded across a link if the tokens go straight to the window, which they do in one team.
void windowOutputs(const Trial& trial) {
  for (const auto recipe : {NCCL_EP_DISP_QUANT_NONE, NCCL_EP_DISP_QUANT_FWD, NCCL_EP_DISP_QUANT_DS_FP8E3M4}) {
    Shape shape = trial.fit({.tokens = 10, .hidden = 256, .dispatchRecipe = recipe});
    ncclEpGroupConfig_t config = testConfigFor(shape);
    const bool scales = recipe != NCCL_EP_DISP_QUANT_NONE;
    const OwnedGroup group = createGroup(trial.rank, config);
    if (trial.target().emulated) takeTraffic(trial);
    checkOn(trial, group, Workload(shape, trial.seed), {.tokensInWindow = true, .scalesInWindow = scales});
    if (trial.target().emulated && !trial.target().acrossTeams()) {
      for (const LanewayLinkTraffic& link : takeTraffic(trial)) expect(link.loadedBytes == 0, "rows were staged");
    }
    checkOn(trial, group, Workload(shape, trial.seed),
            {.sendOnly = !scales, .tokensInWindow = !scales, .scalesInWindow = scales});
    shape.expertMajor = true;
    checkOn(trial, group, Workload(shape, trial.seed), {.tokensInWindow = true});
  }
}

void zeroCopyDemandsAWindow(const Trial& trial) {
  ncclEpGroupConfig_t config = testConfigFor(trial.fit());
  config.zero_copy = NCCL_EP_ZERO_COPY_ON;
  const OwnedGroup group = createGroup(trial.rank, config);
  const Layer layer(trial.rank, Workload(trial.fit(), trial.seed));
  const OwnedHandle handle = initHandle(group, trial.fit());
  layer.update(handle);
  expectError(ncclEpDispatch(handle.get(), &layer.dispatchInputs, &layer.dispatchOutputs, nullptr, nullptr, nullptr),
              ncclInvalidArgument, "no output is a window");
  checkOn(trial, group, Workload(trial.fit(), trial.seed), {.tokensInWindow = true});
}

void attentionRanks(const Trial& trial) {
  for (const int quarters : {1, 2, 3}) {
    const int attention = quarters * trial.rank.ranks() / 4;
    Shape shape = trial.fit({.attentionRanks = attention});
    shape.experts -= shape.experts % (shape.ranks - attention);
    const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
    checkOn(trial, group, Workload(shape, trial.seed), {.globalIds = true});
    checkOn(trial, group, Workload(shape, trial.seed), {.sendOnly = quarters != 1, .tokensInWindow = quarters != 2});
    const Layer layer(trial.rank, Workload(shape, trial.seed));
    const auto otherSide = trial.rank.index() < attention ? ncclEpAfRecv : ncclEpAfDispatch;
    expectError(otherSide(initHandle(group, shape).get(), &layer.dispatchInputs, &layer.dispatchOutputs, nullptr,
                          nullptr, nullptr),
                ncclInvalidUsage, "this call is for");
  }
}

// Half of the ranks replay a graph from before the growth, while the others use a handle from after it.
void buffersGrow(const Trial& trial) {
  const Shape small = trial.fit({.hidden = 2048, .topk = 2});
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(small));
  const Layer layer(trial.rank, Workload(small, trial.seed));
  const OwnedHandle early = initHandle(group, small);
  trial.rank.meet();
  const Graph graph(trial.rank, [&] { layer.queueAll(early); });
  const uint64_t before = infoOf(group).buffer_bytes;
  trial.rank.meet();
  checkOn(trial, group, Workload(trial.fit({.hidden = 2048, .topk = 12, .expertMajor = true}), trial.seed));
  expect(infoOf(group).buffer_bytes > before + (2 << 20), "the buffers did not grow");
  const OwnedHandle late = initHandle(group, small);
  trial.rank.meet();
  trial.rank.index() % 2 == 0 ? graph.launch() : layer.queueAll(late);
  layer.checkAll();
  trial.rank.meet();
}

void fixedBuffers(const Trial& trial) {
  ncclEpGroupConfig_t config = testConfigFor(trial.fit());
  config.rdma_buffer_size = trial.target().acrossTeams() ? 350'000 : 100'000;
  const OwnedGroup group = createGroup(trial.rank, config);
  checkOn(trial, group, Workload(trial.fit(), trial.seed));
  ncclEpHandle_t handle = nullptr;
  expectError(ncclEpInitHandle(&handle, group.get(), NCCL_EP_LAYOUT_EXPERT_MAJOR, nullptr, 24, nullptr),
              ncclInvalidUsage, formatted("rdma_buffer_size is {},", config.rdma_buffer_size));
  config.rdma_buffer_size = uint64_t{1} << 40;
  expect(infoOf(createGroup(trial.rank, config)).buffer_bytes < 20 << 20, "more was allocated than any handle needs");
}

void badConfigsAndHandles(const Trial& trial) {
  const auto refused = [&](auto spoil, ncclResult_t code, const char* words) {
    ncclEpGroupConfig_t config = testConfigFor(trial.fit());
    spoil(config);
    expectRefused(trial, config, code, words);
  };
  refused([](auto& config) { config.ht_flow = NCCL_EP_HT_FLOW_PUSH_PULL; }, ncclInvalidUsage, "ht_flow");
  refused([](auto& config) { config.num_attn_ranks = 4; }, ncclInvalidArgument, "num_attn_ranks is 4");
  refused([](auto& config) { config.max_dispatch_tokens_per_rank = 65537; }, ncclInvalidArgument, "limit of 65536");
  refused([&](auto& config) { config.enable_mask = trial.rank.index() / 3; }, ncclInvalidUsage,
          "enable_mask is 0 on rank 0");

  ncclEpHandle_t handle = nullptr;
  const auto init = [&](const OwnedGroup& group, ncclEpLayout_t layout, int topk) {
    return ncclEpInitHandle(&handle, group.get(), layout, nullptr, topk, nullptr);
  };
  const OwnedGroup huge = createGroup(trial.rank, testConfigFor(trial.fit({.tokens = 65536, .hidden = 1 << 20})));
  expectError(init(huge, NCCL_EP_LAYOUT_RANK_MAJOR, 4), ncclInvalidUsage, "the limit is 68719476736");
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  expectError(init(group, NCCL_EP_LAYOUT_FLAT, 4), ncclInvalidArgument, "layout is 3");
  expectError(init(group, NCCL_EP_LAYOUT_RANK_MAJOR, 65), ncclInvalidArgument, "limit of 64");
  expectError(init(group, NCCL_EP_LAYOUT_EXPERT_MAJOR, 8 + trial.rank.index()), ncclInvalidUsage,
              "the size of the buffers");
  if (trial.target().emulated) {
    if (trial.rank.index() == 1) emulatorApi().lanewayEmulatorLimitAllocations(1 << 20);
    expectError(init(group, NCCL_EP_LAYOUT_RANK_MAJOR, 4), ncclUnhandledCudaError, "cannot allocate a window");
    emulatorApi().lanewayEmulatorLimitAllocations(SIZE_MAX);
  }
  checkOn(trial, group, Workload(trial.fit(), trial.seed));
}

void differentCalls(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  const Layer layer(trial.rank, Workload(trial.fit({.hidden = 32 << trial.rank.index()}), trial.seed));
  const OwnedHandle handle = initHandle(group, trial.fit());
  layer.update(handle);
  trial.rank.meet();
  layer.startDispatch(handle);
  trial.rank.meet();
  expectIncident(group, LANEWAY_INCIDENT_MISMATCH, 1, 1 - trial.rank.index());
  expectError(ncclEpComplete(handle.get(), nullptr, nullptr), ncclInvalidUsage, "top-k");
}

// Servers give padding, and experts that compute nothing, the id of a real expert with a weight of 0.
void repeatsBeyondTheRoom(const Trial& trial) {
  Shape shape = trial.fit({.tokens = 4, .expertMajor = true});
  Workload padded(shape, trial.seed);
  for (int home = 0; home < shape.ranks; ++home)
    std::ranges::copy(std::array{1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0}, padded.ids(home).begin());
  checkOn(trial, createGroup(trial.rank, testConfigFor(shape)), padded);
  for (const int topk : {3, 35}) {
    shape = trial.fit({.tokens = 21,
                       .hidden = 16,
                       .experts = 40,
                       .topk = topk,
                       .expertMajor = true,
                       .combinedAs = topk == 3 ? LANEWAY_QUANT_NVFP4 : LANEWAY_QUANT_NONE});
    Workload crowded(shape, trial.seed);
    for (int home = 0; home < shape.ranks; ++home) {
      for (int64_t& id : crowded.ids(home)) id = id % 4 == 0 ? id : id % 2 * 13;
    }
    const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
    checkOn(trial, group, crowded, {.sendOnly = topk == 3});
    expectIncident(group, LANEWAY_INCIDENT_NONE, 0, -1);
  }
}

// One token, whose two experts return a row of fours and a row of zeros with one `other` value.
void fp4CornerCases(const Trial& trial) {
  const Shape shape{.ranks = 1,
                    .tokens = 1,
                    .hidden = 32,
                    .experts = 2,
                    .topk = 2,
                    .expertMajor = true,
                    .lowLatency = true,
                    .combinedAs = LANEWAY_QUANT_NVFP4};
  Workload workload(shape, trial.seed);
  std::ranges::copy(std::array{0, 1}, workload.ids(0).begin());
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const OwnedHandle handle = initHandle(group, shape);
  Layer layer(trial.rank, workload);
  DeviceTensor scales(trial.rank.stream(), ncclFloat32, {2, 1, 1});
  layer.weights.writeNumbers([](size_t /*index*/) { return 1; });
  for (const bool callersScales : {false, true}) {
    for (const double other : {0.0, 1e-38, std::nan(""), HUGE_VAL}) {
      layer.results.writeNumbers([&](size_t index) { return index < 32 ? 4 : index == 50 ? other : 0; });
      scales.writeNumbers([&](size_t row) { return 2688 / (row == 0 ? 4 : other); });
      layer.combineInputs.scales = callersScales ? scales.get() : nullptr;
      layer.queueAll(handle);
      const std::vector<double> sum = layer.combined.readNumbers();
      expect(sum[0] == 4 && (std::isfinite(other) ? sum[18] == 4 : std::isnan(sum[18])), "4 and {} gave {}, beside {}",
             other, sum[18], sum[0]);
    }
  }
}

void inputsAreFreeAfterSending(const Trial& trial) {
  for (const bool expertMajor : {false, true}) {
    const Shape shape = trial.fit({.expertMajor = expertMajor});
    const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
    const Layer layer(trial.rank, Workload(shape, trial.seed), {.sendOnly = true});
    const OwnedHandle handle = initHandle(group, shape);
    layer.update(handle);
    sendInTurn(trial, [&] { layer.startDispatch(handle); });
    layer.tokens.zero();
    layer.ids.zero();
    if (!expertMajor) layer.weights.zero();
    sendInTurn(trial, [&] { layer.complete(handle); });
    layer.checkDispatch();
    sendInTurn(trial, [&] { layer.startCombine(handle); });
    layer.results.zero();
    sendInTurn(trial, [&] { layer.complete(handle); });
    writeResults(layer.results, layer.reference(), layer.reference().received(trial.rank.index()).rows);
    layer.checkCombine();
    trial.rank.meet();
  }
}

}  // namespace

std::vector<Scenario> lowLatencyScenarios() {
  return {
      {"rows of any size", 4, anyHiddenSize, kLowLatency | kProtocol},
      {"a send waits for nobody and does all of the sending", 4, sendOnly, kLowLatency | kProtocol},
      {"ncclEpComplete on another stream", 2, completeOnAnotherStream, kLowLatency | kProcessesOnly},
      {"lanes share the tokens of a small batch", 4, lanesShareTokens, kLowLatency | kProtocol | kHeavy | kWideWarps},
      {"NVFP4 with the caller's scales", 4, fp4WithCallersScales, kLowLatency},
      {"outputs in windows", 4, windowOutputs, kLowLatency | kProtocol},
      {"zero_copy demands a window", 4, zeroCopyDemandsAWindow, kLowLatency},
      {"every split of attention and expert ranks", 4, attentionRanks, kLowLatency},
      {"buffers grow and old graphs stay valid", 4, buffersGrow, kLowLatency | kHeavy},
      {"a fixed buffer size", 4, fixedBuffers, kLowLatency | kFixedRanks},
      {"bad configs and handles", 4, badConfigsAndHandles, kLowLatency | kFixedRanks},
      {"ranks make different calls", 2, differentCalls, kLowLatency | kFixedRanks},
      {"a batch names an expert more often than it has rows", 4, repeatsBeyondTheRoom, kLowLatency | kProtocol},
      {"NVFP4 keeps NaN, and zero and tiny rows are zeros", 1, fp4CornerCases, kLowLatency | kFixedRanks},
      {"inputs are free after sending", 2, inputsAreFreeAfterSending, kLowLatency},
  };
}

}  // namespace laneway
