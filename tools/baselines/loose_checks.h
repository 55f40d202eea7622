// Checks that leave open what the interface does: the order of some rows, and the roundings of a sum.
#pragma once

#include "tools/workload/device_tensor.h"
#include "tools/workload/reference.h"

namespace laneway {

// Checks that the tensor has the tokens of `wanted`, and returns those rows in the order found. Rows may trade places
// within one expert's zone, and in low latency within one block.
std::vector<ReceivedRow> checkRowsLoosely(const DeviceTensor& tokens, const Workload& workload,
                                          const std::vector<ReceivedRow>& wanted);

void checkSumsLoosely(const DeviceTensor& combined, const Reference& reference, int home);

}  // namespace laneway
