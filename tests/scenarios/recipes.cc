// Rows that travel with scales: forwarded, or quantized on the way.
#include <cmath>

#include "tests/scenarios/mistakes.h"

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

constexpr std::array kDispatchFormats{LANEWAY_QUANT_FP8_BLOCK128, LANEWAY_QUANT_FP8_BLOCK128_UE8M0, LANEWAY_QUANT_MXFP8,
                                      LANEWAY_QUANT_NVFP4};
constexpr std::array kCombineFormats{LANEWAY_QUANT_MXFP8, LANEWAY_QUANT_NVFP4};

// Every format in both calls.
std::vector<Shape> inEveryFormat(Shape shape) {
  std::vector<Shape> shapes;
  for (const lanewayQuantization_t format : kDispatchFormats) {
    shape.quantization = format;
    shape.combinedAs = kCombineFormats[shapes.size() % 2];
    shapes.push_back(shape);
  }
  return shapes;
}

// gpt-oss has 2880. The other rows end inside a unit of the quantizer, and not at a vector.
void anyHiddenSize(const Trial& trial) {
  std::vector<Shape> shapes;
  for (const int hidden : {2880, 1032, 8})
    std::ranges::copy(inEveryFormat({.tokens = 5, .hidden = hidden, .alignment = 4}), std::back_inserter(shapes));
  checkShapes(trial, shapes);
}

void rowsOfSeveralTiles(const Trial& trial) {
  checkShapes(trial,
              inEveryFormat({.tokens = 2, .hidden = 33000, .weighted = !trial.lowLatency, .columnMajorScales = true}));
}

void quantizedInOtherModes(const Trial& trial) {
  checkShapes(trial, inEveryFormat({.tokens = 6, .hidden = 256, .backward = !trial.lowLatency, .roundScales = true}),
              {.sendOnly = true});
  for (const int hidden : {256, 136}) {
    checkShapes(trial, inEveryFormat({.tokens = 6, .hidden = hidden}),
                {.tokensInWindow = true, .scalesInWindow = true, .resultsInWindow = true});
  }
}

// Zeros, sizes below the floor of a scale, values that tie between two codes, and scales at both ends of their range.
void edgesOfEveryFormat(const Trial& trial) {
  std::vector<Shape> shapes = inEveryFormat(trial.fit({.tokens = 4, .hidden = 128}));
  shapes.push_back(shapes.front());
  shapes.back().roundScales = true;
  // Low latency has this recipe in the interface too.
  if (trial.lowLatency) {
    shapes.back().quantization = LANEWAY_QUANT_NONE;
    shapes.back().dispatchRecipe = NCCL_EP_DISP_QUANT_DS_FP8E3M4;
  }
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shapes.front()));
  for (const std::vector<float>& values : std::initializer_list<std::vector<float>>{
           {0.0F, -0.0F, 448.0F, 17.0F, -19.0F, 0x1p-10F, 0x3p-10F, 56.0F, 280.0F},
           {6.0F, 6.0F, 0.25F, -0.75F, 1.25F, 1.75F, 2.5F, -3.5F, 5.0F},
           {0.0F, 1e-6F},
           {0.0F},
           {0x1p-125F, 0x3p-130F},
           {0x1p-115F, -0x3p-131F, 0x1p-133F, 0.0F},
           {0x1p120F, -0x1p125F, -1.0F}}) {
    for (const Shape& shape : shapes) {
      Workload workload(shape, trial.seed);
      workload.drawValuesFrom(values);
      during(formatted("format {} from {}", static_cast<int>(shape.quantization), values.front()),
             [&] { checkOn(trial, group, workload); });
    }
  }
}

// The second rows are longer than a tray.
void droppedRowsHaveNoScales(const Trial& trial) {
  for (const Shape& given : {Shape{.expertMajor = true,
                                   .alignment = 8,
                                   .capacity = 101,
                                   .combinedAs = LANEWAY_QUANT_MXFP8,
                                   .quantization = LANEWAY_QUANT_MXFP8},
                             Shape{.tokens = 3,
                                   .hidden = 20008,
                                   .expertMajor = true,
                                   .alignment = 2,
                                   .capacity = 7,
                                   .combinedAs = LANEWAY_QUANT_NVFP4,
                                   .quantization = LANEWAY_QUANT_NVFP4,
                                   .columnMajorScales = true,
                                   .packedScales = true}}) {
    const Shape shape = trial.fit(given);
    checkOn(trial, createGroup(trial.rank, droppingConfigFor(shape)), Workload(shape, trial.seed));
  }
}

