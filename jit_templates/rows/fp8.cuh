// The codecs whose values are E4M3.
#pragma once

#include "jit_templates/rows/codec.cuh"
#include "jit_templates/rows/e4m3.cuh"

namespace laneway {

struct E4m3Codec {
  using Codes = uint64_t;
  static constexpr float kLargest = 448;
  static constexpr float kLeastFp8Size = 1e-4F;

  // NaN is ignored.
  static float largestIn(const Unit& unit) {
    uint32_t pair = 0;
    LANEWAY_UNROLL
    for (int word = 0; word < 8; ++word) pair = hw::largerBf16Sizes(pair, unit[word / 4].words[word % 4]);
    return Bf16::widen(hw::largerBf16Sizes(pair, pair >> 16) & 0x7FFF, 0);
  }
  static Codes narrow(const hw::Vector& vector, float factor) {
    uint32_t words[2] = {};
    LANEWAY_UNROLL
    for (int at = 0; at < 8; at += 2)
      words[at / 4] |= packE4m3(elementOf<Bf16>(vector, at) * factor, elementOf<Bf16>(vector, at + 1) * factor)
                       << at % 4 * 8;
    return Codes{words[1]} << 32 | words[0];
  }
  static float widen(Codes codes, int value) {
    return widenE4m3(static_cast<uint16_t>(codes >> value / 2 * 16), value % 2);
  }

  // The least power of two that covers a size, as UE8M0. Only infinity has the last exponent, and no other value beside
  // it survives.
  static BlockScale exponentFor(float largest) {
    const uint32_t exponent = lesser((hw::bitCast<uint32_t>(largest * (1 / kLargest)) + 0x7FFFFF) >> 23, 254U);
    return {exponent, exponent == 254 ? 0x1p-127F : hw::bitCast<float>((254 - exponent) << 23)};
  }
};

template <>
struct Codec<FormatId::kFp8> : E4m3Codec {
  static BlockScale scaleFor(float largest, float /*rowScale*/, bool roundScales) {
    largest = greater(largest, kLeastFp8Size);
    if (!roundScales) return {hw::bitCast<uint32_t>(largest * (1 / kLargest)), kLargest / largest};
    const BlockScale power = exponentFor(largest);
    return {power.bits << 23, power.factor};
  }
};

template <>
struct Codec<FormatId::kFp8Ue8m0> : E4m3Codec {
  static BlockScale scaleFor(float largest, float /*rowScale*/, bool /*roundScales*/) {
    return exponentFor(greater(largest, kLeastFp8Size));
  }
};

template <>
struct Codec<FormatId::kMxFp8> : E4m3Codec {
  static BlockScale scaleFor(float largest, float /*rowScale*/, bool /*roundScales*/) { return exponentFor(largest); }
  // Infinity comes back as such, and the zeros beside it as NaN.
  static float widenScale(uint32_t bits) { return hw::bitCast<float>((bits == 254 ? 255 : bits) << 23); }
};

}  // namespace laneway
