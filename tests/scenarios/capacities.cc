// A handle's own capacity, and the counts without padding.
#include "tests/scenarios/handle_memory.h"
#include "tests/scenarios/mistakes.h"

namespace laneway {
namespace {

OwnedHandle handleWithCapacity(const OwnedGroup& group, const Shape& shape, const ncclEpTensor_t* memory = nullptr) {
  OwnedHandle handle = initHandle(group, shape, memory);
  expectSuccess(lanewaySetCapacity(handle.get(), shape.capacity));
  return handle;
}

// A group for prefill serves a small batch from a graph, with outputs for just that batch.
void smallBatchInGraph(const Trial& trial) {
  for (const bool eager : {false, true}) {
    const Shape large = trial.fit({.expertMajor = true, .eager = eager});
    const OwnedGroup group = createGroup(trial.rank, testConfigFor(large));
    for (const bool expertMajor : {false, true}) {
      Shape shape = trial.fit({.tokens = 2, .expertMajor = expertMajor});
      shape.capacity = shape.rowCapacity() + trial.rank.index();
      const Layer layer(trial.rank, Workload(shape, trial.seed), {.countsUnpadded = expertMajor});
      const OwnedHandle handle = handleWithCapacity(group, shape);
      replay(trial, [&] { layer.queueAll(handle); });
      layer.checkAll();
      trial.rank.meet();
    }
  }
}

void dropsAtOwnCapacity(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, droppingConfigFor(trial.fit({.expertMajor = true})));
  for (const int capacity : {101, 5}) {
    for (const bool expertMajor : {false, true}) {
      const Shape shape =
          trial.fit({.expertMajor = expertMajor, .alignment = expertMajor ? 8 : 1, .capacity = capacity});
      const Layer layer(trial.rank, Workload(shape, trial.seed),
                        {.tokensInWindow = true, .resultsInWindow = true, .countsUnpadded = expertMajor});
      layer.run(handleWithCapacity(group, shape));
      trial.rank.meet();
    }
  }
}

void countsWithoutPadding(const Trial& trial) {
  const Shape shape = trial.fit({.expertMajor = true, .alignment = 128});
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  for (const ncclDataType_t dtype : {ncclInt32, ncclInt64})
    checkOn(trial, group, Workload(shape, trial.seed), {.counterDtype = dtype, .countsUnpadded = true});
}

void capacityChanges(const Trial& trial) {
  const Shape large = trial.fit();
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(large));
  Shape shape = trial.fit({.tokens = 2});
  shape.capacity = shape.rowCapacity();
  const Layer layer(trial.rank, Workload(shape, trial.seed));
  const auto dispatch = [&](const OwnedHandle& handle) {
    return ncclEpDispatch(handle.get(), &layer.dispatchInputs, &layer.dispatchOutputs, nullptr, nullptr, nullptr);
  };
  const OwnedHandle handle = handleWithCapacity(group, shape);
  layer.run(handle);
  expectError(lanewaySetCapacity(handle.get(), size_t{1} << 31), kArgument, "the limit is");
  expectSuccess(lanewaySetCapacity(handle.get(), shape.capacity + 1));
  expectError(dispatch(handle), kUsage, "the handle has no routing");
  layer.update(handle);
  expectError(dispatch(handle), kArgument, "the handle's capacity is");
  expectSuccess(lanewaySetCapacity(handle.get(), 0));
  layer.update(handle);
  expectError(dispatch(handle), kArgument, "max_recv_tokens_per_rank is");

  // A routing in the caller's memory serves a new handle with the same capacity, and no other.
  trial.rank.meet();
  HandleMemory memory(trial, group, shape);
  trial.rank.meet();
  layer.update(handleWithCapacity(group, shape, memory.get()));
  layer.dispatch(handleWithCapacity(group, shape, memory.get()));
  layer.checkDispatch();
  --shape.capacity;
  const OwnedHandle other = handleWithCapacity(group, shape, memory.get());
  replay(trial, [&] { layer.dispatch(other); });
  expect(statusOf(group).incident == LANEWAY_INCIDENT_UNPREPARED, "the status says '{}'", statusOf(group).message);
  trial.rank.meet();
}

void ownCapacityTraps(const Trial& trial) {
  const Shape shape{.ranks = 1, .capacity = 10};
  const OwnedGroup group = createGroup(trial.rank, testConfigFor({.ranks = 1, .eager = true}));
  const Layer layer(trial.rank, Workload(shape, trial.seed));
  layer.update(handleWithCapacity(group, shape));
  expect(driver().cuStreamSynchronize(trial.rank.stream().get()) != CUDA_SUCCESS, "the kernel did not trap");
  expectIncident(group, LANEWAY_INCIDENT_OVERFLOW, 1, -1);
}

}  // namespace

std::vector<Scenario> capacityScenarios() {
  return {
      {"a handle's own capacity is captured", 4, smallBatchInGraph},
      {"rows are dropped at a handle's own capacity", 4, dropsAtOwnCapacity},
      {"a handle's capacity changes", 4, capacityChanges},
      {"a handle's own capacity traps", 1, ownCapacityTraps, kFatal | kFixedRanks, "receives 40 rows"},
      {"counts without padding", 4, countsWithoutPadding},
  };
}

}  // namespace laneway
