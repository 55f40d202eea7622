// <laneway/laneway.hpp> gives the bits that the C calls do.
#include "tests/scenarios/common.h"
// That must come first, since the wrapper's names would make the library's own ambiguous in it.
#include <laneway/laneway.hpp>

namespace laneway {
namespace {

v1::Tensor viewOf(const ncclEpTensor_t* given) {
  if (given == nullptr) return {};
  const auto view = [&](std::initializer_list<size_t> sizes) {
    return v1::Tensor(given->data, given->datatype, sizes).inWindow(given->win_hdl, given->win_offset);
  };
  const size_t* sizes = given->sizes;
  if (given->ndim == 1) return view({sizes[0]});
  return given->ndim == 2 ? view({sizes[0], sizes[1]}) : view({sizes[0], sizes[1], sizes[2]});
}

v1::Counters countersOf(const ncclEpLayoutInfo_t& info) {
  return {viewOf(info.expert_counters), viewOf(info.expert_offsets), viewOf(info.src_rank_counters),
          viewOf(info.recv_total_counter), info.recv_topk_idx_kind == NCCL_EP_EXPERT_ID_GLOBAL};
}

// The handle outlives the object of its group.
v1::Handle handleFor(const Trial& trial, const Shape& shape) {
  const ncclEpGroupConfig_t config = testConfigFor(shape);
  const v1::Group group(trial.rank.comm(), {.algorithm = config.algorithm,
                                            .experts = config.num_experts,
                                            .maxTokens = config.max_dispatch_tokens_per_rank,
                                            .maxRowBytes = config.max_token_bytes,
                                            .capacity = config.max_recv_tokens_per_rank,
                                            .sms = kUsualSms,
                                            .timeout = std::chrono::nanoseconds(config.timeout_ns)});
  expect(group.info().dispatch_sms == kUsualSms && group.status().failed == 0, "the group's info or status is wrong");
  return {group, shape.layout(), shape.topk, static_cast<size_t>(shape.alignment)};
}

void checkShape(const Trial& trial, const Shape& shape, const CallStyle& style) {
  const Layer layer(trial.rank, Workload(shape, trial.seed), style);
  v1::Handle handle = handleFor(trial, shape);
  CUstream stream = trial.rank.stream().get();
  const v1::CallOptions options{.backward = shape.backward, .sendOnly = style.sendOnly};
  const auto& [sent, received, results, sums] =
      std::tie(layer.dispatchInputs, layer.dispatchOutputs, layer.combineInputs, layer.combineOutputs);
  trial.rank.meet();
  handle.update(viewOf(layer.ids.get()), stream, countersOf(layer.updateCounters.info));
  handle.dispatch(
      {.tokens = viewOf(sent.tokens), .weights = viewOf(sent.topk_weights), .scales = viewOf(sent.scales)},
      {viewOf(received.tokens), viewOf(received.topk_weights), viewOf(received.topk_idx), viewOf(received.scales)},
      stream, countersOf(layer.dispatchCounters.info), options);
  handle.complete(stream);
  handle.combine({viewOf(results.tokens), viewOf(results.topk_weights)},
                 {viewOf(sums.tokens), viewOf(sums.topk_weights)}, stream, options);
  handle.complete(stream);
  layer.checkAll();
  trial.rank.meet();
}

void everyMode(const Trial& trial) {
  Shape shape = trial.fit();
  checkShape(trial, shape, {.globalIds = true, .sendOnly = trial.lowLatency, .tokensInWindow = true});
  shape.expertMajor = true;
  shape.weighted = !trial.lowLatency;
  shape.alignment = trial.lowLatency ? 1 : 4;
  checkShape(trial, shape, {});
  if (trial.lowLatency) return;
  shape.weighted = false;
  shape.backward = true;
  checkShape(trial, shape, {});
}

void failuresThrow(const Trial& trial) {
  const auto expectThrows = [](std::string_view words, const std::function<void()>& call) {
    try {
      call();
    } catch (const v1::Error& error) {
      return expect(
          error.code() == ncclInvalidArgument && std::string_view(error.what()).find(words) != std::string::npos,
          "the exception says '{}'", error.what());
    }
    expect(false, "nothing threw '{}'", words);
  };
  expectThrows("num_experts is 0", [&] { v1::Group(trial.rank.comm(), v1::GroupOptions()); });
  expectThrows("1 to 3 dimensions", [] { v1::Tensor(nullptr, ncclInt32, {1, 2, 3, 4}); });
  v1::Handle handle = handleFor(trial, trial.fit());
  expectThrows("ncclEpUpdateHandle: topk_idx", [&] { handle.update({}, trial.rank.stream().get()); });
  const Layer layer(trial.rank, Workload(trial.fit(), trial.seed));
  expectThrows("applies sums.weights", [&] {
    handle.combine({viewOf(layer.results.get())}, {viewOf(layer.combined.get()), viewOf(layer.weights.get())}, nullptr);
  });
}

}  // namespace

std::vector<Scenario> wrapperScenarios() {
  return {
      {"the C++ wrapper in each mode", 2, everyMode, kBothAlgorithms | kOneTeam | kProtocol},
      {"the C++ wrapper throws", 2, failuresThrow, kOneTeam},
  };
}

}  // namespace laneway
