// Moving a tile of a row through registers: one load, any number of stores. It starts sooner than a bulk copy.
#pragma once

#include "jit_templates/ll/parameters.h"
#include "jit_templates/rows/strided.cuh"

namespace laneway::ll {

// All calls are collective over the warp.

// Copies whole vectors to each of `to(0)` to `to(copies - 1)`.
template <class To>
void move(const char* from, hw::Use fromUse, uint32_t bytes, int copies, To to, hw::Use toUse) {
  constexpr int kVectors = kLargestTile / kThreadsPerWarp / kVectorBytes;
  constexpr uint32_t kStride = hw::kWarpWidth * kVectorBytes;
  LANEWAY_ROLLED
  for (uint32_t at = hw::thread() * kVectorBytes; at < bytes; at += kVectors * kStride) {
    hw::Vector held[kVectors] = {};
    // With a condition on each access in place of these breaks, a short tile costs as many instructions as a long one.
    LANEWAY_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      if (at + vector * kStride >= bytes) break;
      held[vector] = hw::loadVector(from + at + vector * kStride, fromUse);
    }
    LANEWAY_ROLLED
    for (int copy = 0; copy < copies; ++copy) {
      char* target = to(copy) + at;
      LANEWAY_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        if (at + vector * kStride >= bytes) break;
        hw::storeVector(target + vector * kStride, held[vector], toUse);
      }
    }
  }
}

// Stores a word at the same offset in each of `to(0)` to `to(copies - 1)`.
template <class To>
auto storingAt(int copies, To to) {
  return [=]<class Word>(uint32_t offset, const Word& word) {
    Sharer::alone().deal(copies, [&](int copy) { hw::storePeer(reinterpret_cast<Word*>(to(copy) + offset), word); });
  };
}

// From a span of a row of the caller's.
template <class To>
void moveOut(const Strided& input, int row, Span span, int copies, To to, hw::Use toUse) {
  if (!input.movesByVectors()) return gather(input, row, span, storingAt(copies, to));
  move(input.denseRow(row) + span.offset, hw::Use::kOnce, span.bytes, copies, to, toUse);
}

// From a record to a span of the caller's listed rows.
inline void moveInByWords(const char* from, const Strided& output, Span span, const int32_t* rows, int copies) {
  scatter(
      output, span, Sharer::among(1),
      [&]<class Word>(uint32_t offset, Word) { return hw::loadPeer(reinterpret_cast<const Word*>(from + offset)); },
      [&](auto use) { Sharer::alone().deal(copies, [&](int copy) { use(rows[copy]); }); });
}
inline void moveIn(const char* from, hw::Use use, const Strided& output, Span span, const int32_t* rows, int copies) {
  if (!output.movesByVectors()) return moveInByWords(from, output, span, rows, copies);
  move(
      from, use, span.bytes, copies, [&](int copy) { return output.denseRow(rows[copy]) + span.offset; },
      hw::Use::kOnce);
}

}  // namespace laneway::ll
