// The end of a dispatch's way: from a record in a tray to the caller's tensors.
#pragma once

#include "jit_templates/ht/tray.cuh"
#include "jit_templates/rows/strided.cuh"

namespace laneway::ht {

// A token's weights travel behind its first tile.
inline bool carriesWeights(const Tiling& tiling, const Tile& tile) {
  return tiling.weightBytes != 0 && tile.index == 0;
}

inline uint32_t recordBytesOf(const Tiling& tiling, const Tile& tile) {
  return tiling.weightsOffset + (carriesWeights(tiling, tile) ? tiling.weightBytes : 0);
}

// One thread's part in delivering a record. The jobs of a bundle have their own trays and sharers, so a warp delivers
// all of them at once.
struct Delivery {
  Tray tray;
  Tile tile;
  Arrival arrival;
  Sharer sharer;
};

inline bool needsColumns(const DispatchCall& call, const Tile& tile) {
  return call.map.expertMajor || carriesWeights(call.tiling, tile);
}

// Copies the token's columns into the tray if `deliver` will need them.
inline void fetchColumns(const DispatchCall& call, const Tray& tray, int home, const Tile& tile, Sharer sharer) {
  constexpr int kInFlight = 4;
  const int topk = call.map.topk;
  if (!sharer.hasPart() || !needsColumns(call, tile)) return;
  const int32_t* columns = columnsOf(call.map, home, tile.token);
  LANEWAY_ROLLED
  for (int first = sharer.thread; first < topk; first += kInFlight * sharer.threads) {
    int32_t found[kInFlight] = {};
    LANEWAY_UNROLL
    for (int next = 0; next < kInFlight; ++next) {
      if (first + next * sharer.threads < topk) found[next] = hw::loadEntry(columns + first + next * sharer.threads);
    }
    LANEWAY_UNROLL
    for (int next = 0; next < kInFlight; ++next) {
      if (first + next * sharer.threads < topk) tray.columns()[first + next * sharer.threads] = found[next];
    }
  }
}

// Deals the rows of the token that the output has over the sharers, as `use(row)`.
template <class Use>
void dealRows(const DispatchCall& call, const int32_t* columns, Arrival arrival, Sharer sharer, Use use) {
  sharer.deal(arrival.several ? call.map.topk : 1, [&](int column) {
    const int32_t row = arrival.several ? columns[column] : arrival.row;
    if (within(row, call.rows)) use(row);
  });
}

// It reads nothing from the call, which out here would take slow loads. Each job's sharers first find their next row,
// so that those of a bundle store together.
inline LANEWAY_APART void scatterToRows(Strided to, Span span, const char* from, const int32_t* columns, int count,
                                        int32_t onlyRow, int rows, Sharer sharer) {
  const auto load = [&]<class Word>(uint32_t offset, Word) { return *reinterpret_cast<const Word*>(from + offset); };
  LANEWAY_ROLLED
  for (int column = 0; column < count; ++column) {
    int32_t row = count == 1 ? onlyRow : columns[column];
    while (!within(row, rows) && column + 1 < count) row = columns[++column];
    if (within(row, rows)) scatter(to, span, sharer, load, [&](auto use) { use(row); });
  }
}

// Collective over the warp. Stores the tray's tile and its scales to the token's rows. Without `kAnyLayout`, both must
// move by vectors.
template <bool kAnyLayout>
void storeRows(const DispatchCall& call, Copy& copy, const Delivery& delivery) {
  const int32_t* columns = delivery.tray.columns();
  const Arrival arrival = delivery.arrival;
  const auto store = [&](const Strided& to, Span span, const char* from) {
    if (kAnyLayout && !to.movesByVectors()) {
      return scatterToRows(to, span, from, columns, arrival.several ? call.map.topk : 1, arrival.row, call.rows,
                           delivery.sharer);
    }
    copy.storeEach(delivery.sharer, arrival.several ? call.map.topk : 1, hw::Use::kOnce, [&](int column) {
      const int32_t row = arrival.several ? columns[column] : arrival.row;
      return within(row, call.rows) ? Transfer{to.denseRow(row) + span.offset, from, span.bytes} : Transfer{};
    });
  };
  store(call.output, delivery.tile, delivery.tray.tile());
  if (call.tiling.scaleRowBytes != 0)
    store(call.outputScales, scalesOf(call.tiling, delivery.tile), delivery.tray.scales());
}

// Collective over the warp. Adds the weight of each repeat to that of the column that it repeats.
inline void mergeRepeats(const Delivery& delivery, int columns) {
  const Tray& tray = delivery.tray;
  const auto repeated = [&](int column) { return repeatOf(tray.columns()[column]); };
  bool distinct = true;
  delivery.sharer.deal(columns, [&](int column) { distinct = distinct && !within(repeated(column), column); });
  if (warpAll(distinct)) return;
  LANEWAY_ROLLED
  for (int column = 0; delivery.sharer.leads() && column < columns; ++column) {
    if (within(repeated(column), column)) tray.weights()[repeated(column)] += tray.weights()[column];
  }
  hw::syncWarp();
}

// Collective over the warp. Lists the flat row's local experts from the left in ascending order, with their weights,
// and fills the places after them. One store does both, so that it writes whole sectors.
inline void listExperts(const DispatchCall& call, const Delivery& delivery, bool wanted) {
  const int topk = call.map.topk;
  // The columns make way for the local ones, each as its expert above its number.
  int32_t* picks = delivery.tray.columns();
  const int local = delivery.sharer.collect(picks, topk, topk, [&](int column, int32_t& pick) {
    if (!wanted || !within(picks[column], call.map.localExperts)) return false;
    pick = picks[column] * kMaxTopk + column;
    return true;
  });
  delivery.sharer.deal(wanted ? topk : 0, [&](int index) {
    const bool named = index < local;
    const int64_t at =
        int64_t{delivery.arrival.row} * topk + (named ? positionInRow(picks, local, picks[index]) : index);
    hw::storeOnce(call.outputIds + at, named ? call.firstExpertId + picks[index] / kMaxTopk : -1);
    hw::storeOnce(call.outputWeights + at, named ? delivery.tray.weights()[picks[index] % kMaxTopk] : 0);
  });
}

// The same in the source's columns.
inline void placeExperts(const DispatchCall& call, const Delivery& delivery, bool wanted) {
  delivery.sharer.deal(wanted ? call.map.topk : 0, [&](int column) {
    const int32_t expert = delivery.tray.columns()[column];
    const bool named = within(expert, call.map.localExperts);
    const int64_t at = int64_t{delivery.arrival.row} * call.map.topk + column;
    hw::storeOnce(call.outputIds + at, named ? call.firstExpertId + expert : -1);
    hw::storeOnce(call.outputWeights + at, named ? delivery.tray.weights()[column] : 0);
  });
}

// Collective over the warp. Stores the record in each tray to its token's final rows.
template <bool kAnyLayout>
void deliver(const DispatchCall& call, Copy& copy, const Delivery& delivery) {
  const auto& [tray, tile, arrival, sharer] = delivery;
  const RowMap& map = call.map;
  // A dropped token keeps its places in the zones, and they read as zeros.
  if (map.expertMajor && !warpAll(!arrival.dropped))
    copy.clear(tray.tile(), arrival.dropped ? call.tiling.recordBytes : 0, sharer);
  storeRows<kAnyLayout>(call, copy, delivery);
  if (call.tiling.weightBytes == 0) return;
  const int columns = carriesWeights(call.tiling, tile) ? map.topk : 0;
  mergeRepeats(delivery, columns);
  if (!map.expertMajor) {
    const bool wanted = columns != 0 && within(arrival.row, call.rows);
    return map.sourceColumns ? placeExperts(call, delivery, wanted) : listExperts(call, delivery, wanted);
  }
  sharer.deal(columns, [&](int column) {
    const int32_t row = delivery.tray.columns()[column];
    if (within(row, call.rows)) call.outputWeights[row] = delivery.tray.weights()[column];
  });
}

// This lane's share of the rows that pad the zones, and of those after the last. Some places have no row.
class UnusedRows {
 public:
  UnusedRows(const DispatchCall& call, bool padding, bool tail)
      : call_(call),
        longestPadding_(padding ? lesser(call.map.alignment - 1, call.rows) : 0),
        tail_(tail ? call.rows - lesser(greater(call.map.header->totalRows, 0), call.rows) : 0) {}

