// Eager mode, and the fields that choose a flow or a metadata exchange.
#include <algorithm>

#include "tests/scenarios/handle_memory.h"
#include "tests/scenarios/mistakes.h"
#include "tools/workload/graph.h"

namespace laneway {
namespace {

void toFirstRankOnly(Workload& workload) {
  for (int home = 0; home < workload.shape().ranks; ++home) {
    for (int64_t& id : workload.ids(home)) id %= workload.shape().localExperts();
  }
}

// The layer's tensors have exactly the received rows, and are NULL where those are none.
void eagerMode(const Trial& trial) {
  for (const bool backward : {false, true}) {
    const Shape shape = trial.fit({.alignment = 8, .eager = true, .backward = backward});
    checkBothLayouts(trial, shape);
    checkBothLayouts(trial, shape, toFirstRankOnly);
    checkBothLayouts(trial, shape, toFirstRankOnly, kUsualSms, {.tokensInWindow = true, .resultsInWindow = true});
  }
  checkBothLayouts(trial, {.eager = true, .weighted = true, .quantization = LANEWAY_QUANT_MXFP8}, toFirstRankOnly);
}

void eagerRefusals(const Trial& trial) {
  const Shape shape = trial.fit({.eager = true});
  ncclEpGroupConfig_t config = testConfigFor(shape);
  config.num_topk = 0;
  const OwnedGroup group = createGroup(trial.rank, config);
  ncclEpHandle_t none = nullptr;
  expectError(ncclEpInitHandle(&none, group.get(), NCCL_EP_LAYOUT_EXPERT_MAJOR, nullptr, 4, nullptr), kUsage,
              "num_topk");
  Layer layer(trial.rank, Workload(shape, trial.seed));
  HandleMemory memory(trial, group, shape);
  const OwnedHandle handle = initHandle(group, shape, memory.get());
  const auto dispatch = [&](Arguments& call) {
    return ncclEpDispatch(handle.get(), &call.sent, &call.arrived, nullptr, nullptr, trial.rank.stream().get());
  };
  trial.rank.meet();
  expectEach(layer, {{[](Arguments&) {}, "holds no routing", kUsage}}, dispatch);
  layer.update(handle);
  expectEach(layer,
             {{[](Arguments& call) { --call.receivedTokens.extents[0]; }, "outputs.tokens has"},
              {[](Arguments& call) { call.receivedWeights.extents[0] = --call.receivedIds.extents[0]; },
               "the number of received rows is"},
              {[](Arguments& call) { call.receivedTokens.extents[0] = 0; }, "both empty or neither"}},
             dispatch);
  trial.rank.meet();
  const Graph graph(trial.rank,
                    [&] { expectEach(layer, {{[](Arguments&) {}, "cannot be captured", kUsage}}, dispatch); });
  layer.run(handle);
  trial.rank.meet();
}

// A graph changes the routing behind the host's back. Outputs that no longer fit are reported, and never overrun.
void eagerRoutingChangesUnseen(const Trial& trial) {
  const Shape shape = trial.fit({.eager = true});
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  Workload few(shape, trial.seed);
  for (int home = 0; home < shape.ranks; ++home) std::ranges::fill(few.ids(home).subspan(40), -1);
  Layer layer(trial.rank, few);
  const OwnedHandle handle = initHandle(group, shape);
  trial.rank.meet();
  const Graph update(trial.rank, [&] { layer.update(handle); });
  const auto step = [&] {
    trial.rank.meet();
    update.launch();
    layer.startDispatch(handle);
    trial.rank.meet();
  };
  step();
  const Workload many(shape, trial.seed);
  layer.ids.writeNumbers([&](size_t index) { return static_cast<double>(many.ids(trial.rank.index())[index]); });
  step();
  const lanewayGroupStatus_t status = statusOf(group);
  expect(status.incident == LANEWAY_INCIDENT_SHORT_TENSOR && status.failed == 1, "the status says '{}'",
         status.message);
  expect(layer.receivedTokens.guardsIntact() && layer.receivedIds.guardsIntact(), "an output was overrun");
}

void promisedRowsAreCaptured(const Trial& trial) {
  const Shape shape = trial.fit({.eager = true});
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const Layer layer(trial.rank, Workload(shape, trial.seed));
  const OwnedHandle handle = initHandle(group, shape);
  replay(trial, [&] {
    layer.update(handle);
    expectSuccess(lanewayExpectRows(handle.get(), layer.receivedTokens.rows()));
    layer.dispatch(handle);
    layer.combine(handle);
  });
  layer.checkAll();
  expectSuccess(lanewayExpectRows(handle.get(), layer.receivedTokens.rows() + 1));
  expectError(ncclEpDispatch(handle.get(), &layer.dispatchInputs, &layer.dispatchOutputs, nullptr, nullptr, nullptr),
              ncclInvalidArgument, "lanewayExpectRows");
  trial.rank.meet();
}

void flowsAndExchanges(const Trial& trial) {
  for (const auto flow : {NCCL_EP_HT_FLOW_PUSH_PULL, NCCL_EP_HT_FLOW_PULL_PUSH}) {
    for (const auto policy : {NCCL_EP_META_EXCHANGE_REQUIRE_FUSED, NCCL_EP_META_EXCHANGE_FORCE_SCAN}) {
      const bool fused = policy == NCCL_EP_META_EXCHANGE_REQUIRE_FUSED;
      const Shape shape = trial.fit({.expertMajor = flow == NCCL_EP_HT_FLOW_PULL_PUSH});
      ncclEpGroupConfig_t config = testConfigFor(shape);
      config.ht_flow = flow;
      config.meta_exchange_policy = policy;
      const OwnedGroup group = createGroup(trial.rank, config);
      Layer layer(trial.rank, Workload(shape, trial.seed));
      const OwnedHandle handle = initHandle(group, shape);
      if (fused) {
        ncclEpHandle_t none = nullptr;
        expectError(ncclEpInitHandle(&none, group.get(), shape.layout(), nullptr, 33, nullptr), kUsage,
                    "top-k above 32");
        expectError(ncclEpUpdateHandle(handle.get(), layer.ids.get(), &layer.updateCounters.info, nullptr), kUsage,
                    "only a dispatch takes them");
        layer.updateCounters.info = NCCL_EP_LAYOUT_INFO_INIT;
      }
      trial.rank.meet();
      layer.queueAll(handle);
      trial.rank.meet();
      layer.checkCombine();
      fused ? layer.checkDispatch() : layer.checkUpdate();
      expect(fused || layer.dispatchCounters.total.readNumbers()[0] == -1, "a dispatch wrote a counter in scan mode");
    }
  }
}

}  // namespace

std::vector<Scenario> modeScenarios() {
  return {
      {"an eager dispatch of promised rows is captured", 4, promisedRowsAreCaptured},
      {"eager mode", 4, eagerMode},
      {"eager mode refuses short outputs and captures", 4, eagerRefusals, kProtocol},
      {"a graph changes an eager routing", 4, eagerRoutingChangesUnseen},
      {"flows and metadata exchanges", 4, flowsAndExchanges},
  };
}

}  // namespace laneway
