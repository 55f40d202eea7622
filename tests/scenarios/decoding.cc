// What a decoding server asks of low latency: packed rows, and two micro-batches in flight.
#include <algorithm>
#include <deque>

#include "runtime/format.h"
#include "tests/scenarios/common.h"
#include "tools/workload/graph.h"

namespace laneway {
namespace {

constexpr Shape kPacked{.expertMajor = true, .alignment = 8, .packed = true};

// Every token names the first rank's experts, which is the most that can come.
void packedRowsFit(const Trial& trial) {
  for (const int tokens : {8, 40}) {
    Shape shape = trial.fit(kPacked);
    shape.tokens = tokens;
    shape.alignment = 1;
    Workload workload(shape, trial.seed);
    for (int home = 0; home < shape.ranks; ++home) {
      for (int index = 0; index < tokens * shape.topk; ++index)
        workload.ids(home)[index] = index % shape.localExperts();
    }
    expect(shape.rowCapacity() == shape.ranks * tokens * shape.topk, "the tensor has {} rows", shape.rowCapacity());
    checkOn(trial, createGroup(trial.rank, testConfigFor(shape)), workload);
  }
}

void packedRowsOverflow(const Trial& trial) {
  const Shape shape = trial.fit(kPacked);
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  Layer layer(trial.rank, Workload(shape, trial.seed));
  const OwnedHandle handle = initHandle(group, shape);
  const size_t rows = layer.receivedTokens.rows();
  for (DeviceTensor* tensor : {&layer.receivedTokens, &layer.receivedWeights}) {
    if (trial.rank.index() == 0) tensor->setRows(8);
  }
  layer.combined.zero();
  replay(trial, [&] { layer.queueAll(handle); });
  expectFailure(trial, group, LANEWAY_INCIDENT_SHORT_TENSOR, 0, " 8 ");
  expectAllNan(layer.combined);
  if (trial.rank.index() == 0) {
    expectNoRows(layer.dispatchCounters);
    layer.receivedTokens.setRows(rows);
    layer.receivedTokens.readRows(
        [](size_t row, std::span<const char> bytes) { expect(row < 8 || isPoison(bytes), "row {} was written", row); });
  }
  trial.rank.meet();
}

void packedArguments(const Trial& trial) {
  const Shape shape = trial.fit(kPacked);
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  lanewayHandleOptions_t options{sizeof(options), 0, 0, 1};
  ncclEpHandle_t made = nullptr;
  expectError(lanewayInitHandle(&made, group.get(), NCCL_EP_LAYOUT_RANK_MAJOR, nullptr, &options, shape.topk, nullptr),
              ncclInvalidUsage, "options.packed needs");
  Layer layer(trial.rank, Workload(shape, trial.seed));
  const OwnedHandle handle = initHandle(group, shape);
  layer.run(handle);
  layer.dispatchInputs.topk_weights = nullptr;
  expectError(ncclEpDispatch(handle.get(), &layer.dispatchInputs, &layer.dispatchOutputs, nullptr, nullptr, nullptr),
              ncclInvalidArgument, "inputs.topk_weights");
  layer.combineInputs.topk_weights = layer.receivedWeights.get();
  expectError(ncclEpCombine(handle.get(), &layer.combineInputs, &layer.combineOutputs, nullptr, nullptr),
              ncclInvalidArgument, "takes outputs.topk_weights");
  trial.rank.meet();
}

// Two micro-batches of several layers, each of which is completed only after the other's next call has been sent.
void checkMicroBatches(const Trial& trial, bool masks) {
  constexpr int kLayers = 6;
  ncclEpGroupConfig_t config = testConfigFor(trial.fit());
  config.enable_mask = masks ? 1 : 0;
  const OwnedGroup group = createGroup(trial.rank, config);
  std::deque<Layer> layers;
  std::vector<OwnedHandle> handles;
  for (int index = 0; index < kLayers; ++index) {
    const Shape shape = trial.fit({.expertMajor = index % 3 != 2, .packed = index % 3 == 0});
    layers.emplace_back(trial.rank, Workload(shape, trial.seed + index), CallStyle{.sendOnly = true});
    handles.push_back(initHandle(group, shape));
    layers.back().update(handles.back());
  }
  const auto queue = [&](bool dawdles) {
    const auto complete = [&](int index) {
      if (dawdles && index >= 0) dawdle(trial, index % trial.rank.ranks(), std::chrono::milliseconds(10));
      if (index >= 0) layers[index].complete(handles[index]);
    };
    for (int first = 0; first < kLayers; first += 2) {
      for (const int index : {first, first + 1}) {
        complete(index - 2);
        layers[index].startDispatch(handles[index]);
      }
      for (const int index : {first, first + 1}) {
        complete(index);
        layers[index].startCombine(handles[index]);
      }
    }
    // The ranks need not complete in one order.
    for (const int last : {0, 1}) complete(kLayers - 1 - (last + trial.rank.index()) % 2);
  };
  trial.rank.meet();
  queue(/*dawdles=*/true);
  for (Layer& layer : layers) layer.checkAll();
  for (Layer& layer : layers)
    layer.load(Workload(layer.workload().shape(), trial.seed + (&layer == &layers[0] ? 101 : 100)));
  trial.rank.meet();
  const Graph graph(trial.rank, [&] { queue(/*dawdles=*/false); });
  trial.rank.meet();
  for (int replays = 0; replays < 2; ++replays) graph.launch();
  for (Layer& layer : layers) layer.checkAll();
  trial.rank.meet();
}

void twoInFlight(const Trial& trial) { checkMicroBatches(trial, /*masks=*/false); }
void twoInFlightWithMasks(const Trial& trial) { checkMicroBatches(trial, /*masks=*/true); }

void noMoreThanTwo(const Trial& trial) {
  const Shape shape = trial.fit();
  ncclEpGroupConfig_t config = testConfigFor(shape);
  for (const bool roomy : {true, false}) {
    config.rdma_buffer_size = roomy ? 0 : 100'000;
    const OwnedGroup group = createGroup(trial.rank, config);
    std::deque<Layer> layers;
    std::vector<OwnedHandle> handles;
    for (int index = 0; index < 3; ++index) {
      layers.emplace_back(trial.rank, Workload(shape, trial.seed + index), CallStyle{.sendOnly = true});
      handles.push_back(initHandle(group, shape));
      layers.back().update(handles.back());
    }
    const auto expectRefusal = [&](int index, bool sendOnly, std::string_view words) {
      const Layer& layer = layers[index];
      expectError(ncclEpDispatch(handles[index].get(), &layer.dispatchInputs, &layer.dispatchOutputs, nullptr,
                                 sendOnly ? &layer.dispatchConfig : nullptr, nullptr),
                  ncclInvalidUsage, words);
    };
    // Each rank sends both before any other has begun, so neither send waits for a peer.
    for (int sender = 0; sender < shape.ranks; ++sender) {
      trial.rank.meet();
      for (int index = 0; sender == trial.rank.index() && index < (roomy ? 2 : 1); ++index)
        layers[index].startDispatch(handles[index]);
    }
    trial.rank.meet();
    expectRefusal(2, /*sendOnly=*/true, roomy ? "Only one more" : "no room for a second");
    layers[1].complete(handles[1]);
    expectRefusal(2, /*sendOnly=*/true, "still pending");
    expectRefusal(2, /*sendOnly=*/false, "still pending");
    layers[0].complete(handles[0]);
    for (int index = 0; index < (roomy ? 2 : 1); ++index) layers[index].checkDispatch();
    trial.rank.meet();
  }
}

}  // namespace

std::vector<Scenario> decodingScenarios() {
  return {
      {"packed: the fullest routing fits", 4, packedRowsFit, kLowLatency | kProtocol},
      {"packed: more rows than the tensor has", 4, packedRowsOverflow, kLowLatency},
      {"packed: bad arguments", 2, packedArguments, kLowLatency | kOneTeam},
      {"in flight: two micro-batches", 4, twoInFlight, kLowLatency | kProtocol},
      {"in flight: two micro-batches with masks", 4, twoInFlightWithMasks, kLowLatency | kProtocol},
      {"in flight: no more than two", 4, noMoreThanTwo, kLowLatency | kOneTeam},
  };
}

}  // namespace laneway
