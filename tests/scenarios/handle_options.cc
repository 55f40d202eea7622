// Handles whose memory follows the batch, the source's columns, and the counters that only lanewayUpdateHandle gives.
#include <numeric>

#include "tests/scenarios/mistakes.h"

namespace laneway {
namespace {

lanewayHandleOptions_t optionsFor(const Shape& shape, int maxTokens) {
  return {sizeof(lanewayHandleOptions_t), static_cast<unsigned>(maxTokens), shape.sourceColumns ? 1U : 0U, 0};
}

size_t bytesFor(const OwnedGroup& group, const Shape& shape, int maxTokens) {
  const lanewayHandleOptions_t options = optionsFor(shape, maxTokens);
  size_t bytes = 0;
  expectSuccess(lanewayHandleMemSize(group.get(), shape.layout(), nullptr, &options, &bytes, shape.topk));
  return bytes;
}

OwnedHandle handleFor(const OwnedGroup& group, const Shape& shape, int maxTokens,
                      const ncclEpTensor_t* memory = nullptr) {
  const ncclEpHandleConfig_t config = handleConfigFor(shape);
  const lanewayHandleOptions_t options = optionsFor(shape, maxTokens);
  ncclEpHandle_t handle = nullptr;
  expectSuccess(lanewayInitHandle(&handle, group.get(), shape.layout(), &config, &options, shape.topk, memory));
  return OwnedHandle(handle);
}

// The tensors of lanewayUpdateCounters_t.
class MoreCounters {
 public:
  MoreCounters(const Trial& trial, const Shape& shape)
      : trial_(trial),
        longest_(trial.rank.stream(), ncclInt32, {1}),
        expertEnds_(trial.rank.stream(), ncclInt32, {static_cast<size_t>(shape.localExperts())}),
        rankEnds_(trial.rank.stream(), ncclInt32, {static_cast<size_t>(shape.ranks)}) {}

  void update(const Layer& layer, const OwnedHandle& handle) const {
    const lanewayUpdateCounters_t counters{sizeof(counters), longest_.get(), expertEnds_.get(), rankEnds_.get()};
    expectSuccess(lanewayUpdateHandle(handle.get(), layer.ids.get(), &layer.updateCounters.info, &counters,
                                      trial_.rank.stream().get()));
  }

  void expectDeclined(int longest) const {
    check(longest, std::vector<double>(expertEnds_.rows()), std::vector<double>(rankEnds_.rows()));
  }

  void expectRouted(const Layer& layer, int longest) const {
    const Workload& workload = layer.workload();
    const int self = trial_.rank.index();
    const Received& received = layer.reference().received(self);
    std::vector<double> expertEnds(expertEnds_.rows());
    std::inclusive_scan(received.expertTokens.begin(), received.expertTokens.end(), expertEnds.begin());
    for (size_t expert = 0; expert < received.offsets.size(); ++expert)
      expertEnds[expert] = received.offsets[expert] + received.unpaddedRows[expert];
    std::vector<double> rankEnds;
    for (int home = 0, tokens = 0; home < workload.shape().ranks; ++home) {
      for (int token = 0; token < workload.batch(home); ++token)
        tokens += workload.ranksOf(home, token).contains(self) ? 1 : 0;
      rankEnds.push_back(tokens);
    }
    check(longest, expertEnds, rankEnds);
  }

 private:
  void check(int longest, const std::vector<double>& expertEnds, const std::vector<double>& rankEnds) const {
    expect(longest_.readNumbers()[0] == longest, "longest_batch is {}, not {}", longest_.readNumbers()[0], longest);
    expect(expertEnds_.readNumbers() == expertEnds && expertEnds_.guardsIntact(), "expert_ends is wrong");
    expect(rankEnds_.readNumbers() == rankEnds && rankEnds_.guardsIntact(), "rank_ends is wrong");
  }

