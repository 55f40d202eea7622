// Where everything lies in high throughput: in the group's window, in a handle's memory and in shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/handle_shape.h"
#include "engine/kernel_spec.h"

namespace laneway::ht {

struct WindowPlan {
  RouteLayout route{};
  // The passes share a pipe if they have as many lanes.
  PerPass<PipeLayout> dispatch{};
  PerPass<PipeLayout> combine{};
  uint64_t returns = 0;
  int laneSignals = 0;        // across teams
  uint64_t controlBytes = 0;  // call counts and flags come first, and start as kCallBeforeFirst
  uint64_t bytes = 0;
};

WindowPlan planWindow(const GroupConfig& config, const KernelSpec& spec);

// The shape of one call's rows.
struct RowShape {
  uint32_t bytes;
  int topk;
  // The rest is for dispatch.
  uint32_t scaleBytes = 0;
  bool weights = false;
  bool quantized = false;  // the kernel makes the scales, so each tile needs its own
};

// Ranks with equal configs and rows get equal tilings and rings, which always fit shared memory and the window.
Tiling dispatchTiling(const GroupConfig& config, const KernelSpec& spec, RowShape rows);
Tiling combineTiling(const GroupConfig& config, Crew crew, RowShape rows);
Ring dispatchRing(const GroupConfig& config, const Tiling& tiling, const PipeLayout& layout, int lanes);
Ring combineRing(const GroupConfig& config, const Tiling& tiling, const PipeLayout& layout, int lanes, int topk);
// Lets the pushers of a planned call take several rows at once, if that pays. Each term must be one plain row. The
// tiles and the ring stay as they are.
void bundleRows(const GroupConfig& config, CombineCall& call);
Slicing combineSlicing(const GroupConfig& config, const CombineCall& call, int lanes);
// Of the sums that cross between teams.
Ring sumRing(const GroupConfig& config, const Tiling& tiling, const PipeLayout& layout, int lanes, int topk);
// For a dispatch whose tiles go straight to their rows.
Ring directRing(const Tiling& tiling, const PipeLayout& layout);

// The slots of a combine that sums straight from the peers' windows.
struct DirectPlan {
  Tiling tiling;
  int workers;
};
DirectPlan planDirectCombine(const GroupConfig& config, Crew crew, RowShape rows);

inline size_t pipeSharedBytes(const GroupConfig& config, const Tiling& tiling, int slots) {
  return sharedStateBytes(config.ranks) + size_t{tiling.slotBytes} * slots;
}

struct RouteScratch {
  int bitmapWords;
  size_t sharedBytes;
};

// Fails if the GPU's shared memory is too small for the number of experts.
RouteScratch planRouteScratch(const GroupConfig& config, const KernelSpec& spec);

size_t rowMapBytes(const GroupConfig& config, int topk);
// `sitting` is a digest of this rank and of all seats.
RowMap rowMapIn(char* memory, const GroupConfig& config, uint32_t sitting, const HandleShape& shape);

}  // namespace laneway::ht
