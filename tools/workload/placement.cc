#include "tools/workload/placement.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "jit_templates/group/placement.h"

namespace laneway {
namespace {

struct Replica {
  int slot;
  int rank;
  int64_t quota = 0;
};
using Replicas = std::vector<Replica>;

std::vector<Replicas> replicasOf(const Workload& workload) {
  const Shape& shape = workload.shape();
  const std::vector<int32_t> table = workload.table().empty() ? tableInOrder(shape) : workload.table();
  std::vector<Replicas> all(shape.experts);
  for (int number = 0; number < shape.localExperts(); ++number) {
    for (int rank = shape.attentionRanks; rank < shape.ranks; ++rank) {
      const int slot = (rank - shape.attentionRanks) * shape.localExperts() + number;
      if (table[slot] < 0 || table[slot] >= shape.experts || (workload.lost(rank) && !workload.table().empty()))
        continue;
      Replicas& replicas = all[table[slot]];
      if (std::ranges::count(replicas, rank, &Replica::rank) == 0) replicas.push_back({slot, rank});
    }
  }
  return all;
}

// Takes an expert's rows off its ranks, and pours them back so that the lightest ranks end level.
void fill(Replicas& replicas, std::vector<int64_t>& loads) {
  int64_t rows = 0;
  for (Replica& replica : replicas) {
    rows += replica.quota;
    loads[replica.rank] -= std::exchange(replica.quota, 0);
  }
  const auto rowsUpTo = [&](int64_t level) {
    int64_t sum = 0;
    for (const Replica& replica : replicas) sum += std::max<int64_t>(level - loads[replica.rank], 0);
    return sum;
  };
  int64_t level = 0;
  for (int64_t step = int64_t{1} << 32; step != 0; step /= 2) level += rowsUpTo(level + step) <= rows ? step : 0;
  int64_t left = rows - rowsUpTo(level);
  for (Replica& replica : replicas) {
    if (loads[replica.rank] <= level) replica.quota = level - loads[replica.rank] + (left-- > 0 ? 1 : 0);
    loads[replica.rank] += replica.quota;
  }
}

// The digits of the gap between the heaviest rank that could give rows and the lightest, or 0 if it is negligible.
int urgencyOf(const Replicas& replicas, const std::vector<int64_t>& loads) {
  int64_t heaviest = 0;
  int64_t lightest = std::numeric_limits<int64_t>::max();
  for (const Replica& replica : replicas) {
    if (replica.quota != 0) heaviest = std::max(heaviest, loads[replica.rank]);
    lightest = std::min(lightest, loads[replica.rank]);
  }
  const int64_t gap = heaviest - lightest;
  return gap <= 1 + heaviest / kNegligibleGap ? 0 : static_cast<int>(std::bit_width(static_cast<uint64_t>(gap)));
}

// In each round, an expert is filled if it is the most urgent on all of its ranks. The higher id wins a tie.
void setQuotas(const Workload& workload, std::vector<Replicas>& all) {
  const Shape& shape = workload.shape();
  std::vector<int64_t> loads(shape.ranks);
  for (int home = 0; home < shape.ranks; ++home) {
    for (int token = 0; token < workload.batch(home); ++token) {
      for (const int64_t id : std::set(workload.ids(home, token).begin(), workload.ids(home, token).end())) {
        if (id < 0 || id >= shape.experts || all[id].empty()) continue;
        ++all[id][0].quota;
        ++loads[all[id][0].rank];
      }
    }
  }
  for (int round = 0; round < kQuotaRounds; ++round) {
    std::vector<std::pair<int, int>> bids(shape.ranks, {0, shape.experts});
    for (int expert = 0; expert < shape.experts; ++expert) {
      for (const Replica& replica : all[expert])
        bids[replica.rank] = std::max(bids[replica.rank], {urgencyOf(all[expert], loads), expert});
    }
    for (int expert = 0; expert < shape.experts; ++expert) {
      const auto isWon = [&](const Replica& replica) { return bids[replica.rank].second == expert; };
      if (all[expert].size() > 1 && std::ranges::all_of(all[expert], isWon)) fill(all[expert], loads);
    }
  }
}

}  // namespace

std::vector<int32_t> tableInOrder(const Shape& shape) {
  std::vector<int32_t> table;
  for (int rank = shape.attentionRanks, next = 0; rank < shape.ranks; ++rank) {
    for (int number = 0; number < shape.localExperts(); ++number)
      table.push_back(number < shape.expertsOn(rank) ? next++ : -1);
  }
  return table;
}

std::vector<std::vector<int64_t>> slotsOf(const Workload& workload) {
  const Shape& shape = workload.shape();
  std::vector<Replicas> all = replicasOf(workload);
  if (shape.splitsByBatch()) setQuotas(workload, all);
  const auto choose = [&](Replicas& replicas, int turn) -> int64_t {
    if (replicas.empty()) return -1;
    if (!shape.splitsByBatch()) return replicas[shape.split == LANEWAY_SPLIT_EVEN ? turn % replicas.size() : 0].slot;
    Replica& open = *std::ranges::find_if(replicas, &Replica::quota);
    --open.quota;
    return open.slot;
  };
  std::vector<std::vector<int64_t>> slots(shape.ranks);
  for (int home = 0; home < shape.ranks; ++home) {
    for (int token = 0; token < workload.batch(home); ++token) {
      const std::span ids = workload.ids(home, token);
      const size_t start = slots[home].size();
      for (const int64_t id : ids) {
        const size_t first = start + (std::ranges::find(ids, id) - ids.begin());
        if (first < slots[home].size()) {
          slots[home].push_back(slots[home][first]);
        } else {
          slots[home].push_back(id < 0 || id >= shape.experts ? -1 : choose(all[id], home + token));
        }
      }
    }
  }
  return slots;
}

}  // namespace laneway
