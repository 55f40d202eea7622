// The invariant sum, whose bits depend on nothing but the token.
#include <algorithm>
#include <cstring>

#include "runtime/format.h"
#include "tests/scenarios/common.h"

namespace laneway {
namespace {

constexpr int kHome = 0;

// The bytes of the first tokens of one home after a layer whose results depend on the token and the expert alone.
std::vector<char> outputOf(const Trial& trial, const Workload& workload, int tokens, const CallStyle& style = {}) {
  const Shape& shape = workload.shape();
  const OwnedGroup group = placingGroup(trial, shape);
  Layer layer(trial.rank, workload, style);
  const OwnedHandle handle = initHandle(group, shape);
  const std::vector<ReceivedRow>& rows = layer.reference().received(trial.rank.index()).rows;
  layer.results.writeRows([&](size_t index, std::span<char> bytes) {
    if (index >= rows.size() || !rows[index].real()) return;
    const ReceivedRow& row = rows[index];
    const int64_t expert = workload.ids(row.home, row.token)[shape.lowLatency ? row.maker : row.choices[0].column];
    std::ranges::copy(workload.result(row.home, row.token, static_cast<int>(expert)).bytes, bytes.begin());
  });
  if (shape.weighted) layer.combineInputs.topk_weights = layer.receivedWeights.get();
  trial.rank.meet();
  layer.queueAll(handle);
  std::vector<char> output;
  layer.combined.readRows([&](size_t token, std::span<const char> bytes) {
    if (trial.rank.index() == kHome && std::cmp_less(token, tokens))
      output.insert(output.end(), bytes.begin(), bytes.end());
  });
  trial.rank.meet();
  return output;
}

// What one rank would make of them by itself.
std::vector<char> plainOutput(const Workload& workload, int tokens) {
  const Shape& shape = workload.shape();
  const ElementType type(shape.dtype);
  std::vector<char> output(tokens * shape.rowBytes());
  for (int token = 0; token < tokens; ++token) {
    std::vector<float> sum(shape.hidden);
    for (int column = 0; column < shape.topk; ++column) {
      const RowData result = workload.result(kHome, token, static_cast<int>(workload.ids(kHome, token)[column]));
      addThrough(shape.combinedAs, sum, result.values, workload.weight(kHome, token, column));
    }
    for (int index = 0; index < shape.hidden; ++index)
      type.write(type.round(sum[index]), &output[(token * shape.hidden + index) * type.bytes()]);
  }
  return output;
}

void sameBitsEverywhere(const Trial& trial) {
  constexpr int kTokens = 10;
  for (const lanewayQuantization_t format : {LANEWAY_QUANT_NONE, LANEWAY_QUANT_NVFP4}) {
    const Shape base = trial.fit({.hidden = 512,
                                  .topk = 8,
                                  .expertMajor = true,
                                  .skew = 1,
                                  .weighted = true,
                                  .spareSlots = 2,
                                  .combinedAs = format});
    const Workload batch(base, trial.seed);
    const std::vector<char> wanted = plainOutput(batch, trial.rank.index() == kHome ? kTokens : 0);
    const auto check = [&](const char* change, const Workload& workload, const CallStyle& style = {}) {
      expect(outputOf(trial, workload, kTokens, style) == wanted, "the bits differ {}", change);
    };
    Workload workload = batch;
    check("without a table", workload);
    workload.place(randomTable(base, trial.seed));
    check("under a table", workload);
    if (format == LANEWAY_QUANT_NONE) check("with a signal", workload, {.signalColumns = 256});
    for (int home = 0; home < base.ranks; ++home) workload.shortenBatch(home, home == kHome ? kTokens : home);
    workload.place(randomTable(base, trial.seed + 1));
    check("in another batch", workload);
    Shape decoding = base;
    decoding.lowLatency = true;
    decoding.weighted = false;
    check("in low latency", workload.routedAs(decoding));
  }
}

// The rings cannot hold a whole row for each column, and wrap many times.
void wideRowsAndManyColumns(const Trial& trial) {
  for (const auto& [hidden, topk] : {std::pair(7168, 8), {9000, 22}, {64, 44}}) {
    Shape shape = trial.fit({.tokens = 30, .hidden = hidden, .experts = 48, .topk = topk, .expertMajor = true});
    shape.spareSlots = 1;
    const OwnedGroup group = placingGroup(trial, shape);
    for (const lanewayQuantization_t format : {LANEWAY_QUANT_NONE, LANEWAY_QUANT_MXFP8}) {
      shape.combinedAs = format;
      shape.weighted = topk != 22;
      shape.backward = topk == 22 && format == LANEWAY_QUANT_NONE;
      Workload workload(shape, trial.seed);
      workload.place(randomTable(shape, trial.seed));
      checkOn(trial, group, workload);
      if (format == LANEWAY_QUANT_NONE) checkOn(trial, group, workload, {.signalRows = 8, .signalColumns = 512});
    }
  }
}

}  // namespace

std::vector<Scenario> invarianceScenarios() {
  return {
      {"invariance: the same bits under any placement, batch and algorithm", 4, sameBitsEverywhere},
      {"invariance: wide rows and many columns", 4, wideRowsAndManyColumns, kHeavy},
  };
}

}  // namespace laneway
