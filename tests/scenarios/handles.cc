// High-throughput handles in the caller's memory, which may hold anything and may move.
#include "tests/scenarios/handle_memory.h"
#include "tests/scenarios/mistakes.h"

namespace laneway {
namespace {

constexpr Shape kShape{.expertMajor = true, .alignment = 4};

ncclResult_t tryImport(const OwnedGroup& group, const Shape& shape, const ncclEpHandleState_t* state,
                       const ncclEpTensor_t* memory, OwnedHandle& handle) {
  const ncclEpHandleConfig_t config = handleConfigFor(shape);
  ncclEpHandle_t made = nullptr;
  const ncclResult_t result = ncclEpImportHandle(&made, group.get(), shape.layout(), &config, state, memory);
  expect(result == ncclSuccess || made == nullptr, "a failed call wrote its out-pointer");
  handle.reset(made);
  return result;
}

ncclEpHandleState_t stateFor(int tokens, int topk) {
  ncclEpHandleState_t state = NCCL_EP_HANDLE_STATE_INIT;
  state.num_tokens = tokens;
  state.num_topk = topk;
  state.topk_idx_datatype = ncclInt32;
  return state;
}

// A copy that is taken right after the Update serves both passes, and the original is gone by then.
void importedCopies(const Trial& trial) {
  for (const bool expertMajor : {false, true}) {
    Shape shape = trial.fit(kShape);
    shape.expertMajor = expertMajor;
    const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
    HandleMemory original(trial, group, shape);
    HandleMemory copy(trial, group, shape);
    for (const bool backward : {false, true}) {
      shape.backward = backward;
      Workload workload(shape, trial.seed);
      for (int home = 0; home < shape.ranks; ++home) workload.shortenBatch(home, 13 * (home % 4));
      const Layer layer(trial.rank, workload, {.tokensInWindow = true, .resultsInWindow = true});
      trial.rank.meet();
      layer.update(initHandle(group, shape, original.get()));
      original.moveTo(copy);
      OwnedHandle handle;
      const ncclEpHandleState_t state = stateFor(workload.batch(trial.rank.index()), shape.topk);
      expectSuccess(tryImport(group, shape, &state, copy.get(), handle));
      trial.rank.meet();
      layer.dispatch(handle);
      layer.combine(handle);
      layer.checkAll();
      expect(copy.guardsIntact(), "memory beside handle_mem was written");
      trial.rank.meet();
    }
  }
}

void badImports(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(kShape));
  HandleMemory memory(trial, group, kShape);
  OwnedHandle handle;
  const auto with = [&](ncclEpHandleState_t state) { return tryImport(group, kShape, &state, memory.get(), handle); };
  ncclEpHandleState_t state = stateFor(40, 4);
  expectError(tryImport(group, kShape, nullptr, memory.get(), handle), kArgument, "state is NULL");
  expectError(tryImport(group, kShape, &state, nullptr, handle), kArgument, "handle_mem is NULL");
  expectError(with(stateFor(41, 4)), kArgument, "state.num_tokens is 41");
  expectError(with(stateFor(-1, 4)), kArgument, "state.num_tokens is -1");
  expectError(with(stateFor(40, 0)), kArgument, "state.num_topk is 0");
  expectError(with(stateFor(40, 5)), kArgument, "ncclEpHandleMemSize is");
  expectError(with(stateFor(40, 65)), kUsage, "limit of 64");
  state.topk_idx_datatype = ncclFloat32;
  expectError(with(state), kArgument, "must be int32 or int64");
}

// Rank 1's memory is spoiled after the Update. Everybody fails at once, and nothing is written beyond a tensor.
void checkSpoiled(const Trial& trial, const char* words,
                  const std::function<void(HandleMemory&, Shape&, Layer&)>& spoil) {
  Shape shape = trial.fit(kShape);
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  Layer layer(trial.rank, Workload(shape, trial.seed));
  HandleMemory memory(trial, group, shape);
  trial.rank.meet();
  layer.update(initHandle(group, shape, memory.get()));
  trial.rank.meet();
  if (trial.rank.index() == 1) spoil(memory, shape, layer);
  trial.rank.meet();
  layer.startDispatch(initHandle(group, shape, memory.get()));
  trial.rank.meet();
  expectFailure(trial, group, LANEWAY_INCIDENT_UNPREPARED, 1, trial.rank.index() == 1 ? words : "handle_mem");
  expect(layer.receivedTokens.guardsIntact() && layer.receivedWeights.guardsIntact(),
         "memory beside an output was written");
}

void memoryWithoutRouting(const Trial& trial) {
  checkSpoiled(trial, "found no routing", [](HandleMemory& memory, Shape&, Layer&) { memory.scramble(); });
  checkSpoiled(trial, "found no routing", [](HandleMemory&, Shape& shape, Layer&) { shape.alignment = 2; });
  checkSpoiled(trial, "has 39 tokens, but the routing in handle_mem has 40", [](HandleMemory&, Shape&, Layer& layer) {
    layer.tokens.setRows(39);
    layer.weights.setRows(39);
  });
}

// Pipelines keep many handles, and ranks that take them in different orders would mix up rows unnoticed.
void ranksTakeDifferentHandles(const Trial& trial) {
  const Shape shape = trial.fit(kShape);
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const Layer layer(trial.rank, Workload(shape, trial.seed));
  const std::array handles{initHandle(group, shape), initHandle(group, shape)};
  trial.rank.meet();
  for (const OwnedHandle& handle : handles) layer.update(handle);
  layer.startCombine(handles[trial.rank.index()]);
  trial.rank.meet();
  expectIncident(group, LANEWAY_INCIDENT_MISMATCH, 1, 1 - trial.rank.index());
}

}  // namespace

std::vector<Scenario> handleScenarios() {
  return {
      {"a moved handle is imported", 4, importedCopies, kProtocol},
      {"bad imports", 4, badImports, kFixedRanks},
      {"handle memory without a routing", 4, memoryWithoutRouting, kProtocol},
      {"ranks take different handles", 2, ranksTakeDifferentHandles, kFixedRanks},
  };
}

}  // namespace laneway
