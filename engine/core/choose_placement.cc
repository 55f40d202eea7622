#include "engine/core/choose_placement.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <tuple>

#include "jit_templates/parameters.h"

namespace laneway {
namespace {

using Weights = std::vector<int64_t>;
// [rank]: its experts, in the order of its slots.
using Shelves = std::vector<std::vector<int>>;

// The counts on one scale, on which a share of the lightest expert is still above 0 and no sum overflows.
Weights weightsOf(std::span<const int64_t> tokens) {
  constexpr int kScaleBits = 52;
  constexpr int64_t kLeast = int64_t{1} << 22;
  const int64_t total = std::max<int64_t>(std::reduce(tokens.begin(), tokens.end()), 1);
  Weights weights;
  for (const int64_t count : tokens)
    weights.push_back(kLeast + static_cast<int64_t>((static_cast<__int128_t>(count) << kScaleBits) / total));
  return weights;
}

// The lower id wins a tie.
void sortHeaviestFirst(std::span<int> experts, const Weights& weights) {
  std::ranges::sort(experts, {}, [&](int expert) { return std::pair(-weights[expert], expert); });
}

std::vector<int> heaviestFirst(const Weights& weights) {
  std::vector<int> order(weights.size());
  std::iota(order.begin(), order.end(), 0);
  sortHeaviestFirst(order, weights);
  return order;
}

// Gives each expert its first replica. Each shelf is sorted by falling weight, but for its first expert.
class FirstReplicas {
 public:
  FirstReplicas(const Weights& weights, int ranks) : weights_(weights), shelves_(ranks), loads_(ranks) {
    deal();
    // A swap takes a pass over the experts. The first few gain nearly all that there is to gain.
    for (int swaps = 0; swaps < 2 * ranks + 64 && relieveBusiest(); ++swaps) continue;
  }

  Shelves shelves() && { return std::move(shelves_); }

 private:
  // The ranks with one expert more come first. So where another rank has a replica in a slot of the same number, the
  // first replica still precedes it. Those other ranks win ties, and so get the heaviest experts.
  void deal() {
    const int experts = static_cast<int>(weights_.size());
    const int ranks = static_cast<int>(shelves_.size());
    const auto hasRoom = [&](int rank) { return std::ssize(shelves_[rank]) < divideUp(experts - rank, ranks); };
    std::priority_queue<std::pair<int64_t, int>> lightest;
    for (int rank = 0; rank < std::min(ranks, experts); ++rank) lightest.emplace(0, rank);
    for (const int expert : heaviestFirst(weights_)) {
      const int rank = lightest.top().second;
      lightest.pop();
      shelves_[rank].push_back(expert);
      loads_[rank] += weights_[expert];
      if (hasRoom(rank)) lightest.emplace(-loads_[rank], rank);
    }
  }

  // Makes the swap that helps the busiest rank most, if one does. Every rank keeps its first expert, which is one of
  // the R heaviest, so that it has a heavy one to share with another rank.
  bool relieveBusiest() {
    const auto busiest = std::ranges::max_element(loads_) - loads_.begin();
    std::vector<int>& own = shelves_[busiest];
    std::tuple<int64_t, size_t, size_t, size_t> best{loads_[busiest], 0, 0, 0};
    for (size_t rank = 0; rank < shelves_.size(); ++rank) {
      const std::vector<int>& other = shelves_[rank];
      for (size_t given = 1, taken = 1; given < own.size() && taken < other.size();) {
        const int64_t moved = weights_[own[given]] - weights_[other[taken]];
        best = std::min(best, {std::max(loads_[busiest] - moved, loads_[rank] + moved), rank, given, taken});
        ++(2 * moved > loads_[busiest] - loads_[rank] ? given : taken);
      }
    }
    const auto [load, rank, given, taken] = best;
    if (load == loads_[busiest]) return false;
    const int64_t moved = weights_[own[given]] - weights_[shelves_[rank][taken]];
    loads_[busiest] -= moved;
    loads_[rank] += moved;
    std::swap(own[given], shelves_[rank][taken]);
    for (std::vector<int>* shelf : {&own, &shelves_[rank]}) sortHeaviestFirst(std::span(*shelf).subspan(1), weights_);
    return true;
  }

