// Conversions of a pair of E4M3 values. They round to nearest even and saturate, with the same bits on every GPU.
#pragma once

#include "jit_templates/group/threads.cuh"

namespace laneway {

#ifdef LANEWAY_HAS_E4M3
using hw::packE4m3;
using hw::widenE4m3;
#else
constexpr uint32_t kE4m3Nan = 0x7F;

// Adding 2^20 times a size's own power of two rounds it to even, and leaves its eighths of that power in the last bits.
inline uint32_t narrowE4m3(float value) {
  constexpr uint32_t kLeastOctave = 127 - 6;
  const uint32_t bits = hw::bitCast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return kE4m3Nan;
  const uint32_t size = lesser(bits & 0x7FFFFFFF, hw::bitCast<uint32_t>(448.0F));
  const uint32_t octave = greater(size >> 23, kLeastOctave);
  const uint32_t sum = hw::bitCast<uint32_t>(hw::bitCast<float>(size) + hw::bitCast<float>((octave + 20) << 23));
  return ((sum + 8 * (octave - kLeastOctave)) & 0x7F) | bits >> 31 << 7;
}
inline uint32_t packE4m3(float low, float high) { return narrowE4m3(low) | narrowE4m3(high) << 8; }

// Its bits, put where FP16 keeps them, are the value times 2^-8.
inline float widenE4m3(uint16_t pair, int half = 0) {
  const uint32_t code = pair >> 8 * half;
  const uint32_t size = (code & 0x7F) == kE4m3Nan ? 0x7FFF : (code & 0x7F) << 7;
  return hw::widenFp16(static_cast<uint16_t>((code & 0x80) << 8 | size)) * 0x1p8F;
}
#endif

}  // namespace laneway
