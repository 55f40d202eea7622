// Turns the experts' token counts into a placement table. It computes in integers, so every rank gets the same table.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace laneway {

// Returns [ranks, ceil(experts / ranks) + spareSlots], with -1 in an empty slot. `tokens` has a count for each expert,
// and their sum must fit an int64. If all are 0, the experts count as equally heavy.
//
// - No rank has an expert twice, so the slots beyond a rank's E-th stay empty.
// - The experts' first replicas balance the ranks by themselves, and each rank has as many as it has without a table.
// - With `twiceEach`, which needs 2E slots and 2 ranks, every expert is on two ranks. Without it, only spare slots
// bring
//   replicas.
std::vector<int32_t> chooseTable(std::span<const int64_t> tokens, int ranks, int spareSlots, bool twiceEach);

}  // namespace laneway
