// What only a kernel can find: absent ranks, ranks in different calls, and too many rows.
#include <csignal>
#include <thread>

#include "runtime/format.h"
#include "tests/scenarios/common.h"
#include "tools/workload/graph.h"

namespace laneway {
namespace {

constexpr Shape kShape;

// One rank makes only the first `calls` of the three.
void checkAbsence(const Trial& trial, int calls) {
  constexpr int kAbsent = 3;
  const Variable timeout(trial, "NCCL_EP_TIMEOUT_MS", std::to_string(trial.shortTimeout().count() / 1'000'000));
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  Layer layer(trial.rank, Workload(trial.fit(), trial.seed));
  const OwnedHandle handle = initHandle(group, trial.fit());
  layer.combined.zero();
  layer.receivedTokens.zero();
  const std::array sequence{&Layer::update, &Layer::dispatch, &Layer::combine};
  replay(trial, [&] {
    for (int call = 0; call < (trial.rank.index() == kAbsent ? calls : 3); ++call) (layer.*sequence[call])(handle);
  });
  const std::string timedOut = formatted("waited {:g} s for rank 3 ", secondsIn(trial.shortTimeout()));
  const bool toldByAnother = std::string_view(statusOf(group).message).find("has stopped, since") != std::string::npos;
  if (trial.rank.index() != kAbsent) {
    expectIncident(group, LANEWAY_INCIDENT_TIMEOUT, 1, kAbsent);
    expectAllNan(layer.combined);
    if (calls == 0) expectNoRows(layer.updateCounters);
    if (calls < 2) expectNoRows(layer.dispatchCounters);
    if (calls < 2 && !trial.lowLatency) expectAllNan(layer.receivedTokens);
    expectError(ncclEpUpdateHandle(handle.get(), layer.ids.get(), nullptr, nullptr), ncclRemoteError,
                toldByAnother ? "waited in vain for rank 3." : timedOut);
  }
  expect(trial.sum(toldByAnother ? 1 : 0) < trial.rank.ranks() - 1, "no rank timed out itself");
  trial.rank.meet();
}

void absentRank(const Trial& trial) {
  for (int calls = trial.lowLatency ? 1 : 0; calls < 3; ++calls)
    during(formatted("after {} calls", calls), [&] { checkAbsence(trial, calls); });
  checkBothLayouts(trial, kShape);
}

// The victim dies at a moment that the seed chooses, in or between its kernels. The survivors have many calls queued,
// so some of them end up waiting for others that wait for the victim.
void checkKilled(const Trial& trial, const CallStyle& style) {
  constexpr int kVictim = 2;
  const Shape shape = trial.fit({.tokens = 200, .hidden = 16});
  ncclEpGroupConfig_t config = testConfigFor(shape);
  config.timeout_ns = trial.shortTimeout().count() * 4 / 3;
  const OwnedGroup group = createGroup(trial.rank, config);
  const Layer layer(trial.rank, Workload(shape, trial.seed), style);
  const OwnedHandle handle = initHandle(group, shape);
  trial.rank.meet();
  for (int step = 0; step < (trial.rank.index() == kVictim ? 4 : 5); ++step) layer.queueAll(handle);
  if (trial.rank.index() == kVictim) {
    std::this_thread::sleep_for(std::chrono::microseconds(trial.seed * 7919 % 100'000));
    trial.pass();
    raise(SIGKILL);
  }
  trial.rank.stream().synchronize();
  expectIncident(group, LANEWAY_INCIDENT_TIMEOUT, 1, kVictim);
  expectAllNan(layer.combined);
  // NCCL promises nothing for windows whose peer is dead, so the harness ends this rank before they are freed.
  trial.pass();
  std::this_thread::sleep_for(std::chrono::hours(1));
}

void callsDiffer(const Trial& trial) {
  for (const auto& differ : std::initializer_list<void (*)(Shape&)>{[](Shape& shape) { shape.hidden = 32; },
                                                                    [](Shape& shape) { shape.backward = true; }}) {
    for (const auto call : {&Layer::startDispatch, &Layer::startCombine}) {
      Shape shape = trial.fit();
      const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
      if (trial.rank.index() == 1) differ(shape);
      const Layer layer(trial.rank, Workload(shape, trial.seed));
      const OwnedHandle handle = initHandle(group, shape);
      trial.rank.meet();
      layer.update(handle);
      (layer.*call)(handle);
      trial.rank.meet();
      expectIncident(group, LANEWAY_INCIDENT_MISMATCH, 1, 1 - trial.rank.index());
    }
  }
}

void topkDiffers(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor({.ranks = 2}));
  const Shape shape{.ranks = 2, .topk = 2 + trial.rank.index()};
  Layer layer(trial.rank, Workload(shape, trial.seed));
  const OwnedHandle handle = initHandle(group, shape);
  trial.rank.meet();
  layer.update(handle);
  trial.rank.meet();
  expectIncident(group, LANEWAY_INCIDENT_MISMATCH, 1, 1 - trial.rank.index());
}

void overflowTraps(const Trial& trial) {
  const Shape shape{.ranks = 1, .expertMajor = true, .capacity = 100};
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  Layer layer(trial.rank, Workload(shape, trial.seed));
  layer.update(initHandle(group, shape));
  expect(driver().cuStreamSynchronize(trial.rank.stream().get()) != CUDA_SUCCESS, "the kernel did not trap");
  expectIncident(group, LANEWAY_INCIDENT_OVERFLOW, 1, -1);
}

void trapTravels(const Trial& trial) {
  const Shape shape = trial.fit({.capacity = 60});
  Workload workload(shape, trial.seed);
  for (int home = 0; home < shape.ranks; ++home) std::ranges::fill(workload.ids(home), 0);
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const Layer layer(trial.rank, workload);
  const OwnedHandle handle = initHandle(group, shape);
  trial.rank.meet();
  const Graph calls(trial.rank, [&] { layer.queueAll(handle); });
  calls.launch();
  driver().cuStreamSynchronize(trial.rank.stream().get());
  expectFailure(trial, group, LANEWAY_INCIDENT_OVERFLOW, 0, formatted("receives {} rows", shape.ranks * shape.tokens));
  trial.rank.meetOnHost();
}

}  // namespace

std::vector<Scenario> incidentScenarios() {
  return {
      {"an absent rank is named", 4, absentRank, kBothAlgorithms},
      {"a killed rank is named", 4, [](const Trial& trial) { checkKilled(trial, {}); }, kProcessesOnly | kFatal},
      {"a killed rank with windows is named", 4,
       [](const Trial& trial) { checkKilled(trial, {.tokensInWindow = true, .resultsInWindow = true}); },
       kProcessesOnly | kFatal},
      {"ranks differ in width or pass", 2, callsDiffer, kFixedRanks},
      {"ranks update with different top-k", 2, topkDiffers, kFixedRanks},
      {"a trap is named on the other ranks", 2, trapTravels, kFatal | kProcessesOnly | kProtocol},
      {"overflow traps", 1, overflowTraps, kFatal | kFixedRanks,
       "rank 0 receives 160 rows, but its capacity, usually max_recv_tokens_per_rank, is 100"},
  };
}

}  // namespace laneway
