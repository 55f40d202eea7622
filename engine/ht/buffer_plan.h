// Where everything lies in high throughput: in the group's window and in a handle's memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/core/algorithm.h"
#include "jit_templates/ht/parameters.h"

namespace laneway::ht {

// Longer rows move in several tiles.
constexpr uint32_t kLargestTile = 16 << 10;

struct WindowPlan {
  RouteLayout route{};
  // The passes share a pipe if they have as many lanes.
  PerPass<PipeLayout> dispatch{};
  PerPass<PipeLayout> combine{};
  // The memory of all rings, and any more, in which a dispatch by experts stages its batch.
  uint64_t stagingOffset = 0;
  uint64_t controlBytes = 0;  // call counts and flags come first, and start as kCallBeforeFirst
  uint64_t bytes = 0;

  uint64_t stagingBytes() const { return bytes - stagingOffset; }
};

WindowPlan planWindow(const GroupConfig& config, int routeLanes);

// How much a rank's rings of one kind hold over all lanes, and the fewest steps that one may have.
struct RingRule {
  uint64_t rankBytes;
  uint64_t shallowest;
};
RingRule dispatchRule(const GroupConfig& config);
RingRule combineRule(const GroupConfig& config);
// Of the sums that cross between teams.
RingRule sumsRule(const GroupConfig& config);

// Narrow rows would make a ring thousands of steps deep, for no gain.
constexpr uint64_t kDeepestRing = 64;
static_assert(2 * kDeepestRing <= kRailMessages);

uint32_t weightBytesFor(int topk);
// The most terms that a token gets from one team, and the most other teams that it visits.
uint32_t termsFor(const GroupConfig& config, int topk, bool expertMajor);
uint32_t tripsFor(const GroupConfig& config, int topk);
// The shared memory that a kernel has beside its fixed state.
uint32_t sharedRoom(const GroupConfig& config);

struct RouteScratch {
  int bitmapWords;
  size_t sharedBytes;
};

// Fails if the GPU's shared memory is too small for the number of experts.
RouteScratch planRouteScratch(const GroupConfig& config, int routeLanes);

size_t rowMapBytes(const GroupConfig& config, const HandleShape& shape);
// `sitting` is a digest of this rank and of all seats.
RowMap rowMapIn(char* memory, const GroupConfig& config, uint32_t sitting, const HandleShape& shape, int capacity);

}  // namespace laneway::ht