  bool empty() const { return tail_ + longestPadding_ == 0; }

  // Deals the rows over `sharers`, of which the caller is one, as `use(row)`.
  template <class Use>
  void deal(int sharer, int sharers, Use use) const {
    const uint32_t places = tail_ + call_.map.localExperts * longestPadding_;
    LANEWAY_ROLLED
    for (uint32_t place = sharer * Lane::kCount + Lane::number(); place < places; place += sharers * Lane::kCount) {
      const int32_t row = place < tail_ ? call_.rows - 1 - place : paddingAt(place - tail_);
      if (within(row, call_.rows)) use(row);
    }
  }

 private:
  int32_t paddingAt(uint32_t place) const {
    const Zone zone = call_.map.zones[place / longestPadding_];
    const int32_t inZone = zone.count + static_cast<int32_t>(place % longestPadding_);
    return inZone < paddedRows(call_.map, zone.count) ? zone.start + inZone : -1;
  }

  const DispatchCall& call_;
  uint32_t longestPadding_;
  uint32_t tail_;
};

// Collective over the warp, which is one of `warps` that share the rows. They have landed when it returns.
template <bool kAnyLayout>
void zeroRows(const DispatchCall& call, const Tray& tray, const UnusedRows& rows, int warp, int warps) {
  if (rows.empty()) return;
  Copy copy;
  copy.clear(tray.tile(), call.tiling.recordBytes, Sharer::among(1));
  rows.deal(warp, warps, [&](int32_t row) {
    Sharer::alone().deal(static_cast<int>(call.tiling.tiles), [&](int step) {
      storeRows<kAnyLayout>(call, copy, {tray, tileAt(call.tiling, step), {row, 0, false, false}, Sharer::among(1)});
    });
    if (leadsWarp() && call.outputWeights != nullptr && call.outputIds == nullptr) call.outputWeights[row] = 0;
  });
}

// Gives this lane's share of the flat rows after the last token no experts and no weights.
inline LANEWAY_APART void markUnusedRows(const DispatchCall& call) {
  const int threads = Lane::threads();
  const RowMap& map = call.map;
  const int64_t first = int64_t{greater(map.header->totalRows, 0)} * map.topk + Lane::number() * threads;
  LANEWAY_ROLLED
  for (int64_t at = first + Lane::thread(); at < int64_t{call.rows} * map.topk; at += Lane::kCount * threads) {
    call.outputIds[at] = -1;
    call.outputWeights[at] = 0;
  }
}

}  // namespace laneway::ht