  const Trial& trial_;
  DeviceTensor longest_;
  DeviceTensor expertEnds_;
  DeviceTensor rankEnds_;
};

constexpr int kShortBatch = 5;

// Only the last rank has more than a short batch.
Workload lopsided(const Shape& shape, uint64_t seed) {
  Workload workload(shape, seed);
  for (int home = 0; home < shape.ranks - 1; ++home) workload.shortenBatch(home, kShortBatch - home % 2);
  return workload;
}

void longBatchIsRoutedAgain(const Trial& trial) {
  ncclEpGroupConfig_t config = testConfigFor(trial.fit({.expertMajor = true, .eager = true}));
  config.max_dispatch_tokens_per_rank = kShortBatch;
  const OwnedGroup smallGroup = createGroup(trial.rank, config);
  config.max_dispatch_tokens_per_rank = 4096;
  const OwnedGroup group = createGroup(trial.rank, config);
  for (const bool expertMajor : {false, true}) {
    const Shape shape = trial.fit({.expertMajor = expertMajor, .alignment = expertMajor ? 8 : 1, .eager = true});
    expect(bytesFor(group, shape, shape.tokens) * 40 < bytesFor(group, shape, 0), "the memory ignores max_tokens");
    const Layer layer(trial.rank, lopsided(shape, trial.seed));
    const MoreCounters counters(trial, shape);
    const DeviceTensor small(trial.rank.stream(), ncclUint8, {bytesFor(group, shape, kShortBatch)});
    const DeviceTensor large(trial.rank.stream(), ncclUint8, {bytesFor(group, shape, shape.tokens)});
    trial.rank.meet();
    for (const OwnedGroup* declining : {&smallGroup, &group}) {
      counters.update(layer, handleFor(*declining, shape, kShortBatch, small.get()));
      expectNoRows(layer.updateCounters);
      counters.expectDeclined(shape.tokens);
    }
    expectError(ncclEpDispatch(handleFor(group, shape, kShortBatch, small.get()).get(), &layer.dispatchInputs,
                               &layer.dispatchOutputs, nullptr, nullptr, trial.rank.stream().get()),
                kUsage, "holds no routing");

    counters.update(layer, handleFor(group, shape, shape.tokens, large.get()));
    layer.dispatch(handleFor(group, shape, shape.tokens, large.get()));
    layer.combine(handleFor(group, shape, shape.tokens, large.get()));
    layer.checkAll();
    counters.expectRouted(layer, shape.tokens);
    expect(small.guardsIntact() && large.guardsIntact(), "memory beside handle_mem was written");
    trial.rank.meet();
  }
}

void longBatchFailsUnasked(const Trial& trial) {
  const Shape shape = trial.fit();
  const int last = shape.ranks - 1;
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const Layer layer(trial.rank, lopsided(shape, trial.seed));
  const lanewayHandleOptions_t beyond = optionsFor(shape, shape.tokens + 1);
  size_t bytes = 0;
  expectError(lanewayHandleMemSize(group.get(), shape.layout(), nullptr, &beyond, &bytes, shape.topk), kArgument,
              "options.max_tokens is 41");
  const OwnedHandle small = handleFor(group, shape, kShortBatch);
  const OwnedHandle large = handleFor(group, shape, 0);
  trial.rank.meet();
  if (trial.rank.index() == last)
    expectError(ncclEpUpdateHandle(small.get(), layer.ids.get(), nullptr, nullptr), kArgument, "max_tokens is 5");
  replay(trial, [&] {
    layer.update(trial.rank.index() == 0 ? small : large);
    layer.combine(trial.rank.index() == 0 ? small : large);
  });
  expectAllNan(layer.combined);
  const lanewayGroupStatus_t status = statusOf(group);
  expect(status.incident == LANEWAY_INCIDENT_LONG_BATCH &&
             std::string_view(status.message).find(formatted("rank {}", last)) != std::string::npos,
         "the status says '{}'", status.message);
  trial.rank.meet();
}

void sourceColumns(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  for (const bool backward : {false, true}) {
    const Shape shape = trial.fit({.sourceColumns = true, .backward = backward});
    Workload workload(shape, trial.seed);
    for (int home = 0; home < shape.ranks; ++home) {
      const std::span ids = workload.ids(home);
      for (size_t at = 3; at < ids.size(); at += 7) ids[at] = at % 2 == 0 ? -1 : ids[at - 2];
    }
    const Layer layer(trial.rank, workload, {.globalIds = true});
    layer.run(handleFor(group, shape, 0));
    trial.rank.meet();
  }
}

void unusedRows(const Trial& trial) {
  for (const lanewayUnusedRows_t unused : {LANEWAY_UNUSED_ROWS_UNTOUCHED, LANEWAY_UNUSED_ROWS_ALL}) {
    const bool all = unused == LANEWAY_UNUSED_ROWS_ALL;
    checkBothLayouts(trial,
                     trial.fit({.alignment = 16,
                                .unusedRows = unused,
                                .dispatchRecipe = NCCL_EP_DISP_QUANT_FWD,
                                .columnMajorScales = all}),
                     {}, kUsualSms, {.tokensInWindow = all});
  }
}

}  // namespace

std::vector<Scenario> handleOptionScenarios() {
  return {
      {"a batch beyond a handle's memory is routed again", 4, longBatchIsRoutedAgain, kProtocol},
      {"a batch beyond a handle's memory fails the group", 4, longBatchFailsUnasked},
      {"flat rows keep the source's columns", 4, sourceColumns, kWideWarps},
      {"unused rows are left untouched, or all zeroed", 4, unusedRows, kProtocol},
  };
}

}  // namespace laneway
