// The part of hardware.cuh that converts and adds narrow floats.
#pragma once

#include "jit_templates/parameters.h"

namespace laneway::hw {

// Conversions of a pair of 16-bit values, the first in the low half. They round to nearest even.

inline uint32_t packBf16(float low, float high) {
  uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
inline uint32_t packFp16(float low, float high) {
  uint32_t pair = 0;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
inline float widenFp16(uint16_t half) {
  float value = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// The sums of two pairs, each rounded to nearest even.
inline uint32_t addBf16(uint32_t a, uint32_t b) {
  uint32_t pair = 0;
#if LANEWAY_ARCH >= 90
  asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
#else
  constexpr uint32_t kOnes = 0x3F803F80;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(kOnes), "r"(b));
#endif
  return pair;
}
inline uint32_t addFp16(uint32_t a, uint32_t b) {
  uint32_t pair = 0;
  asm("add.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// The larger size in each half of two pairs of BF16 values. NaN is ignored, and the signs mean nothing.
inline uint32_t largerBf16Sizes(uint32_t a, uint32_t b) {
  uint32_t pair = 0;
#if LANEWAY_ARCH >= 86
  asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
#else
  asm("max.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a & 0x7FFF7FFF), "r"(b & 0x7FFF7FFF));
#endif
  return pair;
}

// A pair of E4M3 values, which saturate, on a GPU that has them.
#if LANEWAY_ARCH >= 89
#define LANEWAY_HAS_E4M3
inline uint32_t packE4m3(float low, float high) {
  uint16_t pair = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
inline float widenE4m3(uint16_t pair, int half = 0) {
  uint32_t halves = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return widenFp16(static_cast<uint16_t>(halves >> 16 * half));
}
#endif

// The same for E2M1, which needs a target for one GPU alone, such as sm_100a.
#if LANEWAY_ARCH >= 100
#define LANEWAY_HAS_E2M1
inline uint32_t packE2m1(float low, float high) {
  uint32_t pair = 0;
  asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %1, %2; cvt.u32.u8 %0, pair; }"
      : "=r"(pair)
      : "f"(high), "f"(low));
  return pair;
}
inline float widenE2m1(uint8_t pair, int half) {
  uint32_t halves = 0;
  asm("{ .reg .b8 pair; cvt.u8.u32 pair, %1; cvt.rn.f16x2.e2m1x2 %0, pair; }" : "=r"(halves) : "r"(uint32_t{pair}));
  return widenFp16(static_cast<uint16_t>(halves >> 16 * half));
}
#endif

}  // namespace laneway::hw
