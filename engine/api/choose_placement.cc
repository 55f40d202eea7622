// lanewayChoosePlacement of laneway/placement.h, which needs neither a group nor a GPU.
#pragma GCC visibility push(default)
#include <laneway/placement.h>
#pragma GCC visibility pop

#include "engine/core/choose_placement.h"

#include <algorithm>
#include <limits>

#include "engine/api/boundary.h"

namespace laneway {
namespace {

void checkSizes(int experts, int ranks, int spareSlots, int minReplicas) {
  require(experts >= 1 && experts <= kMaxExperts, "num_experts is {}, but it must be from 1 to {}.", experts,
          kMaxExperts);
  require(ranks >= 1 && ranks <= kMaxRanks, "ranks is {}, but it must be from 1 to {}.", ranks, kMaxRanks);
  require(spareSlots >= 0, "spare_slots is {}, but it must not be negative.", spareSlots);
  const int mostSpare = kMaxSlots / ranks - divideUp(experts, ranks);
  require(spareSlots <= mostSpare, "spare_slots is {}, but the limit of {} slots on all ranks leaves room for {}.",
          spareSlots, kMaxSlots, mostSpare);
  require(minReplicas == 1 || minReplicas == 2, "min_replicas is {}, but it must be 1 or 2.", minReplicas);
  const int slots = ranks * (divideUp(experts, ranks) + spareSlots);
  require(minReplicas == 1 || (ranks > 1 && slots >= 2 * experts),
          "min_replicas is 2, which needs 2 ranks and {} slots, but there are {} ranks and {} slots.", 2 * experts,
          ranks, slots);
}

std::vector<int64_t> tokensOfEachExpert(const int64_t* tokens, const int32_t* ids, size_t count, int experts) {
  require(ids != nullptr || count == static_cast<size_t>(experts),
          "count is {}, but without `experts` it must be num_experts, {}. For counts by slot, pass their table.", count,
          experts);
  if (count != 0) required(tokens, "tokens");
  std::vector<int64_t> sums(experts);
  int64_t total = 0;
  for (size_t index = 0; index < count; ++index) {
    const int32_t expert = ids == nullptr ? static_cast<int32_t>(index) : ids[index];
    require(expert >= -1 && expert < experts, "experts[{}] is {}, but it must be -1 or below num_experts, {}.", index,
            expert, experts);
    if (expert == -1) continue;
    require(tokens[index] >= 0, "tokens[{}] is {}, but a count must not be negative.", index, tokens[index]);
    require(tokens[index] <= std::numeric_limits<int64_t>::max() - total,
            "the counts up to tokens[{}] add up to more than an int64 holds. Scale them down.", index);
    total += tokens[index];
    sums[expert] += tokens[index];
  }
  return sums;
}

}  // namespace
}  // namespace laneway

using namespace laneway;  // NOLINT(google-build-using-namespace): the entry point must be global

ncclResult_t lanewayChoosePlacement(const int64_t* tokens, const int32_t* experts, size_t count, int num_experts,
                                    int ranks, int spare_slots, int min_replicas, int32_t* table) {
  return guarded(__func__, [&] {
    checkSizes(num_experts, ranks, spare_slots, min_replicas);
    required(table, "table");
    std::ranges::copy(
        chooseTable(tokensOfEachExpert(tokens, experts, count, num_experts), ranks, spare_slots, min_replicas == 2),
        table);
  });
}
