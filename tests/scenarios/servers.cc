// The call sequences of serving engines.
#include <deque>

#include "tests/scenarios/common.h"
#include "tools/workload/graph.h"

namespace laneway {
namespace {

// One rank-major handle. The output is a window in direct calls and a plain tensor in the graph, and quantized rows
// travel as narrower BF16 rows, whose bits may be anything, while combine has the full width.
void tensorRtLlm(const Trial& trial) {
  const Shape full = trial.fit({.hidden = 256});
  const auto narrowWorkload = [&](uint64_t seed) {
    Workload workload(trial.fit({.hidden = 72}), seed);
    workload.drawValuesFrom(std::array{std::numeric_limits<float>::quiet_NaN(), -0.0F, 0x1p-130F, 3.0F});
    return workload;
  };
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(full));
  Layer eager(trial.rank, narrowWorkload(trial.seed),
              {.idDtype = ncclInt32, .globalIds = true, .tokensInWindow = true});
  Layer captured(trial.rank, narrowWorkload(trial.seed), {.idDtype = ncclInt32, .globalIds = true});
  Layer wide(trial.rank, Workload(full, trial.seed));
  const OwnedHandle handle = initHandle(group, full);
  const auto queue = [&](const Layer& narrow) {
    narrow.update(handle);
    narrow.dispatch(handle);
    wide.combine(handle);
  };
  trial.rank.meet();
  const Graph graph(trial.rank, [&] { queue(captured); });
  for (int step = 0; step < 4; ++step) {
    Layer& narrow = step % 2 == 0 ? eager : captured;
    narrow.load(narrowWorkload(trial.seed + step));
    wide.load(Workload(full, trial.seed + step));
    trial.rank.meet();
    step % 2 == 0 ? queue(eager) : graph.launch();
    narrow.checkDispatch();
    wide.checkCombine();
    trial.rank.meet();
  }
}

// A handle for every layer of every step, in direct calls and in graphs. Rows are packed bytes.
void queueLayers(const Trial& trial, const OwnedGroup& group, std::deque<Layer>& layers) {
  constexpr int kRepeats = 20;
  for (int index = 0; index < kRepeats * std::ssize(layers); ++index) {
    const Layer& layer = layers[index % layers.size()];
    ncclEpHandle_t made = nullptr;
    expectSuccess(ncclEpCreateHandle(&made, group.get(), layer.workload().shape().layout(), layer.ids.get(),
                                     &layer.updateCounters.info, nullptr, trial.rank.stream().get()));
    const OwnedHandle handle(made);
    if (index >= std::ssize(layers)) {
      layer.dispatch(handle);
      continue;
    }
    ncclEpDispatchInputs_t inputs = layer.dispatchInputs;
    ncclEpDispatchOutputs_t outputs = layer.dispatchOutputs;
    std::array<ncclEpTensor_t, 2> packed{*inputs.tokens, *outputs.tokens};
    std::array<std::array<size_t, 3>, 2> sizes{};
    for (size_t side = 0; side < 2; ++side) {
      std::copy_n(packed[side].sizes, packed[side].ndim, sizes[side].begin());
      sizes[side][packed[side].ndim - 1] *= 2;
      packed[side].sizes = sizes[side].data();
      packed[side].datatype = ncclUint8;
    }
    inputs.tokens = packed.data();
    outputs.tokens = &packed[1];
    expectSuccess(ncclEpDispatch(made, &inputs, &outputs, &layer.dispatchCounters.info, &layer.dispatchConfig,
                                 trial.rank.stream().get()));
    layer.complete(handle);
    layer.combine(handle);
  }
}

// More handles come and go in each graph than the warm group has blocks for.
void flashInfer(const Trial& trial) {
  const Shape first = trial.fit({.tokens = 1200, .hidden = 8, .experts = 8});
  Shape second = first;
  second.expertMajor = trial.lowLatency;
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(first));
  const auto workloadOf = [&](const Shape& shape, uint64_t seed) {
    Workload workload(shape, seed);
    for (int home = 0; home < shape.ranks; ++home) workload.shortenBatch(home, 5);
    return workload;
  };
  std::deque<Layer> layers;
  for (const Shape& shape : {second, first})
    layers.emplace_back(trial.rank, workloadOf(shape, trial.seed), CallStyle{.sendOnly = shape.expertMajor});
  trial.rank.meet();
  initHandle(group, second);
  const uint64_t warm = infoOf(group).buffer_bytes;
  trial.rank.meet();
  const Graph graph(trial.rank, [&] { queueLayers(trial, group, layers); });
  for (int step = 0; step < 2; ++step) {
    for (Layer& layer : layers) layer.load(workloadOf(layer.workload().shape(), trial.seed + step + 1));
    trial.rank.meet();
    step == 0 ? graph.launch() : queueLayers(trial, group, layers);
    trial.rank.meet();
    for (const Layer& layer : layers) layer.checkAll();
  }
  expect(infoOf(group).buffer_bytes == warm, "a warm group allocated for a handle");
}

}  // namespace

std::vector<Scenario> serverScenarios() {
  return {
      {"the calls of TensorRT-LLM", 4, tensorRtLlm, kLowLatency},
      {"the calls of FlashInfer", 4, flashInfer, kBothAlgorithms | kHeavy},
  };
}

}  // namespace laneway
