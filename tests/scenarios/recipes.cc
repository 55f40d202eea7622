// Rows that travel with scales: forwarded, or quantized on the way.
#include <cmath>

#include "tests/scenarios/common.h"

namespace laneway {
namespace {

void forwardedScales(const Trial& trial) {
  for (const bool other : {false, true}) {
    checkBothLayouts(trial,
                     {.tokens = 10,
                      .alignment = 4,
                      .backward = other && !trial.lowLatency,
                      .dispatchRecipe = NCCL_EP_DISP_QUANT_FWD},
                     {}, kUsualSms, {.sendOnly = other});
  }
}

// Both parts take several tiles, or one of them ends long before the other.
void longScales(const Trial& trial) {
  for (const auto& [hidden, scales] : {std::pair(20000, 1500), {8, 9000}, {30000, 4}}) {
    checkBothLayouts(
        trial, {.tokens = 5, .hidden = hidden, .dispatchRecipe = NCCL_EP_DISP_QUANT_FWD, .forwardedScales = scales});
  }
}

// Zeros, sizes below the floor of a scale, and values that tie between two codes.
void checkEdges(const Trial& trial, const Shape& shape) {
  for (const std::vector<float>& values : std::initializer_list<std::vector<float>>{
           {0.0F, -0.0F, 448.0F, 17.0F, -19.0F, 0x1p-10F, 0x3p-10F, 56.0F, 280.0F},
           {0.0F, 1e-6F},
           {0.0F},
           {0x1p-125F, 0x3p-130F},
           {0x1p120F, -1.0F}}) {
    checkBothLayouts(trial, shape, [&](Workload& workload) { workload.drawValuesFrom(values); });
  }
}

// Low latency has this recipe in the interface too.
void fp8Dispatch(const Trial& trial) {
  for (const bool roundScales : {false, true}) {
    Shape shape{.tokens = 6,
                .hidden = roundScales ? 7168 : 384,
                .alignment = 4,
                .quantization = LANEWAY_QUANT_FP8_BLOCK128,
                .roundScales = roundScales};
    checkBothLayouts(trial, shape, {}, kUsualSms, {.sendOnly = roundScales});
    shape.hidden = 128;
    if (trial.lowLatency) {
      shape.quantization.reset();
      shape.dispatchRecipe = NCCL_EP_DISP_QUANT_DS_FP8E3M4;
    }
    checkEdges(trial, shape);
  }
}

void mxfp8Dispatch(const Trial& trial) {
  for (const int hidden : {512, 2880, 32768}) {
    checkBothLayouts(trial, {.tokens = 6,
                             .hidden = hidden,
                             .alignment = 4,
                             .backward = hidden == 512 && !trial.lowLatency,
                             .quantization = LANEWAY_QUANT_MXFP8});
  }
  checkEdges(trial, {.tokens = 6, .hidden = 32, .quantization = LANEWAY_QUANT_MXFP8});
}

void mxfp8Combine(const Trial& trial) {
  checkBothLayouts(trial, {.hidden = 512, .mxCombine = true});
  checkBothLayouts(trial, {.hidden = 96, .backward = true, .mxCombine = true});
  checkBothLayouts(trial, {.tokens = 6, .hidden = 32768, .weighted = true, .mxCombine = true});
  checkEdges(trial, {.tokens = 6, .hidden = 32, .mxCombine = true});
}

void droppedRowsHaveNoScales(const Trial& trial) {
  const Shape shape = trial.fit(
      {.expertMajor = true, .alignment = 8, .capacity = 101, .mxCombine = true, .quantization = LANEWAY_QUANT_MXFP8});
  checkOn(trial, createGroup(trial.rank, droppingConfigFor(shape)), Workload(shape, trial.seed));
}

// Loss scaling must still find them after the trip, and they must not spread beyond their block.
void nonFiniteValuesSurvive(const Trial& trial) {
  const Shape shape{.ranks = 1, .tokens = 1, .hidden = 96, .experts = 1, .topk = 1, .mxCombine = true};
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const Layer layer(trial.rank, Workload(shape, trial.seed));
  std::vector<double> row(shape.hidden, 2);
  row[3] = std::nan("");
  row[40] = -HUGE_VAL;
  layer.results.writeNumbers([&](size_t index) { return row[index]; });
  layer.queueAll(initHandle(group, shape));
  const std::vector<double> sum = layer.combined.readNumbers();
  expect(std::isnan(sum[3]) && sum[4] == 2 && sum[40] == -HUGE_VAL && std::isnan(sum[41]) && sum[64] == 2,
         "they came back as {} and {}", sum[3], sum[40]);
}

}  // namespace

std::vector<Scenario> recipeScenarios() {
  return {
      {"forwarded scales", 4, forwardedScales, kProtocol | kBothAlgorithms},
      {"forwarded scales of any length", 4, longScales, kBothAlgorithms | kHeavy},
      {"FP8 dispatch", 4, fp8Dispatch, kBothAlgorithms},
      {"MXFP8 dispatch", 4, mxfp8Dispatch, kBothAlgorithms | kHeavy},
      {"MXFP8 combine", 4, mxfp8Combine, kWideWarps},
      {"quantized rows are dropped", 4, droppedRowsHaveNoScales, kProtocol | kWideWarps},
      {"MXFP8 keeps NaN and infinity", 1, nonFiniteValuesSurvive, kFixedRanks},
  };
}

}  // namespace laneway
