// Ranks that destroy their group before the others do.
#include "tests/scenarios/common.h"

namespace laneway {
namespace {

constexpr int kLeaver = 1;

void refusedRankLeaves(const Trial& trial) {
  OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  const Layer layer(trial.rank, Workload(trial.fit(), trial.seed));
  OwnedHandle handle = initHandle(group, trial.fit());
  layer.run(handle);
  trial.rank.meet();
  if (trial.rank.index() == kLeaver) {
    expectError(ncclEpDispatch(handle.get(), nullptr, nullptr, nullptr, nullptr, nullptr), ncclInvalidArgument, "NULL");
  } else {
    layer.startDispatch(handle);
    trial.rank.stream().synchronize();
    expectFailure(trial, group, LANEWAY_INCIDENT_PEER_LEFT, kLeaver,
                  "destroyed its group after its ncclEpDispatch was refused");
    expectError(ncclEpComplete(handle.get(), nullptr, nullptr), ncclRemoteError, "rank 1 destroyed its group");
  }
  handle.reset();
  expectSuccess(ncclEpGroupDestroy(group.release()));
  trial.rank.meet();
  if (trial.rank.index() != kLeaver) expectNoRows(layer.dispatchCounters);
}

// The host cannot count the calls of a graph.
void rankLeavesAfterReplays(const Trial& trial) {
  OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  const Layer layer(trial.rank, Workload(trial.fit(), trial.seed));
  OwnedHandle handle = initHandle(group, trial.fit());
  replay(trial, [&] {
    for (int step = 0; step < (trial.rank.index() == kLeaver ? 1 : 2); ++step) layer.queueAll(handle);
  });
  if (trial.rank.index() == kLeaver) return layer.checkAll();
  expectFailure(trial, group, LANEWAY_INCIDENT_PEER_LEFT, kLeaver, "destroyed its group.");
  expectAllNan(layer.combined);
}

// The leaver has sent all that it owes, and is gone while the others wait for a slow rank.
void orderlyEndIsSilent(const Trial& trial) {
  OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  const Layer layer(trial.rank, Workload(trial.fit(), trial.seed), {.sendOnly = true});
  OwnedHandle handle = initHandle(group, trial.fit());
  layer.update(handle);
  trial.rank.meet();
  layer.dispatch(handle);
  dawdle(trial, 2, std::chrono::milliseconds(700));
  layer.startCombine(handle);
  if (trial.rank.index() == kLeaver) {
    [[maybe_unused]] static volatile ncclEpHandle_t pendingForEver = handle.release();
    group.reset();
  } else {
    layer.complete(handle);
    layer.checkAll();
    expectIncident(group, LANEWAY_INCIDENT_NONE, 0, -1);
  }
  trial.rank.meet();
}

void othersGoOnWithMasks(const Trial& trial) {
  for (const bool fails : {false, true}) {
    const Shape shape = trial.fit({.expertMajor = fails});
    ncclEpGroupConfig_t config = testConfigFor(shape);
    config.enable_mask = 1;
    const OwnedGroup group = createGroup(trial.rank, config);
    Workload workload(shape, trial.seed);
    workload.ids(kLeaver)[0] = shape.experts;
    Layer layer(trial.rank, workload);
    const OwnedHandle handle = initHandle(group, shape);
    layer.lose(kLeaver);
    trial.rank.meet();
    if (trial.rank.index() == kLeaver) {
      layer.update(handle);
      if (fails) layer.startDispatch(handle);
      continue;
    }
    layer.queueAll(handle);
    layer.checkAll();
    expectIncident(group, LANEWAY_INCIDENT_MASKED, 0, kLeaver);
    const std::string message = statusOf(group).message;
    expect(message.find(fails ? "has expert id" : "destroyed its group") != std::string::npos, "the message is '{}'",
           message);
  }
}

void latePeerWritesNothing(const Trial& trial) {
  ncclEpGroupConfig_t config = testConfigFor(trial.fit());
  config.timeout_ns = trial.shortTimeout().count();
  OwnedGroup group = createGroup(trial.rank, config);
  const Layer layer(trial.rank, Workload(trial.fit(), trial.seed), {.tokensInWindow = true});
  OwnedHandle handle = initHandle(group, trial.fit());
  trial.rank.meet();
  layer.update(handle);
  if (trial.rank.index() == kLeaver) {
    layer.startDispatch(handle);
    handle.reset();
    expectSuccess(ncclEpGroupDestroy(group.release()));
    layer.receivedTokens.zero();
  }
  trial.rank.meet();
  if (trial.rank.index() != kLeaver) layer.startDispatch(handle);
  trial.rank.meet();
  if (trial.rank.index() != kLeaver) return expectIncident(group, LANEWAY_INCIDENT_TIMEOUT, 1, kLeaver);
  for (const double number : layer.receivedTokens.readNumbers()) expect(number == 0, "the peer wrote {}", number);
}

}  // namespace

std::vector<Scenario> departureScenarios() {
  constexpr int kTraits = kProtocol | kProcessesOnly;
  return {
      {"a rank that is refused and leaves is named", 4, refusedRankLeaves, kBothAlgorithms | kProtocol},
      {"a rank that leaves after replays is named", 2, rankLeavesAfterReplays, kBothAlgorithms | kTraits},
      {"an orderly end at different times is silent", 4, orderlyEndIsSilent, kLowLatency | kTraits},
      {"with masks the others go on when a rank fails or leaves", 4, othersGoOnWithMasks, kLowLatency | kTraits},
      {"a late peer writes nothing into a destroyed group's window", 2, latePeerWritesNothing,
       kBothAlgorithms | kProcessesOnly | kOneTeam},
  };
}

}  // namespace laneway
