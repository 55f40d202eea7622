// A kernel of the caller's follows a dispatch, or feeds a combine, from another stream.
#include "tests/scenarios/clients.h"
#include "tests/scenarios/mistakes.h"

namespace laneway {
namespace {

// Its rows have two parts of 1024 columns.
constexpr Shape kShape{.ranks = 2, .tokens = 12, .hidden = 2048, .expertMajor = true, .alignment = 8};
constexpr int kRowsPerPart = 4;

lanewayWatch_t watchOf(const OwnedGroup& group) {
  lanewayWatch_t watch{};
  expectSuccess(lanewayGetWatch(group.get(), &watch));
  return watch;
}

// A layer whose received rows are the copy that a client makes of a dispatch's.
class Followed {
 public:
  Followed(const Trial& trial, const OwnedGroup& group, const Workload& workload, const CallStyle& style)
      : layer(trial.rank, workload, style),
        handle(initHandle(group, workload.shape())),
        client(trial, "follow"),
        output_(trial.rank.stream(), workload.shape().dtype,
                {layer.receivedTokens.rows(), static_cast<size_t>(workload.shape().hidden)}),
        report_(trial.rank.stream(), ncclInt32, {2}),
        call_{output_.data(),
              layer.receivedTokens.data(),
              layer.dispatchSignal.flags.data(),
              style.signalRows,
              static_cast<int>(layer.reference().received(trial.rank.index()).rows.size()),
              static_cast<int>(workload.shape().rowBytes()),
              report_.data(),
              watchOf(group)} {
    layer.dispatchOutputs.tokens = output_.get();
    trial.rank.meet();
    layer.update(handle);
    trial.rank.meet(client.stream());
  }

  void follow() const { client.launch(call_); }
  // Waits for the client.
  std::vector<double> report() const {
    client.stream().synchronize();
    return report_.readNumbers();
  }

  Layer layer;
  OwnedHandle handle;
  Client client;

 private:
  DeviceTensor output_;
  DeviceTensor report_;
  ClientCall call_;
};

void checkFollowing(const Trial& trial, const Shape& shape, const ncclEpGroupConfig_t& config, const CallStyle& style) {
  const OwnedGroup group = createGroup(trial.rank, config);
  for (const bool clientFirst : {false, true}) {
    const Followed followed(trial, group, Workload(shape, trial.seed), style);
    if (clientFirst) followed.follow();
    followed.layer.dispatch(followed.handle);
    if (!clientFirst) followed.follow();
    trial.rank.meet(followed.client.stream());
    followed.layer.checkDispatch();
  }
}

void dispatchSignal(const Trial& trial) {
  Shape shape = kShape;
  shape.capacity = 160;
  checkFollowing(trial, shape, testConfigFor(shape), {.signalRows = kRowsPerPart});
  checkFollowing(trial, shape, testConfigFor(shape), {.signalRows = 16, .inputInWindow = true});
  shape.capacity = 24;
  checkFollowing(trial, shape, droppingConfigFor(shape), {.signalRows = kRowsPerPart});
  shape.capacity = 0;
  shape.eager = shape.backward = true;
  checkFollowing(trial, shape, testConfigFor(shape), {.signalRows = 1});
}

// Each token names one expert, and the later ones have the earlier tokens. In the order of tokens, the first expert's
// rows would come last.
void expertsComeInOrder(const Trial& trial) {
  constexpr int kTokensEach = 256;
  constexpr int kLocal = 8;
  const Shape shape{
      .ranks = 2, .tokens = kLocal * kTokensEach, .hidden = 64, .experts = 2 * kLocal, .topk = 1, .expertMajor = true};
  Workload workload(shape, trial.seed);
  for (int home = 0; home < 2; ++home) {
    for (int token = 0; token < shape.tokens; ++token)
      workload.ids(home)[token] = token % 2 * kLocal + kLocal - 1 - token / kTokensEach;
  }
  ncclEpGroupConfig_t config = testConfigFor(shape, 1);
  config.ht_flow = NCCL_EP_HT_FLOW_PULL_PUSH;
  const OwnedGroup group = createGroup(trial.rank, config);
  // The machine may hold up the client for a whole call.
  bool early = false;
  for (int attempt = 0; attempt < 20 && trial.sum(early ? 1 : 0) != 2; ++attempt) {
    const Followed followed(trial, group, workload, {.signalRows = kTokensEach});
    followed.follow();
    followed.layer.dispatch(followed.handle);
    trial.rank.meet(followed.client.stream());
    followed.layer.checkDispatch();
    early = early || followed.report()[1] == 1;
  }
  expect(early, "the first expert's rows were never flagged before the last one's had come");
}

// On one group, which is made for the first shape.
void checkSignalled(const Trial& trial, const std::vector<Shape>& shapes, const CallStyle& style) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shapes[0]));
  for (const Shape& shape : shapes) checkOn(trial, group, Workload(shape, trial.seed), style);
}

