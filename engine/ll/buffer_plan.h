// Where everything lies in low latency: in the group's window, in an inbox, in a handle's memory and in shared memory.
#pragma once

#include <cstddef>

#include "engine/core/algorithm.h"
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
uint64_t inboxBytesFor(const GroupConfig& config, uint64_t regionBytes);
uint64_t outboxBytesFor(const GroupConfig& config, uint64_t regionBytes);
// The largest region in an inbox of that size.
uint64_t regionBytesIn(const GroupConfig& config, uint64_t inboxBytes);

// Equal tiles of a row, which a warp moves in whole passes.
struct Tiles {
  uint32_t count;
  uint32_t bytes;
};

struct DispatchPlan {
  Tiles tokens;
  Tiles scales;
  uint32_t scalesOffset;  // in a record
  uint32_t recordBytes;
  // Offsets in a region.
  uint64_t picks;
  uint64_t records;
  size_t sharedBytes;
};
// The sizes are those of an arriving row and its scales.
DispatchPlan planDispatch(const GroupConfig& config, const HandleShape& shape, uint32_t rowBytes, uint32_t scaleBytes,
                          bool quantizes);

struct CombinePlan {
  Tiles tiles;
  uint32_t recordBytes;
  int recordsPerToken;
  size_t sharedBytes;
};
CombinePlan planCombine(const GroupConfig& config, const HandleShape& shape, uint32_t rowBytes, bool fp4);

size_t rowMapBytes(const GroupConfig& config, int topk);
// `owner` is a digest of the group and the rank.
RowMap rowMapIn(char* memory, const GroupConfig& config, uint32_t owner, const HandleShape& shape);

}  // namespace laneway::ll
