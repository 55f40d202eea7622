#include "engine/payload.h"

namespace laneway {
namespace {

Fp8 blockScaled(const ncclEpDispatchConfig_t& options) {
  return options.round_scales != 0 ? Fp8::kPowerOfTwoScales : Fp8::kExactScales;
}

Tensor inputTokensOf(const DispatchArguments& arguments, Recipe recipe) {
  const auto among = [&](std::initializer_list<ncclDataType_t> dtypes) {
    return Tensor("inputs.tokens", arguments.inputs.tokens, 2, dtypes);
  };
  if (recipe.fp8 != Fp8::kOff) return among({ncclBfloat16});
  if (!recipe.forwardsScales) return among({ncclBfloat16, ncclFloat16, ncclFloat32, ncclUint8});
  return among({ncclFloat32, ncclFloat16, ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2, ncclFloat4x2});
}

Arriving copyOf(const Tensor& input, uint32_t maxRowBytes, uint32_t unit) {
  return {input.dtype(), input.columns(), input.rowBytes(maxRowBytes, unit)};
}

}  // namespace

Recipe recipeOf(const ncclEpDispatchConfig_t& options, bool lowLatency) {
  const auto recipe = readEnum(options.quant_recipe, "quant_recipe", NCCL_EP_DISP_QUANT_DS_FP8E3M4);
  require(recipe != NCCL_EP_DISP_QUANT_DS_FP8E3M4 || lowLatency,
          "NCCL_EP_DISP_QUANT_DS_FP8E3M4 needs the low-latency algorithm. lanewayDispatchQuantized works in both.");
  require(recipe != NCCL_EP_DISP_QUANT_FWD || options.round_scales == 0,
          "round_scales must be 0 for scales that are forwarded.");
  return {.forwardsScales = recipe == NCCL_EP_DISP_QUANT_FWD,
          .fp8 = recipe == NCCL_EP_DISP_QUANT_DS_FP8E3M4 ? blockScaled(options) : Fp8::kOff};
}

Recipe recipeOf(const ncclEpDispatchConfig_t& options, const lanewayQuantization_t& quantization) {
  require(enumBits(options.quant_recipe) == NCCL_EP_DISP_QUANT_NONE, "quant_recipe must be 0 in this call.");
  const unsigned wanted = enumBits(quantization);
  require(wanted == LANEWAY_QUANT_FP8_BLOCK128 || wanted == LANEWAY_QUANT_MXFP8,
          "quantization is {}, but it must be LANEWAY_QUANT_FP8_BLOCK128 or LANEWAY_QUANT_MXFP8.",
          static_cast<int>(wanted));
  return {.fp8 = wanted == LANEWAY_QUANT_MXFP8 ? Fp8::kMx : blockScaled(options)};
}

Payload::Payload(const DispatchArguments& arguments, Recipe recipe, uint32_t maxRowBytes, uint32_t unit)
    : inputTokens(inputTokensOf(arguments, recipe)) {
  if (recipe.forwardsScales) {
    inputScales = Tensor("inputs.scales", arguments.inputs.scales, 2,
                         {ncclFloat32, ncclFloat16, ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2, ncclUint8});
    inputScales->requireRows(inputTokens.rows(), "the row count of inputs.tokens");
    tokens = copyOf(inputTokens, maxRowBytes, kVectorBytes);
    scales = copyOf(*inputScales, maxRowBytes, kVectorBytes);
    require(tokens.rowBytes + scales.rowBytes <= maxRowBytes,
            "a row has {} bytes and its scales {}, but max_token_bytes is {}.", tokens.rowBytes, scales.rowBytes,
            maxRowBytes);
  } else if (recipe.fp8 != Fp8::kOff) {
    requireAbsent(arguments.inputs.scales, "inputs.scales", "when the library quantizes");
    const uint32_t elements = inputTokens.rowBytes(maxRowBytes, 2 * blockOf(recipe.fp8)) / 2;
    tokens = {ncclFloat8e4m3, elements, elements};
    scales = {recipe.fp8 == Fp8::kMx ? ncclUint8 : ncclFloat32, elements / blockOf(recipe.fp8),
              elements / kElementsPerScaleByte};
  } else {
    requireAbsent(arguments.inputs.scales, "inputs.scales", "without a quant_recipe");
    requireAbsent(arguments.outputs.scales, "outputs.scales", "without a quant_recipe");
    tokens = copyOf(inputTokens, maxRowBytes, unit);
  }
}

}  // namespace laneway
