// Mistakes that only a kernel can see. Each would give wrong sums, so it fails the group on every rank.
#include <algorithm>
#include <cstdlib>

#include "tests/scenarios/common.h"
#include "tests/scenarios/handle_memory.h"

namespace laneway {
namespace {

// One rank's part of a layer on a group of its own. Its sums start as zeros, since poison is NaN already.
struct Setting {
  Setting(const Trial& trial, const Workload& workload, const CallStyle& style = {})
      : group(createGroup(trial.rank, testConfigFor(workload.shape()))),
        layer(trial.rank, workload, style),
        memory(trial, group, workload.shape()),
        handle(initHandle(group, workload.shape(), memory.get())) {
    layer.combined.zero();
  }

  OwnedGroup group;
  Layer layer;
  HandleMemory memory;
  OwnedHandle handle;
};

void expectMismatch(const OwnedGroup& group) {
  const lanewayGroupStatus_t status = statusOf(group);
  expect(status.incident == LANEWAY_INCIDENT_MISMATCH && status.failed == 1, "the status says '{}'", status.message);
}

void idsOutOfRange(const Trial& trial) {
  Shape shape = trial.fit();
  // The last would name expert 2 if it were cut to 32 bits.
  for (const int64_t id : {int64_t{shape.experts}, int64_t{1} << 31, (int64_t{1} << 32) + 2}) {
    shape.expertMajor = !shape.expertMajor;
    Workload workload(shape, trial.seed);
    workload.ids(2)[5] = id;
    const Setting own(trial, workload, {.sendOnly = trial.lowLatency && id == shape.experts});
    replay(trial, [&] { own.layer.queueAll(own.handle); });
    expectFailure(trial, own.group, LANEWAY_INCIDENT_BAD_EXPERT, 2, "-1 means no expert");
    if (!trial.lowLatency) expectNoRows(own.layer.updateCounters);
    expectNoRows(own.layer.dispatchCounters);
    expect(std::ranges::all_of(own.layer.receivedIds.readNumbers(), [](double named) { return named == -1; }),
           "a failed dispatch names experts");
    expectAllNan(own.layer.combined);
    trial.rank.meet();
  }
}

void shortCombineInput(const Trial& trial) {
  for (const bool expertMajor : {false, true}) {
    Setting own(trial, Workload(trial.fit({.expertMajor = expertMajor, .weighted = expertMajor}), trial.seed));
    if (trial.rank.index() == 0) (expertMajor ? own.layer.resultWeights : own.layer.results).setRows(8);
    replay(trial, [&] { own.layer.queueAll(own.handle); });
    expectFailure(trial, own.group, LANEWAY_INCIDENT_SHORT_TENSOR, 0, " 8 ");
    expectAllNan(own.layer.combined);
    trial.rank.meet();
  }
}

void handlesSwapped(const Trial& trial) {
  for (const bool expertMajor : {false, true}) {
    const Shape shape = trial.fit({.expertMajor = expertMajor});
    const Setting own(trial, Workload(shape, trial.seed));
    const Layer other(trial.rank, Workload(shape, trial.seed + 1));
    const OwnedHandle otherHandle = initHandle(own.group, shape);
    other.combined.zero();
    replay(trial, [&] {
      own.layer.update(own.handle);
      own.layer.dispatch(own.handle);
      other.update(otherHandle);
      other.dispatch(otherHandle);
      if (trial.rank.index() == 1) other.combine(otherHandle);
      own.layer.combine(own.handle);
      if (trial.rank.index() != 1) other.combine(otherHandle);
    });
    expectMismatch(own.group);
    expectAllNan(own.layer.combined);
    expectAllNan(other.combined);
    trial.rank.meet();
  }
}

// The row map starts with two lines that say what it is.
void handleMemoryOverwritten(const Trial& trial) {
  for (const auto& [first, fill] : {std::pair(0U, '\0'), {128, '\0'}, {256, '\0'}, {256, '\xFF'}}) {
    const Setting own(trial, Workload(trial.fit({.expertMajor = fill == 0}), trial.seed));
    replay(trial, [&] {
      own.layer.update(own.handle);
      own.layer.dispatch(own.handle);
    });
    std::vector<char> bytes = own.memory.bytes();
    if (trial.rank.index() == 1) std::fill(bytes.begin() + first, bytes.end(), fill);
    own.memory.writeRows([&](size_t row, std::span<char> byte) { byte[0] = bytes[row]; });
    replay(trial, [&] { own.layer.combine(own.handle); });
    expectFailure(trial, own.group, LANEWAY_INCIDENT_UNPREPARED, 1, "handle_mem");
    expectAllNan(own.layer.combined);
    trial.rank.meet();
  }
}

void badWindowOffsets(const Trial& trial) {
  const Shape shape = trial.fit();
  Setting own(trial, Workload(shape, trial.seed), {.tokensInWindow = true});
  own.layer.update(own.handle);
  const auto expectRefusal = [&](uint64_t offset, const char* words) {
    ncclEpTensor_t output = *own.layer.receivedTokens.get();
    output.data = own.layer.receivedTokens.data() + (offset > 16 ? offset : 0);
    output.win_offset += offset;
    ncclEpDispatchOutputs_t outputs = own.layer.dispatchOutputs;
    outputs.tokens = &output;
    const ncclResult_t result =
        ncclEpDispatch(own.handle.get(), &own.layer.dispatchInputs, &outputs, nullptr, nullptr, nullptr);
    expectError(result, ncclInvalidArgument, words);
  };
  expectRefusal(16, "is not at its win_offset");
  expectRefusal(uint64_t{1} << 30, "outputs.tokens takes");
  own.layer.run(own.handle);

  const Layer shifted(trial.rank, Workload(shape, trial.seed),
                      {.tokensInWindow = true, .skippedBytes = trial.rank.index() * size_t{1024}});
  replay(trial, [&] { shifted.dispatch(own.handle); });
  trial.rank.meet();
  expectMismatch(own.group);
  shifted.receivedTokens.readRows(
      [](size_t row, std::span<const char> bytes) { expect(isPoison(bytes), "row {} was written", row); });
  expect(shifted.receivedTokens.guardsIntact(), "memory beside an output was written");
  trial.rank.meet();
}

// Rank 0's first dispatch is still waiting for its peer when the second begins.
void callsOverlap(const Trial& trial) {
  const Setting own(trial, Workload(trial.fit(), trial.seed));
  const Stream other;
  own.layer.update(own.handle);
  trial.rank.meet(other);
  if (trial.rank.index() == 0) {
    own.layer.startDispatch(own.handle);
    expectSuccess(ncclEpDispatch(own.handle.get(), &own.layer.dispatchInputs, &own.layer.dispatchOutputs, nullptr,
                                 nullptr, other.get()));
  }
  trial.rank.meet(other);
  if (trial.rank.index() != 0) {
    own.layer.startDispatch(own.handle);
    ncclEpCombine(own.handle.get(), &own.layer.combineInputs, &own.layer.combineOutputs, nullptr,
                  trial.rank.stream().get());
  }
  trial.rank.meet();
  expectFailure(trial, own.group, LANEWAY_INCIDENT_OVERLAP, 0, "of the group");
}

void exitsAtOnce(const Trial& trial) {
  Workload workload(trial.fit(), trial.seed);
  workload.ids(0)[0] = workload.shape().experts;
  const Setting own(trial, workload);
  replay(trial, [&] { own.layer.queueAll(own.handle); });
  trial.pass();
  std::_Exit(EXIT_SUCCESS);
}

}  // namespace

std::vector<Scenario> failureScenarios() {
  return {
      {"an id beyond the experts fails all ranks", 4, idsOutOfRange, kBothAlgorithms | kProtocol},
      {"a combine input that lacks rows fails all ranks", 2, shortCombineInput, kProtocol},
      {"handles that are combined in another order fail", 2, handlesSwapped, kLowLatency | kProtocol},
      {"overwritten handle memory fails all ranks", 2, handleMemoryOverwritten, kLowLatency | kProtocol},
      {"an output's offset in its window is checked", 2, badWindowOffsets, kLowLatency | kOneTeam},
      {"two calls at once fail", 2, callsOverlap, kBothAlgorithms | kProcessesOnly | kOneTeam},
      {"a failure is logged before the program can exit", 1, exitsAtOnce,
       kBothAlgorithms | kFatal | kProcessesOnly | kFixedRanks, "rank 0 has expert id 24"},
  };
}

}  // namespace laneway