  const Weights& weights_;
  Shelves shelves_;
  Weights loads_;
};

// How many replicas each expert should have: `least`, and then one more for the busiest rank until `slots` are used.
// Where the first replicas balance the ranks, every rank thus shares an expert before any shares two.
std::vector<int> countReplicas(const Weights& weights, const Shelves& shelves, int least, int slots) {
  using Bids = std::priority_queue<std::pair<int64_t, int>>;
  const int ranks = static_cast<int>(shelves.size());
  std::vector<int> counts(weights.size(), least);
  std::vector<Bids> experts(ranks);  // by what one more replica takes off the rank
  const auto offer = [&](int rank, int expert) {
    if (counts[expert] < ranks) experts[rank].emplace(weights[expert] / counts[expert] / (counts[expert] + 1), expert);
  };
  Bids busiest;
  for (int rank = 0; rank < ranks; ++rank) {
    int64_t load = 0;
    for (const int expert : shelves[rank]) {
      load += weights[expert] / least;
      offer(rank, expert);
    }
    if (!experts[rank].empty()) busiest.emplace(load, rank);
  }
  for (int left = slots - least * static_cast<int>(weights.size()); left > 0 && !busiest.empty(); --left) {
    const auto [load, rank] = busiest.top();
    const auto [relief, expert] = experts[rank].top();
    busiest.pop();
    experts[rank].pop();
    ++counts[expert];
    offer(rank, expert);
    if (!experts[rank].empty()) busiest.emplace(load - relief, rank);
  }
  return counts;
}

// Puts the further replicas behind the first ones. Quotas can move rows only between ranks that share an expert. So a
// replica goes where it joins ranks that no chain of experts joins yet: with one spare slot a rank, that makes a ring.
class FurtherReplicas {
 public:
  FurtherReplicas(const Weights& weights, Shelves& shelves, size_t slotsPerRank, const std::vector<int>& wanted)
      : shelves_(shelves),
        slotsPerRank_(slotsPerRank),
        homes_(weights.size()),
        counts_(weights.size(), 1),
        holds_(weights.size(), std::vector<bool>(shelves.size())),
        loads_(shelves.size()),
        islands_(shelves.size()),
        links_(shelves.size(), std::vector<uint16_t>(shelves.size())) {
    for (size_t expert = 0; expert < weights.size(); ++expert) shares_.push_back(weights[expert] / wanted[expert]);
    std::iota(islands_.begin(), islands_.end(), 0);
    for (int rank = 0; rank < ranks(); ++rank) {
      for (const int expert : shelves[rank]) {
        homes_[expert] = rank;
        holds_[expert][rank] = true;
        loads_[rank] += shares_[expert];
      }
    }
    const std::vector<int> order = heaviestFirst(shares_);
    for (const int expert : order) {
      while (counts_[expert] < wanted[expert] && addToBestRank(expert)) continue;
    }
    // The last replicas may have found room only on ranks that have their experts already.
    for (int rank = 0; rank < ranks(); ++rank) {
      for (auto expert = order.begin(); expert != order.end() && hasRoom(rank); ++expert) {
        if (fits(*expert, rank)) add(*expert, rank);
      }
    }
  }

  // For 2E slots or more. The experts that still lack a second replica all lie on the rank that had the last free
  // slots. They take the places of third replicas on other ranks, of which there must then be enough.
  void giveAllASecond() {
    std::vector<int> single;
    for (int expert = 0; expert < std::ssize(counts_); ++expert) {
      if (counts_[expert] == 1) single.push_back(expert);
    }
    for (size_t number = slotsPerRank_; number-- > 0;) {
      for (int rank = 0; rank < ranks() && !single.empty(); ++rank) {
        if (rank == homes_[single.back()]) continue;
        int& held = shelves_[rank][number];
        if (counts_[held] <= 2 || homes_[held] == rank) continue;
        --counts_[held];
        held = single.back();
        single.pop_back();
      }
    }
  }

 private:
  int ranks() const { return static_cast<int>(shelves_.size()); }
  bool hasRoom(int rank) const { return shelves_[rank].size() < slotsPerRank_; }
  bool fits(int expert, int rank) const { return hasRoom(rank) && !holds_[expert][rank]; }

  bool addToBestRank(int expert) {
    const int home = homes_[expert];
    const auto cost = [&](int rank) {
      return std::tuple(islands_[rank] == islands_[home], links_[home][rank], loads_[rank]);
    };
    int best = -1;
    for (int rank = 0; rank < ranks(); ++rank) {
      if (fits(expert, rank) && (best < 0 || cost(rank) < cost(best))) best = rank;
    }
    if (best >= 0) add(expert, best);
    return best >= 0;
  }

  void add(int expert, int rank) {
    const int home = homes_[expert];
    shelves_[rank].push_back(expert);
    holds_[expert][rank] = true;
    ++counts_[expert];
    loads_[rank] += shares_[expert];
    links_[rank][home] = ++links_[home][rank];
    if (const int joined = islands_[rank], kept = islands_[home]; joined != kept)
      std::ranges::replace(islands_, joined, kept);
  }

  Shelves& shelves_;
  size_t slotsPerRank_;
  // For each expert.
  Weights shares_;  // of each of its replicas, under an even split
  std::vector<int> homes_;
  std::vector<int> counts_;
  std::vector<std::vector<bool>> holds_;
  // For each rank.
  Weights loads_;
  std::vector<int> islands_;                  // equal for ranks that are joined
  std::vector<std::vector<uint16_t>> links_;  // the replicas that either of two ranks has of the other's experts
};

}  // namespace

std::vector<int32_t> chooseTable(std::span<const int64_t> tokens, int ranks, int spareSlots, bool twiceEach) {
  const int experts = static_cast<int>(tokens.size());
  const int slotsPerRank = divideUp(experts, ranks) + spareSlots;
  const int slots = ranks * slotsPerRank;
  const Weights weights = weightsOf(tokens);
  Shelves shelves = FirstReplicas(weights, ranks).shelves();
  if (spareSlots != 0 || twiceEach) {
    FurtherReplicas further(weights, shelves, slotsPerRank, countReplicas(weights, shelves, twiceEach ? 2 : 1, slots));
    if (twiceEach) further.giveAllASecond();
  }
  std::vector<int32_t> table(slots, -1);
  for (int rank = 0; rank < ranks; ++rank)
    std::ranges::copy(shelves[rank], table.begin() + ptrdiff_t{rank} * slotsPerRank);
  return table;
}

}  // namespace laneway
