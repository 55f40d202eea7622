// What a quantized format must say about its arithmetic. docs/quantization.md gives the formulas, which the codecs
// follow to the bit.
#pragma once

#include "jit_templates/rows/reduce.cuh"

namespace laneway {

// A thread quantizes this many BF16 values at a time.
constexpr uint32_t kUnitValues = 16;
using Unit = hw::Vector[2];

struct BlockScale {
  uint32_t bits;  // as stored
  float factor;   // for `narrow`
};

// Each has these static members. The last two are for a format that combines.
//   Codes                                      holds 8 values
//   largestIn(unit)                            the size that the scale must cover
//   scaleFor(largest, rowScale, roundScales)
//   narrow(vector, factor)                     gives Codes
//   rowScaleFor(largest)                       if the format has one: from the row's blocks that are finite
//   widen(codes, value), widenScale(bits)
template <FormatId kId>
struct Codec;

inline bool isFinite(float value) { return (hw::bitCast<uint32_t>(value) & 0x7F800000) != 0x7F800000; }

}  // namespace laneway
