// The end of a dispatch's way: from a record in a slot to the caller's tensors.
#pragma once

#include "jit_templates/ht/slot.cuh"

namespace laneway::ht {

// A token's weights travel behind its first tile.
inline bool carriesWeights(const Tiling& tiling, const Tile& tile) {
  return tiling.weightBytes != 0 && tile.index == 0;
}

// Copies the token's columns into the slot if `deliver` will need them.
inline void fetchColumns(const DispatchCall& call, const Slot& slot, int home, const Tile& tile) {
  const RowMap& map = call.map;
  if (!map.expertMajor && !carriesWeights(call.tiling, tile)) return;
  warpFor(map.topk, [&](int column) { slot.columns()[column] = columnsOf(map, home, tile.token)[column]; });
}

// The weight of a column, with those of its repeats.
inline float mergedWeight(const Slot& slot, int topk, int column) {
  float weight = slot.weights()[column];
  LANEWAY_ROLLED
  for (int later = column + 1; later < topk; ++later) {
    if (slot.columns()[later] == repeatOf(column)) weight += slot.weights()[later];
  }
  return weight;
}

// Lists the row's local experts from the left in ascending order, with their weights. The other columns fill the places
// after them, so that one store writes whole sectors.
inline void listExperts(const DispatchCall& call, const Slot& slot, int row) {
  const int topk = call.map.topk;
  warpFor(topk, [&](int column) {
    const int32_t expert = slot.columns()[column];
    const int64_t at = int64_t{row} * topk + placeInRow(slot.columns(), topk, column);
    hw::storeOnce(call.outputIds + at, expert < 0 ? -1 : call.firstExpertId + expert);
    hw::storeOnce(call.outputWeights + at, expert < 0 ? 0 : mergedWeight(slot, topk, column));
  });
}

// Stores the slot's scales, and its tile unless that is `there` already, to one row.
inline void storeRow(const DispatchCall& call, const Slot& slot, int32_t row, const Tile& tile, bool there) {
  if (!there) Slot::store(tileIn(call.output, call.tiling, row, tile), slot.tile(), tile.bytes, hw::Use::kOnce);
  if (call.tiling.scaleRowBytes == 0) return;
  char* scales = scalesIn(call.outputScales, call.tiling, row, tile);
  const uint32_t bytes = scalesOf(call.tiling, tile).bytes;
  if (call.alignedScales) return Slot::store(scales, slot.scales(), bytes, hw::Use::kOnce);
  warpFor(static_cast<int>(bytes), [&](int at) { hw::storePeer(scales + at, slot.scales()[at]); });
}

// Calls `use(row)` for each row of the token that the output has.
template <class Use>
void forEachRow(const DispatchCall& call, const Slot& slot, Arrival arrival, Use use) {
  LANEWAY_ROLLED
  for (int column = 0; column < (arrival.several ? call.map.topk : 1); ++column) {
    const int32_t row = arrival.several ? slot.columns()[column] : arrival.row;
    if (within(row, call.rows)) use(row);
  }
}

// Stores the record in the slot to each of the token's final rows.
inline void deliver(const DispatchCall& call, const Slot& slot, const Tile& tile, Arrival arrival) {
  const RowMap& map = call.map;
  // A dropped token keeps its places in the zones, and they read as zeros.
  if (arrival.dropped && map.expertMajor) slot.clear();
  forEachRow(call, slot, arrival, [&](int32_t row) { storeRow(call, slot, row, tile, lane().direct); });
  if (!carriesWeights(call.tiling, tile)) return;
  if (!map.expertMajor) {
    if (within(arrival.row, call.rows)) listExperts(call, slot, arrival.row);
    return;
  }
  warpFor(map.topk, [&](int column) {
    const int32_t row = slot.columns()[column];
    if (within(row, call.rows)) call.outputWeights[row] = mergedWeight(slot, map.topk, column);
  });
}

// Writes zeros to this warp's share of the rows that pad the zones.
inline void zeroPadding(const DispatchCall& call, const Slot& slot) {
  const RowMap& map = call.map;
  const int longestPadding = lesser(map.alignment - 1, call.rows);
  if (longestPadding == 0) return;
  slot.clear();
  const int candidates = map.localExperts * longestPadding;
  LANEWAY_ROLLED
  for (int index = hw::warp() * NBLOCKS + hw::block(); index < candidates; index += call.crew.workers() * NBLOCKS) {
    const Zone zone = map.zones[index / longestPadding];
    const int place = zone.count + index % longestPadding;
    const int32_t row = zone.start + place;
    if (place >= paddedRows(map, zone.count) || !within(row, call.rows)) continue;
    LANEWAY_ROLLED
    for (uint32_t step = 0; step < call.tiling.tiles; ++step)
      storeRow(call, slot, row, tileAt(call.tiling, step), false);
    if (leadsWarp() && call.outputWeights != nullptr) call.outputWeights[row] = 0;
  }
}

// Gives this lane's share of the flat rows after the last token no experts and no weights.
inline LANEWAY_APART void markUnusedRows(const DispatchCall& call) {
  const int threads = call.crew.warps() * hw::kWarpWidth;
  const RowMap& map = call.map;
  const int64_t first = int64_t{greater(map.header->totalRows, 0)} * map.topk + hw::block() * threads;
  LANEWAY_ROLLED
  for (int64_t at = first + threadInBlock(); at < int64_t{call.rows} * map.topk; at += NBLOCKS * threads) {
    call.outputIds[at] = -1;
    call.outputWeights[at] = 0;
  }
}

}  // namespace laneway::ht