void everyKindOfRow(const Trial& trial) {
  const Shape usual = trial.fit({.hidden = 640, .expertMajor = true, .alignment = 4});
  std::vector shapes(7, usual);
  shapes[1].quantization = LANEWAY_QUANT_FP8_BLOCK128;
  shapes[1].columnMajorScales = true;
  shapes[2].dispatchRecipe = NCCL_EP_DISP_QUANT_FWD;
  shapes[2].hidden /= 2;
  shapes[3].backward = shapes[3].weighted = shapes[4].weighted = true;
  shapes[5].unusedRows = LANEWAY_UNUSED_ROWS_ALL;
  shapes[6].unusedRows = LANEWAY_UNUSED_ROWS_UNTOUCHED;
  for (const bool window : {false, true})
    checkSignalled(trial, shapes,
                   {.signalRows = window ? 16 : 2, .signalColumns = window ? 256 : 512, .inputInWindow = window});
}

void longRowsAndBatches(const Trial& trial) {
  Shape wide = trial.fit({.ranks = 2, .tokens = 7, .hidden = 20000, .expertMajor = true});
  checkSignalled(trial, {wide}, {.signalRows = 4, .signalColumns = 4096});
  wide.backward = wide.weighted = true;
  checkSignalled(trial, {wide}, {.signalRows = 1, .signalColumns = 1280, .inputInWindow = true});
  // It takes several rounds to stage, and has more flags than the rank has counters.
  const Shape tall = trial.fit({.ranks = 2, .tokens = 2500, .hidden = 8, .topk = 2, .expertMajor = true});
  for (const bool window : {false, true})
    checkSignalled(trial, {tall}, {.signalRows = 1, .signalColumns = 256, .inputInWindow = window});
}

// The others then take their rings.
void someRanksHaveNoSignal(const Trial& trial) {
  Shape shape = trial.fit({.expertMajor = true, .alignment = 2});
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const bool first = trial.rank.index() == 0;
  checkOn(trial, group, Workload(shape, trial.seed), {.signalRows = first ? 2 : 0, .inputInWindow = true});
  checkOn(trial, group, Workload(shape, trial.seed), {.signalRows = first ? 1 : 4});
  shape.backward = shape.weighted = true;
  checkOn(trial, group, Workload(shape, trial.seed), {.signalRows = first ? 0 : 2});
}

void eachTokenCrossesOnce(const Trial& trial) {
  const Shape shape = trial.fit({.hidden = 512, .expertMajor = true});
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const OwnedHandle handle = initHandle(group, shape);
  const auto trafficWith = [&](const CallStyle& style) {
    const Layer layer(trial.rank, Workload(shape, trial.seed), style);
    trial.rank.meet();
    layer.update(handle);
    takeTraffic(trial);
    layer.dispatch(handle);
    layer.combine(handle);
    const std::vector<LanewayLinkTraffic> traffic = takeTraffic(trial);
    trial.rank.meet();
    return traffic;
  };
  const auto plain = trafficWith({});
  const auto signalled = trafficWith({.signalRows = 8, .signalColumns = 256});
  for (int peer = 0; peer < shape.ranks; ++peer) {
    expect(peer == trial.rank.index() || (plain[peer].loadedBytes == signalled[peer].loadedBytes &&
                                          plain[peer].storedBytes == signalled[peer].storedBytes),
           "signals change the bytes on the link to rank {}", peer);
  }
}

