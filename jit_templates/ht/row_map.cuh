// Reading the row map, which says where each arriving token lies on this rank.
#pragma once

#include "jit_templates/group/bitmap.cuh"
#include "jit_templates/group/teams.cuh"
#include "jit_templates/ht/parameters.h"

namespace laneway::ht {

// Rows are numbered as if there were no capacity, so every use of one is guarded by `within`.
// A column of the row map holds a local expert (flat) or a row (expert-major), or one of these four.
constexpr int32_t kTeammate = -1;
constexpr int32_t kOtherTeam = -2;
constexpr int32_t kNowhere = -3;
// A column that repeats an earlier one adds its weight to that one and gets no place of its own. Its own inverse.
constexpr int32_t repeatOf(int column) { return -4 - column; }

// Whether each column is a term of its own, so that a sum is invariant; see each_row.cuh.
inline bool hasTermPerColumn(const RowMap& map) { return spec::kInvariant && map.expertMajor; }

constexpr Arrival kNoArrival{.row = -1, .term = 0, .several = false, .dropped = false};

// For each token number a bitmap has a bit for every home, which is set if that home's token arrives here. The bits
// start with the home after this rank, so that ranks which follow them do not all turn to one link at once.
constexpr int kHomeWords = homeWords(spec::kRanks);
inline uint32_t* homesOf(const RowMap& map, int token) { return map.homes + token * kHomeWords; }
constexpr int bitOfHome(int home, int self) { return (home + spec::kRanks - 1 - self) % spec::kRanks; }
constexpr int homeOfBit(int bit, int self) { return (bit + self + 1) % spec::kRanks; }

inline uint64_t arrivalEntry(const RowMap& map, int home, int token) {
  return hw::loadEntry(map.arrivals + token * spec::kRanks + home);
}
inline Arrival arrivalOf(const RowMap& map, int home, int token) {
  return hw::bitCast<Arrival>(arrivalEntry(map, home, token));
}
inline void setArrival(const RowMap& map, int home, int token, Arrival arrival) {
  hw::storeEntry(map.arrivals + token * spec::kRanks + home, hw::bitCast<uint64_t>(arrival));
}

// Deals the arrivals of `count` token numbers, from `first` at a distance of `stride`, over the lane.
template <class Visit>
void forEachArrival(const RowMap& map, int self, int first, int count, int stride, Visit visit) {
  // Each of eight threads takes every eighth bit of a word.
  constexpr int kSharers = 8;
  Lane::deal(count * kHomeWords * kSharers, [&](int index) {
    const int token = first + index / (kHomeWords * kSharers) * stride;
    const int word = index / kSharers % kHomeWords;
    const uint32_t own = bitsBelow(spec::kRanks, word) & 0x01010101U << index % kSharers;
    LANEWAY_ROLLED
    for (uint32_t bits = hw::loadEntry(homesOf(map, token) + word) & own; bits != 0; bits &= bits - 1) {
      const int home = homeOfBit(word * kBitsPerWord + firstAmong(bits), self);
      visit(home, token, arrivalOf(map, home, token));
    }
  });
}

inline int32_t* columnsOf(const RowMap& map, int home, int token) {
  return map.columns + (static_cast<int64_t>(home) * map.maxTokens + token) * map.topk;
}

// For each thread on its own. Calls `use(entry)` for each of a token's columns, and for some kNowhere after them.
// The loads of `kInFlight` are in flight at once, and there are as many copies of `use`.
constexpr int kColumnsInFlight = 8;
template <int kInFlight = kColumnsInFlight, class Use>
void forEachColumn(const RowMap& map, int home, int token, Use use) {
  const int32_t* columns = columnsOf(map, home, token);
  LANEWAY_ROLLED
  for (int first = 0; first < map.topk; first += kInFlight) {
    int32_t entries[kInFlight];
    LANEWAY_UNROLL
    for (int next = 0; next < kInFlight; ++next)
      entries[next] = first + next < map.topk ? hw::loadEntry(columns + first + next) : kNowhere;
    LANEWAY_UNROLL
    for (const int32_t entry : entries) use(entry);
  }
}

// For each thread on its own, in a group whose sums are invariant. Calls `use(row, term)` for each term that this rank
// owes a token. The row is -1 unless it is one of the first `rows`: that of a repeat or of a dropped row is zeros.
template <int kInFlight = kColumnsInFlight, class Use>
void forEachTerm(const RowMap& map, int rows, int home, int token, Arrival arrival, Use use) {
  const auto kept = [&](int32_t row) { return within(row, rows) && !arrival.dropped ? row : -1; };
  if (!map.expertMajor) return use(kept(arrival.row), lesser<int>(arrival.term, map.mostTerms - 1));
  int term = 0;
  forEachColumn<kInFlight>(map, home, token, [&](int32_t entry) {
    if (entry == kNowhere || entry == kOtherTeam) return;
    if (entry != kTeammate) use(kept(entry), term);
    ++term;
  });
}

// Where a local expert stands in a flat row, which lists them in ascending order.
inline int positionInRow(const int32_t* columns, int topk, int32_t expert) {
  int place = 0;
  LANEWAY_ROLLED
  for (int column = 0; column < topk; ++column) place += within(columns[column], expert) ? 1 : 0;
  return place;
}

// Handle memory is the caller's, so a batch that is read from it needs bounds.
inline int boundedBatch(const RowMap& map, int batch) { return lesser(greater(batch, 0), map.maxTokens); }
inline int longestBatch(const RowMap& map) { return boundedBatch(map, map.header->longestBatch); }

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
