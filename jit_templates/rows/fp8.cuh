// Quantizing BF16 rows to E4M3 with a scale for each block. docs/quantization.md gives the formulas, which this follows
// to the bit.
#pragma once

#include "jit_templates/rows/format.h"
#include "jit_templates/rows/reduce.cuh"

namespace laneway {

// A thread quantizes this many elements at a time: two vectors in, one out.
constexpr int kUnitElements = kVectorBytes;

inline float bf16At(const hw::Vector* unit, int element) { return elementOf<Bf16>(unit[element / 8], element % 8); }

// NaN is ignored.
inline float largestSize(const hw::Vector* unit) {
  uint32_t pair = 0;
  LANEWAY_UNROLL
  for (int word = 0; word < kUnitElements / 2; ++word) pair = hw::largerBf16Sizes(pair, unit[word / 4].words[word % 4]);
  return Bf16::widen(hw::largerBf16Sizes(pair, pair >> 16) & 0x7FFF, 0);
}

struct Fp8Scale {
  float stored;  // MXFP8 keeps only its exponent
  float multiplier;
};

inline Fp8Scale fp8Scale(float largest, Fp8 format) {
  constexpr float kLargestE4m3 = 448;
  if (format != Fp8::kMx) largest = greater(largest, 1e-4F);
  const float exact = largest * (1 / kLargestE4m3);
  if (format == Fp8::kExactScales) return {exact, kLargestE4m3 / largest};
  const uint32_t exponent = lesser((hw::bitCast<uint32_t>(exact) + 0x7FFFFF) >> 23, 254U);
  // Only infinity has the last exponent, and no other value beside it survives.
  return {hw::bitCast<float>(exponent << 23), exponent == 254 ? 0x1p-127F : hw::bitCast<float>((254 - exponent) << 23)};
}

inline hw::Vector packUnit(const hw::Vector* unit, float multiplier) {
  hw::Vector packed{};
  LANEWAY_UNROLL
  for (int at = 0; at < kUnitElements; at += 2) {
    packed.words[at / 4] |= hw::packE4m3(bf16At(unit, at) * multiplier, bf16At(unit, at + 1) * multiplier)
                            << at % 4 * 8;
  }
  return packed;
}

// Collective over the warp. Unit `pass * kWarpWidth + thread` brings its largest size and gets that of its block.
template <int kPasses>
void spreadOverBlocks(float (&largest)[kPasses], Fp8 format) {
  LANEWAY_UNROLL
  for (int bit = 1; bit < static_cast<int>(blockOf(Fp8::kExactScales)) / kUnitElements; bit *= 2) {
    if (bit * kUnitElements == static_cast<int>(blockOf(format))) return;
    LANEWAY_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const float other =
          bit < hw::kWarpWidth ? partnersValue(largest[pass], bit) : largest[pass ^ bit / hw::kWarpWidth];
      largest[pass] = greater(largest[pass], other);
    }
  }
}

// Collective over the warp. `load(offset)` gives a vector of the input, `store(element, vector)` takes one of the
// output, and `storeScale(offset, scale)` a float or a byte.
template <int kPasses = 4, class Load, class Store, class StoreScale>
void quantizeFp8(uint32_t elements, Fp8 format, Load load, Store store, StoreScale storeScale) {
  constexpr uint32_t kStride = hw::kWarpWidth * kUnitElements;
  LANEWAY_ROLLED
  for (uint32_t first = 0; first < elements; first += kPasses * kStride) {
    const auto startOf = [&](int pass) { return first + pass * kStride + hw::thread() * kUnitElements; };
    hw::Vector units[kPasses][2] = {};
    float largest[kPasses];
    LANEWAY_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (startOf(pass) >= elements) continue;
      units[pass][0] = load(2 * startOf(pass));
      units[pass][1] = load(2 * startOf(pass) + kVectorBytes);
    }
    LANEWAY_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) largest[pass] = largestSize(units[pass]);
    spreadOverBlocks(largest, format);
    LANEWAY_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t start = startOf(pass);
      if (start >= elements) continue;
      const Fp8Scale scale = fp8Scale(largest[pass], format);
      store(start, packUnit(units[pass], scale.multiplier));
      if ((start & (blockOf(format) - 1)) != 0) continue;
      if (format == Fp8::kMx) {
        storeScale(start / kElementsPerScaleByte, static_cast<uint8_t>(hw::bitCast<uint32_t>(scale.stored) >> 23));
      } else {
        storeScale(start / kElementsPerScaleByte, scale.stored);
      }
    }
  }
}

}  // namespace laneway
