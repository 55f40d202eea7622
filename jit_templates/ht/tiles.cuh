// Which part of which row a lane moves in each step.
#pragma once

#include "jit_templates/ht/row_map.cuh"

namespace laneway::ht {

// The part of a token's row that a lane moves in one step. It is empty if the scales are much longer than the row.
struct Tile : Span {
  int token;
  uint32_t index;
};

inline Span cut(uint32_t index, uint32_t tileBytes, uint32_t rowBytes) {
  const uint32_t offset = lesser(index * tileBytes, rowBytes);
  return {offset, lesser(tileBytes, rowBytes - offset)};
}

// Tokens are dealt over the lanes in turn.
inline Tile tileAt(const Tiling& tiling, uint32_t step) {
  const uint32_t row = tiling.byTiles.divide(step);
  const uint32_t index = step - row * tiling.tiles;
  return {cut(index, tiling.tileBytes, tiling.rowBytes), static_cast<int>(row * Lane::kCount + Lane::number()), index};
}
inline Span scalesOf(const Tiling& tiling, const Tile& tile) {
  return cut(tile.index, tiling.scaleTileBytes, tiling.scaleRowBytes);
}

// This lane's tokens in a batch, and the steps that it takes for them.
inline int laneTokens(int batch) { return divideUp(batch - Lane::number(), Lane::kCount); }
inline uint32_t stepsFor(const Tiling& tiling, int batch) { return laneTokens(batch) * tiling.tiles; }

template <class Byte>
Byte* tileIn(Byte* tensor, const Tiling& tiling, int row, Span tile) {
  return tensor + static_cast<uint64_t>(row) * tiling.rowBytes + tile.offset;
}

}  // namespace laneway::ht
