#include "engine/core/payload.h"

namespace laneway {
namespace {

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
