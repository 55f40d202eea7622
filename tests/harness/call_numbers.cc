#include "tests/harness/call_numbers.h"

#include <vector>

#include "engine/api/boundary.h"
#include "engine/ll/algorithm.h"

namespace laneway {

void setNextCall(ncclEpGroup_t group, uint32_t call, const Stream& stream) {
  const ll::ControlLayout& control = static_cast<const ll::Plan&>(group->plan()).control;
  const std::vector clocks(control.lanes, ll::Clock{call - 1, kCallBeforeFirst});
  stream.copy(group->peers().localWindow + control.clocks, clocks.data(), sizeof(ll::Clock) * clocks.size());
  stream.synchronize();
}

}  // namespace laneway
