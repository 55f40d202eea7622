// Reading the row map, which says where each arriving token lies on this rank.
#pragma once

#include "jit_templates/ht/parameters.h"
#include "jit_templates/threads.cuh"
#include "spec.h"

namespace laneway::ht {

constexpr uint32_t kSharedStateBytes = sharedStateBytes(spec::kRanks);

// Rows are numbered as if there were no capacity, so every use of one is guarded by `within`.
// A column of the row map holds a local expert (flat) or a row (expert-major), or one of these three.
constexpr int32_t kElsewhere = -1;
constexpr int32_t kNowhere = -2;
// A column that repeats an earlier one adds its weight to that one and gets no place of its own. Its own inverse.
constexpr int32_t repeatOf(int column) { return -3 - column; }

constexpr Arrival kNoArrival{.row = -1, .term = 0, .several = false, .dropped = false};

inline uint64_t& arrivalWord(const RowMap& map, int home, int token) {
  return map.arrivals[token * spec::kRanks + home];
}
inline Arrival arrivalOf(const RowMap& map, int home, int token) {
  return hw::bitCast<Arrival>(arrivalWord(map, home, token));
}
inline void setArrival(const RowMap& map, int home, int token, Arrival arrival) {
  arrivalWord(map, home, token) = hw::bitCast<uint64_t>(arrival);
}

inline int32_t* columnsOf(const RowMap& map, int home, int token) {
  return map.columns + (static_cast<int64_t>(home) * map.maxTokens + token) * map.topk;
}

inline Visit& visitOf(const RowMap& map, int token, int term) { return map.visits[token * map.mostTerms + term]; }
inline int termsOf(const RowMap& map, int token) { return lesser<int>(map.terms[token], map.mostTerms); }

// Where a column stands in a flat row: those with a local expert come first, in the order of the experts.
inline int placeInRow(const int32_t* columns, int topk, int column) {
  const auto keyOf = [&](int index) { return columns[index] < 0 ? kMaxExperts + index : columns[index]; };
  const int32_t key = keyOf(column);
  int place = 0;
  LANEWAY_ROLLED
  for (int other = 0; other < topk; ++other) place += keyOf(other) < key ? 1 : 0;
  return place;
}

inline int32_t paddedRows(const RowMap& map, int32_t rows) { return (rows + map.alignment - 1) & -map.alignment; }

}  // namespace laneway::ht
