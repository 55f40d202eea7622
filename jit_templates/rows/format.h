// The formats of rows, their sizes, and how they lie in memory. Both the host and the kernels compile this file.
#pragma once

#include "jit_templates/parameters.h"

namespace laneway {

// What the kernels can sum.
enum class Dtype : uint8_t { kBf16, kFp16, kFp32 };
constexpr int kSummedDtypes = 3;

// What BF16 rows can be quantized to. The numbers are those of lanewayQuantization_t, and each has a `Codec`.
enum class FormatId : uint8_t { kPlain, kFp8, kMxFp8, kNvFp4, kFp8Ue8m0, kEnd };

enum class ScaleType : uint8_t { kFp32, kUe8m0, kE4m3 };

// A row has a multiple of 8 values, and its last block may be short.
struct RowFormat {
  const char* name;
  uint32_t bits;   // of a value
  uint32_t block;  // the values that share a scale: a power of two from 16 to 128
  ScaleType scale;
  bool combines = false;     // a combine takes it too
  bool hasRowScale = false;  // an FP32 factor for all of its scales

  constexpr uint32_t valueBytes(uint32_t values) const { return values * bits / 8; }
  constexpr uint32_t valuesIn(uint32_t bytes) const { return bytes * 8 / bits; }
  constexpr uint32_t scaleBytes(uint32_t values) const {
    return divideUp(values, block) * (scale == ScaleType::kFp32 ? sizeof(float) : 1);
  }

  // A combine's record has the values, their scales, and the row's scale.
  constexpr uint32_t scalesOffset(uint32_t values) const { return roundUp(valueBytes(values), kVectorBytes); }
  constexpr uint32_t rowScaleOffset(uint32_t values) const {
    return roundUp(scalesOffset(values) + scaleBytes(values), sizeof(float));
  }
  constexpr uint32_t recordBytes(uint32_t values) const {
    return roundUp<uint32_t>(rowScaleOffset(values) + (hasRowScale ? sizeof(float) : 0), kVectorBytes);
  }
};

constexpr RowFormat formatOf(FormatId id) {
  switch (id) {
    case FormatId::kFp8: return {"FP8", 8, 128, ScaleType::kFp32};
    case FormatId::kMxFp8: return {"MXFP8", 8, 32, ScaleType::kUe8m0, /*combines=*/true};
    case FormatId::kNvFp4: return {"NVFP4", 4, 16, ScaleType::kE4m3, /*combines=*/true, /*hasRowScale=*/true};
    case FormatId::kFp8Ue8m0: return {"FP8 with UE8M0 scales", 8, 128, ScaleType::kUe8m0};
    default: return {"BF16", 16, 1, ScaleType::kFp32};
  }
}

// The bytes that a row of a combine takes on its way.
constexpr uint32_t combinedBytes(FormatId id, uint32_t rowBytes) {
  return id == FormatId::kPlain ? rowBytes : formatOf(id).recordBytes(rowBytes / 2);
}

// How a dispatch quantizes.
struct Quantization {
  FormatId format = FormatId::kPlain;
  bool roundScales = false;
  uint8_t inputShift = 0;           // a byte of values comes from 2 to this power bytes of BF16
  const float* rowScale = nullptr;  // of all rows, if the format has one
};

// Bytes of a row.
struct Span {
  uint32_t offset;
  uint32_t bytes;
};

// A tensor of the caller's with any strides, as rows of bytes. Rows are numbered through all of its blocks.
struct Strided {
  char* data;
  uint64_t rowStride;
  uint64_t blockGap;  // from the end of one block of rows to the start of the next, modulo 2^64
  uint64_t pieceStride;
  Divisor byBlockRows;
  uint32_t pieceBits;  // 2 to this power bytes of a row lie together
  uint32_t rowBytes;
  uint32_t padding;  // the zeros that fill up the last element of a row
  // The widest access that all tiles allow: 1, 4, or kVectorBytes if the tensor is also dense and has no padding.
  uint32_t wordBytes;

  constexpr bool movesByVectors() const { return wordBytes == kVectorBytes; }
  constexpr char* denseRow(int row) const { return data + static_cast<uint64_t>(row) * rowBytes; }
  constexpr char* at(int row, uint32_t byte) const {
    return data + row * rowStride + byBlockRows.divide(row) * blockGap + (byte >> pieceBits) * pieceStride +
           (byte & ((1U << pieceBits) - 1));
  }
  // Narrows the words until they divide `bytes`.
  constexpr void fitWordsTo(uint64_t bytes) {
    while (wordBytes > 1 && bytes % wordBytes != 0) wordBytes /= 4;
  }
};

// One row of a sum, as a warp lists it in shared memory.
struct alignas(kVectorBytes) Addend {
  const char* row;
  float weight;
  float inverseScale = 1;  // of a format with a scale for the row
};

}  // namespace laneway
