// Which slot each column of a batch goes to, worked out in the plainest way.
#pragma once

#include <vector>

#include "tools/workload/workload.h"

namespace laneway {

// The expert of each slot, or -1, when the experts are dealt in order.
std::vector<int32_t> tableInOrder(const Shape& shape);

// [home][token and column]: the slot's index in the table. It is -1 for an id that names no expert, or one whose
// replicas are all lost.
std::vector<std::vector<int64_t>> slotsOf(const Workload& workload);

}  // namespace laneway
