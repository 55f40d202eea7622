// The end of a dispatch's way: from a record in a slot to the caller's tensors.
#pragma once

#include "jit_templates/ht/slot.cuh"

namespace laneway::ht {

// A token's weights travel behind its first tile.
inline bool carriesWeights(const Tiling& tiling, const Tile& tile) {
  return tiling.weightBytes != 0 && tile.index == 0;
}

// Copies the token's columns into the slot if `deliver` will need them. This thread is one of `threads` that share
// them.
inline void fetchColumns(const DispatchCall& call, const Slot& slot, int home, const Tile& tile, int thread,
                         int threads) {
  constexpr int kInFlight = 4;
  const RowMap& map = call.map;
  if (thread >= threads || (!map.expertMajor && !carriesWeights(call.tiling, tile))) return;
  const int32_t* columns = columnsOf(map, home, tile.token);
  LANEWAY_ROLLED
  for (int first = thread; first < map.topk; first += kInFlight * threads) {
    int32_t found[kInFlight] = {};
    LANEWAY_UNROLL
    for (int next = 0; next < kInFlight; ++next) {
      if (first + next * threads < map.topk) found[next] = hw::loadEntry(columns + first + next * threads);
    }
    LANEWAY_UNROLL
    for (int next = 0; next < kInFlight; ++next) {
      if (first + next * threads < map.topk) slot.columns()[first + next * threads] = found[next];
    }
  }
}

// Collective over the warp. Adds the weight of each repeat to that of the column that it repeats.
inline void mergeRepeats(const Slot& slot, int topk) {
  const auto repeated = [&](int column) { return repeatOf(slot.columns()[column]); };
  forEachWhere(
      topk, [&](int column) { return within(repeated(column), column); },
      [&](int column) {
        if (leadsWarp()) slot.weights()[repeated(column)] += slot.weights()[column];
      });
  hw::syncWarp();
}

// Collective over the warp. Lists the row's local experts from the left in ascending order, with their weights. The
// other columns fill the places after them, so that one store writes whole sectors.
inline void listExperts(const DispatchCall& call, const Slot& slot, int row) {
  const int topk = call.map.topk;
  const int32_t* columns = slot.columns();
  LANEWAY_ROLLED
  for (int first = 0; first < topk; first += hw::kWarpWidth) {
    const int column = first + hw::thread();
    const int32_t expert = column < topk ? columns[column] : kNowhere;
    int place = expert < 0 ? column : 0;
    forEachWhere(
        topk, [&](int other) { return columns[other] >= 0; },
        [&](int other) { place += (expert < 0 ? other > column : columns[other] < expert) ? 1 : 0; });
    if (column >= topk) continue;
    const int64_t at = int64_t{row} * topk + place;
    hw::storeOnce(call.outputIds + at, expert < 0 ? -1 : call.firstExpertId + expert);
    hw::storeOnce(call.outputWeights + at, expert < 0 ? 0 : slot.weights()[column]);
  }
}

// Stores the slot's scales, and its tile unless that is `there` already, to one row.
inline void storeRow(const DispatchCall& call, Copy& copy, const Slot& slot, int32_t row, const Tile& tile,
                     bool there) {
  if (!there && leadsWarp())
    copy.store(tileIn(call.output, call.tiling, row, tile), slot.tile(), tile.bytes, hw::Use::kOnce);
  if (call.tiling.scaleRowBytes == 0) return;
  char* scales = scalesIn(call.outputScales, call.tiling, row, tile);
  const uint32_t bytes = scalesOf(call.tiling, tile).bytes;
  if (call.alignedScales) return copy.store(scales, slot.scales(), leadsWarp() ? bytes : 0, hw::Use::kOnce);
  warpFor(static_cast<int>(bytes), [&](int at) { hw::storePeer(scales + at, slot.scales()[at]); });
}

// Collective over the warp. Calls `use(row)` for each row of the token that the output has.
template <class Use>
void forEachRow(const DispatchCall& call, const Slot& slot, Arrival arrival, Use use) {
  const auto rowOf = [&](int column) { return arrival.several ? slot.columns()[column] : arrival.row; };
  forEachWhere(
      arrival.several ? call.map.topk : 1, [&](int column) { return within(rowOf(column), call.rows); },
      [&](int column) { use(rowOf(column)); });
}

// Stores the record in the slot to each of the token's final rows.
inline void deliver(const DispatchCall& call, Copy& copy, const Slot& slot, const Tile& tile, Arrival arrival) {
  const RowMap& map = call.map;
  // A dropped token keeps its places in the zones, and they read as zeros.
  if (arrival.dropped && map.expertMajor) copy.clear(slot.tile(), call.tiling.recordBytes);
  forEachRow(call, slot, arrival, [&](int32_t row) { storeRow(call, copy, slot, row, tile, lane().direct); });
  if (!carriesWeights(call.tiling, tile)) return;
  mergeRepeats(slot, map.topk);
  if (!map.expertMajor) {
    if (within(arrival.row, call.rows)) listExperts(call, slot, arrival.row);
    return;
  }
  warpFor(map.topk, [&](int column) {
    const int32_t row = slot.columns()[column];
    if (within(row, call.rows)) call.outputWeights[row] = slot.weights()[column];
  });
}

// Writes zeros to this warp's share of the rows that pad the zones.
inline void zeroPadding(const DispatchCall& call, Copy& copy, const Slot& slot) {
  const RowMap& map = call.map;
  const int longestPadding = lesser(map.alignment - 1, call.rows);
  if (longestPadding == 0) return;
  copy.clear(slot.tile(), call.tiling.recordBytes);
  const int candidates = map.localExperts * longestPadding;
  LANEWAY_ROLLED
  for (int index = hw::warp() * NBLOCKS + hw::block(); index < candidates; index += call.crew.workers() * NBLOCKS) {
    const Zone zone = map.zones[index / longestPadding];
    const int place = zone.count + index % longestPadding;
    const int32_t row = zone.start + place;
    if (place >= paddedRows(map, zone.count) || !within(row, call.rows)) continue;
    LANEWAY_ROLLED
    for (uint32_t step = 0; step < call.tiling.tiles; ++step)
      storeRow(call, copy, slot, row, tileAt(call.tiling, step), false);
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
