#include "tools/workload/quantization.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace laneway {
namespace {

constexpr std::array<float, 8> kE2m1{0, 0.5, 1, 1.5, 2, 3, 4, 6};

// Every finite size, in the order of its code.
constexpr auto kE4m3 = [] {
  std::array<float, 127> sizes{};
  for (int code = 0; code < 127; ++code) {
    sizes[code] = static_cast<float>(code < 8 ? code : (8 + code % 8) << (code / 8 - 1)) / 512;
  }
  return sizes;
}();

// The code of the size nearest to that of `value`. Ties go to the even one.
int nearest(std::span<const float> sizes, float value) {
  const double size = std::abs(value);
  const auto above = static_cast<int>(std::ranges::lower_bound(sizes, size) - sizes.begin());
  if (above == 0 || above == std::ssize(sizes)) return std::max(above - 1, 0);
  const double middle = (double{sizes[above - 1]} + sizes[above]) / 2;
  return size > middle || (size == middle && above % 2 == 0) ? above : above - 1;
}

// Equals nearest(kE4m3, value), and is fast enough to check gigabytes.
int e4m3Code(float value) {
  const float size = std::isnan(value) ? 0 : std::min(std::abs(value), kE4m3.back());
  const int octave = std::max(static_cast<int>(std::bit_cast<uint32_t>(size) >> 23) - 127 + 6, 0);
  return 8 * octave + static_cast<int>(std::rint(size * 512 / static_cast<float>(1 << octave)));
}

float largestSize(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

bool allFinite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

// Calls `visit(first, block)`. The last may be short.
template <class Visit>
void forEachBlock(std::span<const float> row, lanewayQuantization_t quantization, Visit visit) {
  const size_t size = blockOf(quantization);
  for (size_t first = 0; first < row.size(); first += size)
    visit(first, row.subspan(first, std::min(size, row.size() - first)));
}

char e4m3Byte(float value) { return static_cast<char>(e4m3Code(value) + (std::signbit(value) ? 128 : 0)); }

// The least e from 0 for which 2^(e - 127) covers the block's largest size over 448. Below the normal floats it is 1.
int mxExponent(std::span<const float> block) {
  const float wanted = largestSize(block) * (1.0F / 448);
  return wanted == 0 ? 0 : std::max(static_cast<int>(std::ceil(std::log2(double{wanted}))) + 127, 1);
}

Payload asFp8(std::span<const float> row, bool roundScales, bool asExponents) {
  Payload payload;
  forEachBlock(row, LANEWAY_QUANT_FP8_BLOCK128, [&](size_t /*first*/, std::span<const float> block) {
    const float largest = std::max(1e-4F, largestSize(block));
    float scale = largest * (1.0F / 448);
    if (roundScales) scale = static_cast<float>(std::exp2(std::ceil(std::log2(double{scale}))));
    const float multiplier = roundScales ? 1 / scale : 448 / largest;
    if (asExponents) {
      payload.scales.push_back(static_cast<char>(std::ilogb(scale) + 127));
    } else {
      for (const char byte : std::bit_cast<std::array<char, sizeof(float)>>(scale)) payload.scales.push_back(byte);
    }
    for (const float value : block) payload.token.push_back(e4m3Byte(value * multiplier));
  });
  return payload;
}

Payload asMxfp8(std::span<const float> row) {
  Payload payload;
  forEachBlock(row, LANEWAY_QUANT_MXFP8, [&](size_t /*first*/, std::span<const float> block) {
    const int exponent = mxExponent(block);
    const float multiplier = std::ldexp(1.0F, 127 - exponent);
    payload.scales.push_back(static_cast<char>(exponent));
    for (const float value : block) payload.token.push_back(e4m3Byte(value * multiplier));
  });
  return payload;
}

constexpr char kE4m3Nan = 127;

// A block whose scale is 0 or NaN has only zeros.
Payload asNvfp4(std::span<const float> row, float rowScale) {
  Payload payload{std::vector<char>(row.size() / 2), {}};
  forEachBlock(row, LANEWAY_QUANT_NVFP4, [&](size_t first, std::span<const float> block) {
    const char scale = allFinite(block) ? e4m3Byte(rowScale * (largestSize(block) / 6)) : kE4m3Nan;
    payload.scales.push_back(scale);
    for (size_t index = first; index < first + block.size() && scale != 0 && scale != kE4m3Nan; ++index) {
      const int code = nearest(kE2m1, row[index] / (kE4m3[scale] / rowScale)) + (std::signbit(row[index]) ? 8 : 0);
      payload.token[index / 2] = static_cast<char>(payload.token[index / 2] | code << index % 2 * 4);
    }
  });
  return payload;
}

void addAsMxfp8(std::span<float> sum, std::span<const float> row, float weight) {
  const Payload payload = asMxfp8(row);
  for (size_t index = 0; index < row.size(); ++index) {
    const auto byte = static_cast<unsigned char>(payload.token[index]);
    const auto exponent = static_cast<unsigned char>(payload.scales[index / blockOf(LANEWAY_QUANT_MXFP8)]);
    const float scale = exponent == 0 ? 0 : std::ldexp(1.0F, exponent - 127);
    sum[index] = std::fma(std::copysign(kE4m3[byte % 128], row[index]), scale * weight, sum[index]);
  }
}

void addAsNvfp4(std::span<float> sum, std::span<const float> row, float weight) {
  const float rowScale = fp4RowScale(row);
  const float inverse = std::isinf(1 / rowScale) ? 1 : 1 / rowScale;
  const Payload payload = asNvfp4(row, rowScale);
  for (size_t index = 0; index < row.size(); ++index) {
    const char byte = payload.scales[index / blockOf(LANEWAY_QUANT_NVFP4)];
    const float scale = byte == kE4m3Nan ? std::nanf("") : kE4m3[byte];
    const float value = std::copysign(kE2m1[payload.token[index / 2] >> index % 2 * 4 & 7], row[index]);
    sum[index] = std::fma(value, scale * inverse * weight, sum[index]);
  }
}

}  // namespace

int blockOf(lanewayQuantization_t quantization) {
  if (quantization == LANEWAY_QUANT_NVFP4) return 16;
  return quantization == LANEWAY_QUANT_MXFP8 ? 32 : 128;
}

Payload quantized(std::span<const float> row, lanewayQuantization_t quantization, bool roundScales) {
  if (quantization == LANEWAY_QUANT_NVFP4) return asNvfp4(row, kGlobalScale);
  if (quantization == LANEWAY_QUANT_MXFP8) return asMxfp8(row);
  const bool asExponents = quantization == LANEWAY_QUANT_FP8_BLOCK128_UE8M0;
  return asFp8(row, roundScales || asExponents, asExponents);
}

float fp4RowScale(std::span<const float> row) {
  float largest = 0;
  forEachBlock(row, LANEWAY_QUANT_NVFP4, [&](size_t /*first*/, std::span<const float> block) {
    if (allFinite(block)) largest = std::max(largest, largestSize(block));
  });
  return std::isinf(2688 / largest) ? 0 : 2688 / largest;
}

void addThrough(lanewayQuantization_t quantization, std::span<float> sum, std::span<const float> row, float weight) {
  if (quantization == LANEWAY_QUANT_NVFP4) return addAsNvfp4(sum, row, weight);
  if (quantization == LANEWAY_QUANT_MXFP8) return addAsMxfp8(sum, row, weight);
  for (size_t index = 0; index < sum.size(); ++index) sum[index] = std::fma(row[index], weight, sum[index]);
}

}  // namespace laneway
