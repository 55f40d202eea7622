// The codec of NVFP4, whose E2M1 values have the sizes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
#pragma once

#include "jit_templates/rows/codec.cuh"
#include "jit_templates/rows/e4m3.cuh"

namespace laneway {

#ifdef LANEWAY_HAS_E2M1
using hw::packE2m1;
using hw::widenE2m1;
#else
// Adding a large power of two rounds a size of at most 6 to even, and leaves the number of half octaves in the last
// bits.
inline uint32_t narrowE2m1(float value) {
  const uint32_t bits = hw::bitCast<uint32_t>(value);
  const uint32_t size = bits & 0x7FFFFFFF;
  const uint32_t octave = greater(size >> 23, 127U);
  const uint32_t sum = hw::bitCast<uint32_t>(hw::bitCast<float>(size) + hw::bitCast<float>((octave + 22) << 23));
  return ((sum + 2 * (octave - 127)) & 7) | bits >> 31 << 3;
}
inline uint32_t packE2m1(float low, float high) { return narrowE2m1(low) | narrowE2m1(high) << 4; }

// Its bits, put where FP16 keeps them, are the value times 2^-14.
inline float widenE2m1(uint8_t pair, int half) {
  const uint32_t code = pair >> 4 * half;
  return hw::widenFp16(static_cast<uint16_t>((code & 8) << 12 | (code & 7) << 9)) * 0x1p14F;
}
#endif

// Divides BF16 values by one positive number, and limits their size to 6. A product with the reciprocal and one
// correction equal the rounded quotient, for every pair of their mantissas. A power of two keeps both in range.
class BlockDivisor {
 public:
  explicit BlockDivisor(float divisor)
      : power_(hw::bitCast<float>((254 - lesser(greater(hw::bitCast<uint32_t>(divisor) >> 23, 1U), 253U)) << 23)),
        divisor_(divisor * power_),
        reciprocal_(1 / divisor_) {}

  float operator()(float value) const {
    const uint32_t bits = hw::bitCast<uint32_t>(value);
    const float size = hw::bitCast<float>(bits & 0x7FFFFFFF) * power_;
    const float guess = size * reciprocal_;
    const float quotient = hw::multiplyAdd(hw::multiplyAdd(-guess, divisor_, size), reciprocal_, guess);
    return hw::bitCast<float>(hw::bitCast<uint32_t>(lesser(6.0F, quotient)) | (bits & 0x80000000));
  }

 private:
  float power_;
  float divisor_;
  float reciprocal_;
};

// E2M1 has neither NaN nor infinity, so a block with one gets NaN as its scale. A factor of 0 makes all values 0.
template <>
struct Codec<FormatId::kNvFp4> {
  using Codes = uint32_t;

  // It is not finite if any value is not, since NaN has the highest bits.
  static float largestIn(const Unit& unit) {
    uint32_t largest = 0;
    LANEWAY_UNROLL
    for (int word = 0; word < 8; ++word) {
      const uint32_t sizes = unit[word / 4].words[word % 4] & 0x7FFF7FFF;
      largest = greater(largest, greater(sizes, sizes << 16));
    }
    return Bf16::widen(largest, 1);
  }
  static BlockScale scaleFor(float largest, float rowScale, bool /*roundScales*/) {
    constexpr uint32_t kNan = 0x7F;
    if (!isFinite(largest) || !isFinite(rowScale)) return {kNan, 0};
    const auto scale = static_cast<uint8_t>(packE4m3(rowScale * (largest / 6), 0));
    return {scale, scale % 128 == 0 ? 0 : widenE4m3(scale) / rowScale};
  }
  static Codes narrow(const hw::Vector& vector, float factor) {
    if (factor == 0) return 0;
    const BlockDivisor divide(factor);
    Codes codes = 0;
    LANEWAY_UNROLL
    for (int at = 0; at < 8; at += 2)
      codes |= packE2m1(divide(elementOf<Bf16>(vector, at)), divide(elementOf<Bf16>(vector, at + 1))) << 4 * at;
    return codes;
  }
  static float rowScaleFor(float largest) { return isFinite(2688 / largest) ? 2688 / largest : 0; }
  static float widen(Codes codes, int value) {
    return widenE2m1(static_cast<uint8_t>(codes >> value / 2 * 8), value % 2);
  }
  static float widenScale(uint32_t bits) { return widenE4m3(static_cast<uint8_t>(bits)); }
};

}  // namespace laneway
