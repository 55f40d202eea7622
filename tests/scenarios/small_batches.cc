// How low latency sends: with tags in a small batch, and pushed ahead of late ranks in a larger one.
#include <algorithm>
#include <thread>

#include "jit_templates/parameters.h"
#include "tests/harness/call_numbers.h"
#include "tests/scenarios/common.h"

namespace laneway {
namespace {

// The first call of a group has this number, and the two after the second sweep the tags.
constexpr uint32_t kFirstCall = kCallBeforeFirst + 1;

void skipTo(const Trial& trial, const OwnedGroup& group, uint32_t call) {
  trial.rank.meet();
  setNextCall(group.get(), call, trial.rank.stream());
  trial.rank.meet();
}

// On 4 SMs both calls have a limit of 16 tokens, so each call has homes with tags and without.
void mixedBatches(const Trial& trial) {
  const auto shorten = [](Workload& workload) {
    for (int home = 0; home < workload.shape().ranks; ++home)
      workload.shortenBatch(home, std::array{1, 40, 0, 16}[home % 4]);
  };
  for (const Shape& shape : {Shape{.hidden = 4104},
                             {.hidden = 1029, .dtype = ncclFloat16},
                             {.hidden = 256, .dispatchRecipe = NCCL_EP_DISP_QUANT_FWD},
                             {.hidden = 4352, .quantization = LANEWAY_QUANT_FP8_BLOCK128, .columnMajorScales = true},
                             {.hidden = 1000, .quantization = LANEWAY_QUANT_MXFP8, .packedScales = true}}) {
    Shape fitted = trial.fit(shape);
    fitted.expertMajor = true;
    const OwnedGroup group = createGroup(trial.rank, testConfigFor(fitted, /*sms=*/4));
    skipTo(trial, group, 2);
    for (const bool expertMajor : {true, false}) {
      fitted.expertMajor = expertMajor;
      Workload workload(fitted, trial.seed);
      shorten(workload);
      checkOn(trial, group, workload);
    }
  }
}

// Each row has every 16-bit pattern that could be a tag of these calls, in every position of a vector.
void everyBitPattern(const Trial& trial) {
  const Shape shape = trial.fit({.tokens = 8, .hidden = 8192 + 8});
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const Layer layer(trial.rank, Workload(shape, trial.seed));
  const OwnedHandle handle = initHandle(group, shape);
  for (int call = 0; call < 8; ++call) {
    const auto rowOf = [&](int home, size_t token) {
      std::vector<uint16_t> row(shape.hidden);
      for (size_t index = 0; index < row.size(); ++index)
        row[index] = index < 128 ? index / 8 - 4 + call % 2 : index + 8192 * token + call + home;
      const auto* bytes = reinterpret_cast<const char*>(row.data());
      return std::vector(bytes, bytes + shape.rowBytes());
    };
    layer.tokens.writeRows([&](size_t token, std::span<char> bytes) {
      std::ranges::copy(rowOf(trial.rank.index(), token), bytes.begin());
    });
    trial.rank.meet();
    layer.update(handle);
    layer.dispatch(handle);
    const std::vector<ReceivedRow>& rows = layer.reference().received(trial.rank.index()).rows;
    layer.receivedTokens.readRows([&](size_t index, std::span<const char> bytes) {
      expect(!rows[index].real() || std::ranges::equal(bytes, rowOf(rows[index].home, rows[index].token)),
             "row {} of call {} has other bits", index, call);
    });
    trial.rank.meet();
  }
}

// The same places are used by calls with the same tag, and by none between them. The second time they would be read
// before they are written, once with the call's number wrapped as well.
void tagsComeRound(const Trial& trial) {
  const Shape shape = trial.fit({.tokens = 12, .hidden = 512, .expertMajor = true});
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  Workload workload(shape, trial.seed);
  Workload idle = workload;
  for (int home = 0; home < shape.ranks; ++home) idle.shortenBatch(home, 0);
  checkOn(trial, group, workload);
  for (const uint32_t round : {1U << 16, 0U}) {
    checkOn(trial, group, idle);
    skipTo(trial, group, round + kFirstCall);
    workload.reseedData(trial.seed + 1 + round);
    Layer layer(trial.rank, workload);
    const OwnedHandle handle = initHandle(group, shape);
    trial.rank.meet();
    layer.update(handle);
    dawdle(trial, 1);
    layer.dispatch(handle);
    dawdle(trial, 2);
    layer.combine(handle);
    layer.checkAll();
    trial.rank.meet();
  }
}

// One rank sends only after the others have given up on it. What it writes reaches no tensor of theirs.
void lateWriter(const Trial& trial) {
  constexpr int kLate = 1;
  const Shape shape = trial.fit({.tokens = 4, .expertMajor = true});
  ncclEpGroupConfig_t config = testConfigFor(shape);
  config.timeout_ns = trial.shortTimeout().count();
  for (const bool inCombine : {false, true}) {
    const OwnedGroup group = createGroup(trial.rank, config);
    const Layer layer(trial.rank, Workload(shape, trial.seed));
    const OwnedHandle handle = initHandle(group, shape);
    const bool late = trial.rank.index() == kLate;
    const auto call = [&] { inCombine ? layer.startCombine(handle) : layer.startDispatch(handle); };
    layer.update(handle);
    trial.rank.meet();
    if (inCombine) layer.dispatch(handle);
    if (!late) call();
    trial.rank.meet();
    if (!late) expectIncident(group, LANEWAY_INCIDENT_TIMEOUT, 1, kLate);
    inCombine ? expectAllNan(layer.combined) : late ? void() : expectNoRows(layer.dispatchCounters);
    layer.receivedTokens.poison();
    trial.rank.meet();
    if (late) call();
    trial.rank.meet();
    if (!late) expectAllNan(layer.receivedTokens);
    if (!late) expectAllNan(layer.combined);
    trial.rank.meet();
  }
}

// The late rank starts only once each peer has stored all of its rows for it.
void rowsGoAheadOfALateRank(const Trial& trial) {
  constexpr int kLate = 0;
  const Variable link(trial, "LANEWAY_LINK_GBPS", "370");
  for (const int tokens : {8, 128}) {
    const Shape shape = trial.fit({.tokens = tokens, .hidden = 1024});
    const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
    const Layer layer(trial.rank, Workload(shape, trial.seed));
    const OwnedHandle handle = initHandle(group, shape);
    const int self = trial.rank.index();
    const auto rows = std::ranges::count(layer.reference().received(kLate).rows, self, &ReceivedRow::home);
    takeTraffic(trial);
    layer.update(handle);
    if (self != kLate) layer.dispatch(handle);
    // Tags add a quarter.
    const uint64_t wanted = self == kLate ? 0 : rows * shape.rowBytes() * (tokens == 8 ? 5 : 4) / 4;
    uint64_t stored = 0;
    for (const Deadline deadline(std::chrono::seconds(20)); stored < wanted && deadline.left() != Duration::zero();) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      stored += emulatorApi().lanewayEmulatorTakeTraffic(self, kLate).storedBytes;
    }
    expect(stored >= wanted, "only {} of {} bytes went ahead", stored, wanted);
    trial.rank.meetOnHost();
    if (self == kLate) layer.dispatch(handle);
    layer.checkDispatch();
    for (const LanewayLinkTraffic& traffic : takeTraffic(trial)) expect(traffic.loadedBytes == 0, "rows were pulled");
    trial.rank.meet();
  }
}

}  // namespace

std::vector<Scenario> smallBatchScenarios() {
  constexpr int kTraits = kLowLatency | kOneTeam;
  return {
      {"tags: batches with and without in one call", 4, mixedBatches, kTraits | kProtocol | kWideWarps},
      {"tags: a dispatch carries every bit pattern", 2, everyBitPattern, kTraits},
      {"tags: they come round again", 4, tagsComeRound, kTraits | kProtocol},
      {"tags: a late writer", 4, lateWriter, kTraits},
      {"rows go ahead of a late rank", 4, rowsGoAheadOfALateRank, kTraits | kEmulatorOnly},
  };
}

}  // namespace laneway
