// High throughput with the received rows in windows.
#include "tests/scenarios/common.h"

namespace laneway {
namespace {

// Each rank's tensors lie elsewhere in their windows.
CallStyle inWindows(const Trial& trial) {
  return {.tokensInWindow = true,
          .scalesInWindow = true,
          .resultsInWindow = true,
          .skippedBytes = 48 * static_cast<size_t>(trial.rank.index())};
}

void everyMode(const Trial& trial) {
  for (const Shape& shape : std::initializer_list<Shape>{{},
                                                         {.dtype = ncclFloat16, .backward = true},
                                                         {.dtype = ncclFloat32, .weighted = true},
                                                         {.combinedAs = LANEWAY_QUANT_MXFP8},
                                                         {.dispatchRecipe = NCCL_EP_DISP_QUANT_FWD},
                                                         {.hidden = 96, .quantization = LANEWAY_QUANT_MXFP8}}) {
    checkBothLayouts(
        trial, shape, [](Workload& workload) { workload.shortenBatch(2, 1); }, kUsualSms, inWindows(trial));
  }
}

void otherShapes(const Trial& trial) {
  for (const Shape& shape :
       std::initializer_list<Shape>{{.tokens = 9, .hidden = 32768}, {.tokens = 200, .hidden = 8}, {.topk = 1}}) {
    checkOn(trial, createGroup(trial.rank, testConfigFor(trial.fit(shape))), Workload(trial.fit(shape), trial.seed),
            inWindows(trial));
  }
  for (const bool backward : {false, true}) {
    const Shape shape = trial.fit({.capacity = 70, .backward = backward});
    checkOn(trial, createGroup(trial.rank, droppingConfigFor(shape)), Workload(shape, trial.seed), inWindows(trial));
  }
}

// Ranks that receive little finish early, and go on to overwrite what the others may still be using.
void callsFollowEachOther(const Trial& trial) {
  const Shape shape = trial.fit({.topk = 1});
  Workload workload(shape, trial.seed);
  for (int home = 0; home < shape.ranks; ++home) workload.shortenBatch(home, home == 3 ? shape.tokens : 0);
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  Layer layer(trial.rank, workload, inWindows(trial));
  const OwnedHandle handle = initHandle(group, shape);
  const Stream& stream = trial.rank.stream();
  const size_t bytes = shape.rowCapacity() * shape.rowBytes();
  const DeviceMemory results = allocateDevice(bytes);
  stream.copy(results.get(), layer.results.data(), bytes);
  trial.rank.meet();
  layer.update(handle);
  for (int slow = 0; slow < 4; ++slow) {
    dawdle(trial, slow);
    stream.fill(layer.receivedTokens.data(), ~0U, bytes);
    layer.dispatch(handle);
    dawdle(trial, slow);
    stream.copy(layer.results.data(), results.get(), bytes);
    layer.combine(handle);
    stream.fill(layer.results.data(), ~0U, bytes);
    stream.synchronize();
    trial.rank.meetOnHost();
    stream.copy(layer.results.data(), results.get(), bytes);
    layer.checkAll();
    stream.fill(layer.results.data(), ~0U, bytes);
    trial.rank.meet();
  }
}

// The call then takes the rings, whatever the others pass.
void ranksDiffer(const Trial& trial) {
  const Shape shape = trial.fit();
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const OwnedHandle handle = initHandle(group, shape);
  Layer first(trial.rank, Workload(shape, trial.seed), inWindows(trial));
  Layer second(trial.rank, Workload(shape, trial.seed), inWindows(trial));
  (trial.rank.index() == 1 ? first : second).run(handle);
  const Layer& unused = trial.rank.index() == 1 ? second : first;
  unused.receivedTokens.readRows([](size_t row, std::span<const char> bytes) {
    expect(isPoison(bytes), "row {} of another window was written", row);
  });

  first.load(Workload(shape, trial.seed + 1));
  if (trial.rank.index() == 2) {
    first.receivedTokens.forgetWindow();
    first.results.forgetWindow();
  }
  first.run(handle);
  trial.rank.meet();
}

// A dispatch stores each row once and loads only weights, and a combine loads each row once and stores none.
void rowsCrossOnce(const Trial& trial) {
  const Shape shape = trial.fit();
  const int self = trial.rank.index();
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const Layer layer(trial.rank, Workload(shape, trial.seed), inWindows(trial));
  const OwnedHandle handle = initHandle(group, shape);
  layer.update(handle);
  takeTraffic(trial);
  layer.dispatch(handle);
  const auto out = takeTraffic(trial);
  layer.combine(handle);
  const auto back = takeTraffic(trial);
  constexpr size_t kOfferBytes = 24 * kUsualSms;
  for (int peer = 0; peer < shape.ranks; ++peer) {
    if (peer == self) continue;
    const size_t sent =
        std::ranges::count(layer.reference().received(peer).rows, self, &ReceivedRow::home) * shape.rowBytes();
    const size_t weights = std::ranges::count(layer.reference().received(self).rows, peer, &ReceivedRow::home) *
                           shape.topk * sizeof(float);
    expect(out[peer].storedBytes == sent + kOfferBytes && out[peer].loadedBytes == weights,
           "dispatch stored {} bytes on rank {} and loaded {}", out[peer].storedBytes, peer, out[peer].loadedBytes);
    expect(back[peer].loadedBytes == sent && back[peer].storedBytes == kOfferBytes,
           "combine loaded {} bytes from rank {} and stored {}", back[peer].loadedBytes, peer, back[peer].storedBytes);
  }
  trial.rank.meet();
}

void rulesForWindows(const Trial& trial) {
  const Shape shape = trial.fit({.dispatchRecipe = NCCL_EP_DISP_QUANT_FWD});
  ncclEpGroupConfig_t config = testConfigFor(shape);
  config.zero_copy = NCCL_EP_ZERO_COPY_ON;
  const OwnedGroup group = createGroup(trial.rank, config);
  const OwnedHandle handle = initHandle(group, shape);
  Layer layer(trial.rank, Workload(shape, trial.seed), inWindows(trial));
  layer.run(handle);
  const auto dispatch = [&] {
    return ncclEpDispatch(handle.get(), &layer.dispatchInputs, &layer.dispatchOutputs, nullptr, &layer.dispatchConfig,
                          nullptr);
  };
  layer.receivedScales.forgetWindow();
  expectError(dispatch(), ncclInvalidArgument, "Make both windows or neither");
  layer.receivedTokens.forgetWindow();
  expectError(dispatch(), ncclInvalidArgument, "outputs.tokens is not a window");
  layer.results.get()->win_offset = size_t{2} << 20;
  expectError(ncclEpCombine(handle.get(), &layer.combineInputs, &layer.combineOutputs, nullptr, nullptr),
              ncclInvalidArgument, "beyond its window");
  layer.results.forgetWindow();
  expectError(ncclEpCombine(handle.get(), &layer.combineInputs, &layer.combineOutputs, nullptr, nullptr),
              ncclInvalidArgument, "inputs.tokens is not a window");
  trial.rank.meet();
}

}  // namespace

std::vector<Scenario> windowScenarios() {
  return {
      {"windows in every mode", 4, everyMode, kProtocol},
      {"windows with wide, many and dropped rows", 4, otherShapes},
      {"windows are reused at once", 4, callsFollowEachOther, kProtocol | kWideWarps},
      {"ranks pass different windows, or none", 4, ranksDiffer, kProtocol},
      {"rows go straight to and from windows", 4, rowsCrossOnce, kEmulatorOnly | kOneTeam},
      {"the rules for windows", 4, rulesForWindows},
  };
}

}  // namespace laneway
