// NVFP4 in software. docs/quantization.md gives its formula, which this follows to the bit.
#pragma once

#include "jit_templates/rows/fp8.cuh"

namespace laneway {

// E2M1 has the sizes 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Ties go to the even code. Hopper has no instruction for it.
inline uint32_t narrowE2m1(float value) {
  const float size = value < 0 ? -value : value;
  const auto count = [](bool above) { return above ? 1U : 0U; };
  return count(size > 0.25F) + count(size >= 0.75F) + count(size > 1.25F) + count(size >= 1.75F) + count(size > 2.5F) +
         count(size >= 3.5F) + count(size > 5) + 8 * count(value < 0);
}

// Its bits, put where FP16 keeps them, are the value times 2^-14.
inline float widenE2m1(uint32_t code) {
  return hw::widenFp16(static_cast<uint16_t>((code & 8) << 12 | (code & 7) << 9)) * 0x1p14F;
}

inline bool isFinite(float value) { return (hw::bitCast<uint32_t>(value) & 0x7F800000) != 0x7F800000; }

// The largest size in a block of BF16 values. It is not finite if any of them is not, since NaN has the highest bits.
inline float largestInBlock(const hw::Vector* vectors) {
  uint32_t low = 0;
  uint32_t high = 0;
  LANEWAY_UNROLL
  for (int word = 0; word < static_cast<int>(kFp4Block) / 2; ++word) {
    low = greater(low, vectors[word / 4].words[word % 4] & 0x7FFF);
    high = greater(high, vectors[word / 4].words[word % 4] & 0x7FFF0000);
  }
  return hw::bitCast<float>(greater(low << 16, high));
}

// Collective over the warp. Writes a BF16 row as an NVFP4 record. `givenScale` is the row's scale. If it is null or not
// finite, the scale is derived. E2M1 has neither NaN nor infinity, so a block with one gets NaN as its scale.
inline void quantizeFp4(const char* row, Fp4Record layout, const float* givenScale, char* record) {
  constexpr uint8_t kNanE4m3 = 0x7F;
  const auto forEachBlock = [&](auto visit) {
    warpFor(static_cast<int>(layout.blocks), [&](int block) {
      const char* at = row + block * 2 * kVectorBytes;
      const hw::Vector vectors[]{hw::loadVector(at, hw::Use::kAgain),
                                 hw::loadVector(at + kVectorBytes, hw::Use::kAgain)};
      visit(block, vectors, largestInBlock(vectors));
    });
  };
  float scale = givenScale != nullptr ? *givenScale : 0;
  if (givenScale == nullptr || !isFinite(scale)) {
    float largest = 0;
    forEachBlock([&](int /*block*/, const hw::Vector* /*vectors*/, float size) {
      if (isFinite(size)) largest = greater(largest, size);
    });
    scale = 2688 / hw::bitCast<float>(warpMax(hw::bitCast<uint32_t>(largest)));  // sizes are ordered as their bits are
    if (!isFinite(scale)) scale = 0;
  }
  if (leadsWarp()) hw::storePeer(reinterpret_cast<float*>(record + layout.rowScale()), scale);
  forEachBlock([&](int block, const hw::Vector* vectors, float size) {
    const uint8_t blockScale = isFinite(size) ? static_cast<uint8_t>(hw::packE4m3(scale * (size / 6), 0)) : kNanE4m3;
    const float unit = hw::widenE4m3(blockScale) / scale;
    uint64_t codes = 0;
    LANEWAY_UNROLL
    for (int at = 0; at < static_cast<int>(kFp4Block); ++at)
      codes |= uint64_t{narrowE2m1(bf16At(vectors, at) / unit)} << 4 * at;
    hw::storePeer(reinterpret_cast<uint64_t*>(record) + block, scale * size == 0 ? 0 : codes);
    hw::storePeer(reinterpret_cast<uint8_t*>(record + layout.blockScales()) + block, blockScale);
  });
}

}  // namespace laneway
