// The GPU's conversions between fp32 and its narrow formats: to nearest even, with one NaN.
#pragma once

#include <stdint.h>

namespace laneway::emulator {

constexpr uint16_t kNarrowNaN = 0x7FFF;

constexpr bool isNan(float value) { return (__builtin_bit_cast(uint32_t, value) & 0x7FFFFFFF) > 0x7F800000; }

// Drops the low `bits` bits, rounding to nearest even.
constexpr uint32_t roundOff(uint32_t value, int bits) {
  return (value + (1U << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

constexpr uint16_t narrowBf16(float value) {
  return isNan(value) ? kNarrowNaN : static_cast<uint16_t>(roundOff(__builtin_bit_cast(uint32_t, value), 16));
}

constexpr uint16_t narrowFp16(float value) {
  if (isNan(value)) return kNarrowNaN;
  const auto sign = __builtin_bit_cast(uint32_t, value) >> 16 & 0x8000;
  const float size = __builtin_fabsf(value);
  if (size >= 65520.0F) return static_cast<uint16_t>(sign | 0x7C00);
  // Beside 0.5, the last bit of a float is worth as much as that of a subnormal half, so the sum does the rounding.
  if (size < 0x1p-14F) return static_cast<uint16_t>(sign | (__builtin_bit_cast(uint32_t, size + 0.5F) & 0x7FF));
  return static_cast<uint16_t>(sign | roundOff(__builtin_bit_cast(uint32_t, size) - ((127 - 15) << 23), 13));
}

constexpr float widenFp16(uint16_t half) {
  const uint32_t sign = uint32_t{half & 0x8000U} << 16;
  const uint32_t rest = uint32_t{half & 0x7FFFU} << 13;
  if ((half & 0x7C00) == 0x7C00) return __builtin_bit_cast(float, sign | 0x7F800000 | rest);
  return __builtin_bit_cast(float, sign | rest) * 0x1p112F;
}

}  // namespace laneway::emulator
