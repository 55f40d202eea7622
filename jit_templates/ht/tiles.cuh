// Which part of which row a lane moves in each step.
#pragma once

#include "jit_templates/ht/row_map.cuh"

namespace laneway::ht {

// The part of a token's row, or of its scales, that a lane moves in one step. It is empty if the other is much longer.
struct Tile {
  int token;
  uint32_t index;
  uint32_t offset;
  uint32_t bytes;
};

inline Tile cut(int token, uint32_t index, uint32_t tileBytes, uint32_t rowBytes) {
  const uint32_t offset = lesser(index * tileBytes, rowBytes);
  return {token, index, offset, lesser(tileBytes, rowBytes - offset)};
}

// Token t belongs to lane t mod Lane::kCount.
inline Tile tileAt(const Tiling& tiling, uint32_t step) {
  const uint32_t row = tiling.byTiles.divide(step);
  return cut(static_cast<int>(row * Lane::kCount + Lane::number()), step - row * tiling.tiles, tiling.tileBytes,
             tiling.rowBytes);
}
inline Tile scalesOf(const Tiling& tiling, const Tile& tile) {
  return cut(tile.token, tile.index, tiling.scaleTileBytes, tiling.scaleRowBytes);
}

// This lane's tokens in a batch, and the steps that it takes for them.
inline int laneTokens(int batch) { return divideUp(batch - Lane::number(), Lane::kCount); }
inline uint32_t stepsFor(const Tiling& tiling, int batch) { return laneTokens(batch) * tiling.tiles; }

template <class Byte>
Byte* tileIn(Byte* tensor, const Tiling& tiling, int row, const Tile& tile) {
  return tensor + static_cast<uint64_t>(row) * tiling.rowBytes + tile.offset;
}
template <class Byte>
Byte* scalesIn(Byte* tensor, const Tiling& tiling, int row, const Tile& tile) {
  return tensor + static_cast<uint64_t>(row) * tiling.scaleRowBytes + scalesOf(tiling, tile).offset;
}

}  // namespace laneway::ht
