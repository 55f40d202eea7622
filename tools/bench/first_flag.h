// Times how soon a kernel can start on the rows of a dispatch with a signal.
#pragma once

#include <functional>

#include "tools/workload/device_tensor.h"
#include "tools/workload/rank.h"

namespace laneway {

// Collective. The microseconds from the end of the kernel before the dispatch until one after it sees any of the flags:
// the median over some calls, on the slowest rank.
double timeFirstFlag(const Rank& rank, const DeviceTensor& flags, const std::function<void()>& queueDispatch);

}  // namespace laneway
