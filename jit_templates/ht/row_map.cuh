// Reading the row map, which says where each arriving token lies on this rank.
#pragma once

#include "jit_templates/ht/parameters.h"
#include "jit_templates/teams.cuh"

namespace laneway::ht {

constexpr uint32_t kSharedStateBytes = sharedStateBytes(spec::kRanks);

// Rows are numbered as if there were no capacity, so every use of one is guarded by `within`.
// A column of the row map holds a local expert (flat) or a row (expert-major), or one of these four.
constexpr int32_t kTeammate = -1;
constexpr int32_t kOtherTeam = -2;
constexpr int32_t kNowhere = -3;
// A column that repeats an earlier one adds its weight to that one and gets no place of its own. Its own inverse.
constexpr int32_t repeatOf(int column) { return -4 - column; }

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
inline uint16_t& termsWord(const RowMap& map, int team, int token) { return map.terms[team * map.maxTokens + token]; }
inline int termsOf(const RowMap& map, int team, int token) {
  return lesser<int>(termsWord(map, team, token), map.mostTerms);
}

// The other teams that one of this rank's tokens visits.
class Trips {
 public:
  Trips(const RowMap& map, int token)
      : words_(map.trips + token * (1 + map.mostTrips)),
        count_(kAcrossTeams ? lesser<int>(words_[0], map.mostTrips) : 0) {}

  int count() const { return count_; }
  int team(int trip) const { return words_[1 + trip] % kTeams; }
  bool reach(int wanted) const {
    bool found = false;
    LANEWAY_ROLLED
    for (int trip = 0; trip < count_; ++trip) found = found || team(trip) == wanted;
    return found;
  }

 private:
  const uint16_t* words_;
  int count_;
};

inline int32_t paddedRows(const RowMap& map, int32_t rows) { return (rows + map.alignment - 1) & -map.alignment; }

}  // namespace laneway::ht
