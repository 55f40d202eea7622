// Which expert lies in which slot. The front and every rank work it out for themselves, and get the same.
#pragma once

#include <laneway/laneway.hpp>

#include "options.h"

namespace moe {

class Placement {
 public:
  explicit Placement(const Options& options) : options_(options), table_(options.hasTable() ? chosen() : inOrder()) {}

  // [rank][slot]: an expert, or -1.
  std::span<const int32_t> table() const { return table_; }
  std::span<const int32_t> expertsOn(int rank) const {
    return table().subspan(rank * options_.slots(), options_.slots());
  }

  // Those that have no replica on another rank.
  std::vector<int> expertsLostWith(const std::vector<int>& lostRanks) const {
    std::vector<bool> alive(options_.experts);
    for (int rank = 0; rank < options_.ranks; ++rank) {
      if (std::ranges::count(lostRanks, rank) != 0) continue;
      for (const int32_t expert : expertsOn(rank)) {
        if (expert >= 0) alive[expert] = true;
      }
    }
    std::vector<int> lost;
    for (int expert = 0; expert < std::ssize(alive); ++expert) {
      if (!alive[expert]) lost.push_back(expert);
    }
    return lost;
  }

 private:
  // No token has come yet, so the experts count as equally busy.
  std::vector<int32_t> chosen() const {
    const bool twice = options_.ranks > 1 && options_.ranks * options_.slots() >= 2 * options_.experts;
    return laneway::choosePlacement(std::vector<int64_t>(options_.experts), {}, static_cast<int>(options_.experts),
                                    options_.ranks, static_cast<int>(options_.spareSlots), twice ? 2 : 1);
  }

  // Where Laneway expects the experts without a table: the first ranks take one more than the others.
  std::vector<int32_t> inOrder() const {
    std::vector<int32_t> table;
    for (int32_t rank = 0, next = 0; rank < options_.ranks; ++rank) {
      const size_t experts = (options_.experts + options_.ranks - 1 - rank) / options_.ranks;
      for (size_t slot = 0; slot < options_.slots(); ++slot) table.push_back(slot < experts ? next++ : -1);
    }
    return table;
  }

  const Options& options_;
  std::vector<int32_t> table_;
};

}  // namespace moe
