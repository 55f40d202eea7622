// Where everything lies in low latency: in the group's window, in an inbox, in a handle's memory and in shared memory.
#pragma once

#include <cstddef>

#include "engine/core/algorithm.h"
#include "engine/core/payload.h"
#include "jit_templates/ll/parameters.h"

namespace laneway::ll {

struct ControlPlan {
  ControlLayout layout{};
  uint64_t bytes = 0;  // all of them start as kCallBeforeFirst
};

// Fails if the GPU's shared memory is too small for the number of experts.
ControlPlan planControl(const GroupConfig& config);

// The size of each sender's region in an inbox that serves every call of such a handle.
uint64_t regionBytesFor(const GroupConfig& config, const HandleShape& shape);
// The same for the inbox that the handle makes. It is sized for the group's top-k if there is one.
uint64_t newRegionBytesFor(const GroupConfig& config, const HandleShape& shape);
uint64_t inboxBytesFor(const GroupConfig& config, uint64_t regionBytes, uint32_t banks = kCallBanks);
uint64_t outboxBytesFor(const GroupConfig& config, uint64_t regionBytes);
// The largest region in an inbox of that size.
uint64_t regionBytesIn(const GroupConfig& config, uint64_t inboxBytes, uint32_t banks);

struct DispatchPlan {
  Cut tokens;
  Cut scales;
  RegionLayout region;
  TaggedRegion tagged;
  int taggedTokens;  // the longest batch that has tags in a plain call, or -1
  size_t sharedBytes;
};
DispatchPlan planDispatch(const GroupConfig& config, const HandleShape& shape, RowSizes rows);

// A call that `returnsNumbers` has one in each record.
CombinePlan planCombine(const GroupConfig& config, const HandleShape& shape, const InboxLayout& inbox,
                        uint32_t rowBytes, FormatId format, bool returnsNumbers = false);
// The longest batch whose rows come home with tags in a plain call, or -1.
int taggedTokensOf(const GroupConfig& config, const HandleShape& shape, const CombinePlan& plan, FormatId format);

size_t rowMapBytes(const GroupConfig& config, int topk);
// `owner` is a digest of the group and the rank.
RowMap rowMapIn(char* memory, const GroupConfig& config, uint32_t owner, const HandleShape& shape);

}  // namespace laneway::ll