// What ncclEpDispatch and ncclEpCombine refused, they still do.
void refusalsOfFormats(const Trial& trial) {
  const Shape shape = trial.fit({.hidden = 24, .quantization = LANEWAY_QUANT_NVFP4});
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  Layer layer(trial.rank, Workload(shape, trial.seed));
  const OwnedHandle handle = initHandle(group, shape);
  layer.run(handle);
  Arguments call(layer);
  expectError(lanewayDispatchQuantized(handle.get(), &call.sent, &call.arrived, &call.info, nullptr,
                                       LANEWAY_QUANT_NVFP4, nullptr),
              kArgument, "options.global_scale is NULL");
  call.dispatchConfig.quant_recipe = NCCL_EP_DISP_QUANT_DS_FP8E3M4;
  expectError(ncclEpDispatch(handle.get(), &call.sent, &call.arrived, &call.info, &call.dispatchConfig, nullptr),
              kArgument, trial.lowLatency ? "multiple of 256" : "needs the low-latency");
  const auto combine = [&](ncclEpCombQuant_t recipe) {
    call.combineConfig.quant_recipe = recipe;
    return ncclEpCombine(handle.get(), &call.returned, &call.summed, &call.combineConfig, nullptr);
  };
  expectError(combine(NCCL_EP_COMB_QUANT_MXFP8), kArgument,
              trial.lowLatency ? "needs the high-throughput" : "multiple of 64");
  expectError(combine(NCCL_EP_COMB_QUANT_NVFP4), kArgument,
              trial.lowLatency ? "multiple of 32" : "needs the low-latency");
  const auto quantize = [&](lanewayQuantization_t format, const ncclEpCombineConfig_t* config) {
    return lanewayCombineQuantized(handle.get(), &call.returned, &call.summed, config, format, nullptr);
  };
  expectError(quantize(LANEWAY_QUANT_MXFP8, &call.combineConfig), kArgument, "quant_recipe must be 0");
  expectError(quantize(LANEWAY_QUANT_FP8_BLOCK128, nullptr), kArgument, "a combine takes no FP8");
  layer.run(handle);
  trial.rank.meet();
}

// Loss scaling must still find them after the trip, and they must not spread beyond their block.
void nonFiniteValuesSurvive(const Trial& trial) {
  for (const lanewayQuantization_t format : kCombineFormats) {
    const Shape shape = trial.fit({.tokens = 1, .hidden = 96, .experts = 1, .topk = 1, .combinedAs = format});
    const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
    const Layer layer(trial.rank, Workload(shape, trial.seed));
    std::vector<double> row(shape.hidden, 2);
    row[3] = std::nan("");
    row[40] = -HUGE_VAL;
    layer.results.writeNumbers([&](size_t index) { return row[index]; });
    layer.queueAll(initHandle(group, shape));
    const std::vector<double> sum = layer.combined.readNumbers();
    const bool kept = format == LANEWAY_QUANT_MXFP8 ? sum[4] == 2 && sum[40] == -HUGE_VAL : std::isnan(sum[40]);
    expect(kept && std::isnan(sum[3]) && sum[16] == 2 && std::isnan(sum[41]) && sum[64] == 2,
           "they came back as {} and {}", sum[3], sum[40]);
  }
}

// A block with infinity gets NaN as its scale, and so do all if the global scale is infinite.
void nonFiniteNvfp4Dispatch(const Trial& trial) {
  const Shape shape =
      trial.fit({.tokens = 1, .hidden = 32, .experts = 1, .topk = 1, .quantization = LANEWAY_QUANT_NVFP4});
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const Layer layer(trial.rank, Workload(shape, trial.seed));
  layer.tokens.writeNumbers([](size_t index) { return index == 20 ? HUGE_VAL : 6; });
  constexpr char kOne = 0x38;
  constexpr char kNan = 0x7F;
  for (const double globalScale : {1.0, HUGE_VAL}) {
    layer.globalScale.writeNumbers([&](size_t /*index*/) { return globalScale; });
    layer.queueAll(initHandle(group, shape));
    layer.receivedScales.readRows([&](size_t /*row*/, std::span<const char> scales) {
      expect(scales[0] == (globalScale == 1 ? kOne : kNan) && scales[1] == kNan, "the scales are {:d} and {:d}",
             scales[0], scales[1]);
    });
  }
}

}  // namespace

std::vector<Scenario> recipeScenarios() {
  return {
      {"forwarded scales", 4, forwardedScales, kProtocol | kBothAlgorithms},
      {"forwarded scales of any length", 4, longScales, kBothAlgorithms | kHeavy},
      {"every format at any hidden size", 4, anyHiddenSize, kBothAlgorithms | kWideWarps},
      {"every format in rows of several tiles", 4, rowsOfSeveralTiles, kBothAlgorithms | kHeavy},
      {"every format backward, sent only and in windows", 4, quantizedInOtherModes, kBothAlgorithms},
      {"the edges of every format", 4, edgesOfEveryFormat, kBothAlgorithms},
      {"quantized rows are dropped", 4, droppedRowsHaveNoScales, kProtocol | kWideWarps},
      {"formats that a call does not take", 4, refusalsOfFormats, kBothAlgorithms},
      {"a quantized combine keeps NaN and infinity", 1, nonFiniteValuesSurvive, kFixedRanks | kBothAlgorithms},
      {"an NVFP4 dispatch marks what is not finite", 1, nonFiniteNvfp4Dispatch, kFixedRanks | kBothAlgorithms},
  };
}

}  // namespace laneway