void combineSignal(const Trial& trial) {
  for (const auto& [backward, columns] : {std::pair(false, 1024), {true, 256}}) {
    Shape shape = kShape;
    shape.backward = backward;
    const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
    const OwnedHandle handle = initHandle(group, shape);
    Layer layer(trial.rank, Workload(shape, trial.seed), {.signalColumns = columns});
    DeviceTensor input(trial.rank.stream(), shape.dtype, {layer.results.rows(), static_cast<size_t>(shape.hidden)});
    layer.combineInputs.tokens = input.get();
    layer.combineSignal.flags.poison();
    // Across teams the combine waits for all flags. To ThreadSanitizer, looking for its sums is a race.
#ifdef __SANITIZE_THREAD__
    const bool awaitsSums = false;
#else
    const bool awaitsSums = !trial.target().acrossTeams();
#endif
    const Client client(trial, "feed");
    trial.rank.meet();
    layer.update(handle);
    trial.rank.meet(client.stream());
    layer.combine(handle);
    client.launch({.from = layer.results.data(),
                   .to = input.data(),
                   .flags = layer.combineSignal.flags.data(),
                   .granularity = 2 * columns,
                   .rows = static_cast<int>(layer.reference().received(trial.rank.index()).rows.size()),
                   .rowBytes = static_cast<int>(shape.rowBytes()),
                   .sums = layer.combined.data(),
                   .sumRows = awaitsSums ? shape.tokens : 0});
    trial.rank.meet(client.stream());
    layer.checkCombine();
  }
}

// After that the group has failed, and a dispatch that was already queued still sets its flags.
void flagNeverComes(const Trial& trial) {
  const Variable timeout(trial, "NCCL_EP_TIMEOUT_MS", "2000");
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(kShape));
  const OwnedHandle handle = initHandle(group, kShape);
  const Layer layer(trial.rank, Workload(kShape, trial.seed), {.signalRows = 1, .signalColumns = 1024});
  layer.combineSignal.flags.writeNumbers(
      [&](size_t part) { return part == 1 && trial.rank.index() == 1 ? -1 : static_cast<double>(part); });
  trial.rank.meet();
  layer.update(handle);
  // So that rank 1 is the first to give up.
  if (trial.rank.index() != 1) std::this_thread::sleep_for(std::chrono::seconds(1));
  layer.combine(handle);
  layer.dispatch(handle);
  trial.rank.meet();
  expectFailure(trial, group, LANEWAY_INCIDENT_NO_SIGNAL, 1, "flag 1 of combine_signal");
  layer.dispatchSignal.expectSet(layer.dispatchSignal.flags.rows());
  expect(layer.dispatchCounters.total.readNumbers()[0] == 0, "a failed dispatch claims rows");
}

// No dispatch is launched, so nothing sets a flag.
void failureReleasesWaiters(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(kShape));
  const Workload workload(kShape, trial.seed);
  Workload wrong = workload;
  wrong.ids(1)[0] = kShape.experts;
  const Layer other(trial.rank, wrong);
  const Followed followed(trial, group, workload, {.signalRows = kRowsPerPart});
  followed.follow();
  other.update(followed.handle);
  trial.rank.meet(followed.client.stream());
  expect(followed.report()[0] == 0, "a tile has come without a dispatch");
  expectFailure(trial, group, LANEWAY_INCIDENT_BAD_EXPERT, 1, "expert id");
}

// Rank 1 waits for its tiles before it launches their dispatch.
void tileNeverComes(const Trial& trial) {
  const Variable timeout(trial, "NCCL_EP_TIMEOUT_MS", "1500");
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(kShape));
  const Followed followed(trial, group, Workload(kShape, trial.seed), {.signalRows = kRowsPerPart});
  trial.rank.index() == 1 ? followed.follow() : trial.rank.meetOnHost();
  trial.rank.meet(followed.client.stream());
  replay(trial, [&] { followed.layer.combine(followed.handle); });
  expectFailure(trial, group, LANEWAY_INCIDENT_NO_SIGNAL, 1, "flag 0 of dispatch_signal");
  expectAllNan(followed.layer.combined);
}

