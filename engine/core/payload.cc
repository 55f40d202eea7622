#include "engine/core/payload.h"

#include <bit>

namespace laneway {
namespace {

Tensor inputTokensOf(const DispatchArguments& arguments) {
  const auto among = [&](std::initializer_list<ncclDataType_t> dtypes) {
    return Tensor("inputs.tokens", arguments.inputs.tokens, 2, dtypes);
  };
  if (arguments.format() != FormatId::kPlain) return among({ncclBfloat16});
  if (!arguments.forwardsScales) return among({ncclBfloat16, ncclFloat16, ncclFloat32, ncclUint8});
  return among({ncclFloat32, ncclFloat16, ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2, ncclFloat4x2, ncclUint8});
}

ncclDataType_t dtypeOf(ScaleType scale) {
  if (scale == ScaleType::kFp32) return ncclFloat32;
  return scale == ScaleType::kUe8m0 ? ncclUint8 : ncclFloat8e4m3;
}

}  // namespace

Payload::Payload(const DispatchArguments& arguments, uint32_t maxRowBytes, uint32_t unit)
    : inputTokens(inputTokensOf(arguments)), arguments_(arguments) {
  sizes.bytes = inputTokens.rowBytes(maxRowBytes, arguments.hasScales() ? kVectorBytes : unit);
  if (arguments.forwardsScales) {
    inputScales = Tensor("inputs.scales", arguments.inputs.scales, 2, {});
    inputScales->setStrides(arguments.extras.input_scale_strides);
    inputScales->requireRows(inputTokens.rows(), "the row count of inputs.tokens");
    sizes.scaleBytes = inputScales->rowBytes(maxRowBytes, 1);
    require(sizes.bytes + sizes.scaleBytes <= maxRowBytes,
            "a row has {} bytes and its scales {}, but max_token_bytes is {}.", sizes.bytes, sizes.scaleBytes,
            maxRowBytes);
  } else if (arguments.hasScales()) {
    requireAbsent(arguments.inputs.scales, "inputs.scales", "when the library quantizes");
    sizes = RowSizes::quantized(arguments.format(), sizes.bytes / 2);
  } else {
    requireAbsent(arguments.inputs.scales, "inputs.scales", "without a quant_recipe");
    requireAbsent(arguments.outputs.scales, "outputs.scales", "when the rows have no scales");
  }
  if (!formatOf(sizes.format).hasRowScale)
    requireAbsent(arguments.extras.global_scale, "options.global_scale", "unless the quantization has one");
}

Tensor Payload::outputTokens(unsigned rank) const {
  const ncclDataType_t quantized = formatOf(sizes.format).bits == 4 ? ncclFloat4x2 : ncclFloat8e4m3;
  Tensor tokens("outputs.tokens", arguments_.outputs.tokens, rank,
                {sizes.quantizes() ? quantized : inputTokens.dtype()});
  if (rank != Tensor::kAnyRank)
    tokens.requireColumns(sizes.bytes / tokens.elementBytes(), "the width that inputs.tokens gives");
  return tokens;
}

Tensor Payload::outputScales(unsigned rank) const {
  const ncclDataType_t dtype = inputScales ? inputScales->dtype() : dtypeOf(formatOf(sizes.format).scale);
  const ncclEpTensor_t* given = arguments_.outputs.scales;
  Tensor scales = bytesOf(dtype) == 1 ? Tensor("outputs.scales", given, rank, {dtype, ncclInt32})
                                      : Tensor("outputs.scales", given, rank, {dtype});
  scales.requireColumns(divideUp<size_t>(sizes.scaleBytes, scales.elementBytes()), "the width of a row's scales");
  scales.setStrides(arguments_.extras.output_scale_strides);
  scales.requireNoOverlap();
  return scales;
}

Strided Payload::placeScales(const Tensor& scales, const AddressSpace& space) const {
  return scales.strided(space, sizes.scaleBytes, arguments_.forwardedAlignment);
}

Quantization Payload::quantization(const AddressSpace& space) const {
  const RowFormat format = formatOf(sizes.format);
  Quantization made{sizes.format, sizes.format == FormatId::kFp8 && arguments_.options.round_scales != 0,
                    static_cast<uint8_t>(std::countr_zero(16 / format.bits))};
  if (!format.hasRowScale) return made;
  const Tensor scale("options.global_scale", arguments_.extras.global_scale, 1, {ncclFloat32});
  scale.requireShape({1});
  made.rowScale = reinterpret_cast<const float*>(scale.data(space));
  return made;
}

uint32_t combinedRowBytes(const Tensor& tokens, FormatId format, uint32_t maxRowBytes, uint32_t unit) {
  if (format == FormatId::kPlain) return tokens.rowBytes(maxRowBytes, unit);
  require(tokens.dtype() == ncclBfloat16, "a combine through {} needs bf16 tokens.", formatOf(format).name);
  return tokens.rowBytes(maxRowBytes, kVectorBytes);
}

}  // namespace laneway
