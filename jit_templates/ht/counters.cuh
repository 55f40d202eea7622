// The counters that an Update or a dispatch gives the caller.
#pragma once

#include "jit_templates/group/call.cuh"
#include "jit_templates/ht/row_map.cuh"

namespace laneway::ht {

inline void writeCounter(Counter counter, int index, int32_t value) {
  if (counter.data == nullptr || index >= counter.entries) return;
  if (counter.wide) {
    static_cast<int64_t*>(counter.data)[index] = value;
  } else {
    static_cast<int32_t*>(counter.data)[index] = value;
  }
}

// Collective over the lane. Zones are cut at the capacity; the total and the flat counts are those before any drop.
inline void writeCounters(const RowMap& map, const Counters& counters) {
  if (counters.totalRows.data != nullptr && Lane::thread() == 0) {
    writeCounter(counters.totalRows, 0, map.header->totalRows);
  }
  if (!counters.countExperts()) return;
  Lane::deal(map.localExperts, [&](int expert) {
    const Zone zone = map.zones[expert];
    const int32_t start = lesser(zone.start, map.capacity);
    writeCounter(counters.expertOffsets, expert, start);
    writeCounter(counters.unpaddedRows, expert, lesser(zone.count, map.capacity - start));
    writeCounter(counters.expertRows, expert,
                 map.expertMajor ? lesser(paddedRows(map, zone.count), map.capacity - start) : zone.count);
  });
}

// Collective over a warp.
inline LANEWAY_APART void zeroCounters(const RowMap& map, const Counters& counters) {
  if (leadsWarp()) writeCounter(counters.totalRows, 0, 0);
  warpFor(map.localExperts, [&](int expert) {
    writeCounter(counters.expertOffsets, expert, 0);
    writeCounter(counters.expertRows, expert, 0);
    writeCounter(counters.unpaddedRows, expert, 0);
  });
}

// Collective over a warp.
inline LANEWAY_APART void zeroCounters(const RouteCall& call, int32_t longestBatch) {
  zeroCounters(call.map, call.counters);
  fillWords(call.more.longestBatch, 1, longestBatch);
  warpFor(call.map.localExperts, [&](int expert) { writeCounter(call.more.expertEnds, expert, 0); });
  fillWords(call.more.rankEnds, spec::kRanks, 0);
}

// Collective over the lane. Unlike an Update, a flat dispatch counts only the rows that it kept.
inline LANEWAY_APART void uncountDroppedRows(const RowMap& map, int self, const Counters& counters) {
  auto* expertRows = static_cast<int32_t*>(counters.expertRows.data);
  if (map.expertMajor || expertRows == nullptr || map.header->totalRows <= map.capacity) return;
  Lane::sync();
  forEachArrival(map, self, 0, longestBatch(map), 1, [&](int home, int token, Arrival arrival) {
    if (!arrival.dropped) return;
    LANEWAY_ROLLED
    for (int column = 0; column < map.topk; ++column) {
      const int32_t expert = columnsOf(map, home, token)[column];
      if (within(expert, map.localExperts)) hw::add(&expertRows[expert], -1);
    }
  });
}

}  // namespace laneway::ht