void oneCombineHasNoSignal(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(kShape));
  const OwnedHandle handle = initHandle(group, kShape);
  const Layer layer(trial.rank, Workload(kShape, trial.seed), {.signalColumns = 1024 * trial.rank.index()});
  trial.rank.meet();
  layer.update(handle);
  layer.combine(handle);
  trial.rank.meet();
  expectError(ncclEpComplete(handle.get(), nullptr, nullptr), ncclInvalidUsage, "different calls");
  expectAllNan(layer.combined);
}

void badSignals(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(kShape));
  Layer layer(trial.rank, Workload(kShape, trial.seed));
  OwnedHandle handle = initHandle(group, kShape);
  layer.run(handle);
  OwnedSignal owned(trial.rank.stream(), 1, 1);
  layer.dispatchOutputs.dispatch_signal = layer.combineInputs.combine_signal = &owned.signal;
  const auto dispatch = [&](int granularity) {
    owned.signal.granularity = granularity;
    return ncclEpDispatch(handle.get(), &layer.dispatchInputs, &layer.dispatchOutputs, nullptr, nullptr, nullptr);
  };
  const auto combine = [&](int granularity) {
    owned.signal.granularity = granularity;
    return ncclEpCombine(handle.get(), &layer.combineInputs, &layer.combineOutputs, &layer.combineConfig, nullptr);
  };
  expectError(dispatch(0), kArgument, "must be positive");
  expectError(dispatch(3), kArgument, "power of two");
  expectError(dispatch(16), kArgument, "divides the alignment, 8");
  expectError(dispatch(8), kArgument, "has 1 entries");
  expectError(combine(512), kArgument, "multiple of 1024");
  expectError(combine(1024), kArgument, "has 1 entries, but it needs 2");
  owned.signal.granularity = 128;
  expectError(lanewayCombine(handle.get(), &layer.combineInputs, &layer.combineOutputs, nullptr, nullptr), kArgument,
              "multiple of 256");
  layer.combineConfig.quant_recipe = NCCL_EP_COMB_QUANT_MXFP8;
  expectError(combine(2048), kArgument, "neither a quant_recipe");
  owned.signal.unit = NCCL_EP_SIGNAL_UNIT_COLUMNS;
  expectError(dispatch(8), kArgument, "NCCL_EP_SIGNAL_UNIT_ROWS");
  owned.signal.magic = 0;
  expectError(dispatch(8), kArgument, "dispatch_signal.magic");
  owned.signal.magic = NCCL_EP_MAGIC;
  handle = initHandle(group, {.ranks = 2});
  trial.rank.meet();
  layer.update(handle);
  expectError(combine(2048), kArgument, "needs the expert-major layout");
  trial.rank.meet();
}

}  // namespace

std::vector<Scenario> signalScenarios() {
  return {
      {"a kernel follows a dispatch", 2, dispatchSignal, kProtocol | kFixedRanks},
      {"a kernel feeds a combine", 2, combineSignal, kProtocol | kFixedRanks},
      {"a combine's flag never comes", 2, flagNeverComes, kFixedRanks,
       "rank 1 waited 2 s for flag 1 of combine_signal"},
      {"signals: experts come in order", 2, expertsComeInOrder, kFixedRanks | kOneTeam | kEmulatorOnly},
      {"signals with every kind of row", 4, everyKindOfRow, kProtocol | kWideWarps},
      {"signals with long rows and batches", 2, longRowsAndBatches, kFixedRanks | kWideWarps},
      {"signals on some ranks only", 4, someRanksHaveNoSignal, kProtocol},
      {"signals: each token crosses once", 4, eachTokenCrossesOnce, kOneTeam | kEmulatorOnly},
      {"signals: a failure releases the waiters", 2, failureReleasesWaiters, kFixedRanks},
      {"signals: a tile never comes", 2, tileNeverComes, kFixedRanks, "waited 3 s for flag 0 of dispatch_signal"},
      {"signals: one combine has none", 2, oneCombineHasNoSignal, kFixedRanks | kOneTeam},
      {"bad signals", 2, badSignals, kFixedRanks},
  };
}

}  // namespace laneway
