// The formats of rows, and their sizes. Both the host and the kernels compile this file.
#pragma once

#include "jit_templates/parameters.h"

namespace laneway {

// What the kernels can sum. The last is BF16 that crosses the links as MXFP8 or, in low latency, as NVFP4.
enum class FormatId : uint8_t { kBf16, kFp16, kFp32, kQuantized };
constexpr int kPlainFormats = 3;

// The ways to quantize a row to E4M3. Each has one byte of scales for this many elements.
enum class Fp8 : uint8_t { kOff, kExactScales, kPowerOfTwoScales, kMx };
constexpr uint32_t kElementsPerScaleByte = 32;
// The elements that share a scale.
constexpr uint32_t blockOf(Fp8 format) { return format == Fp8::kMx ? 32 : 128; }

// The MXFP8 record of a tile of BF16 has a byte for each element, and then the scales.
constexpr uint32_t mxScalesOffset(uint32_t tileBytes) { return tileBytes / 2; }
constexpr uint32_t mxRecordBytes(uint32_t tileBytes) {
  return mxScalesOffset(tileBytes) + divideUp(tileBytes / 2 / kElementsPerScaleByte, kVectorBytes) * kVectorBytes;
}

// The elements of NVFP4 that share a scale.
constexpr uint32_t kFp4Block = 16;

// The parts of an NVFP4 record: two values a byte, a scale for each block, and the row's scale.
struct Fp4Record {
  uint32_t blocks;
  constexpr uint32_t blockScales() const { return blocks * kFp4Block / 2; }
  constexpr uint32_t rowScale() const { return (blockScales() + blocks + 3) / 4 * 4; }
  constexpr uint32_t bytes() const { return rowScale() + sizeof(float); }
};

}  // namespace laneway
