// What the emulator offers beyond the three libraries that it stands in for. Programs look these up by name.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

// What one rank's kernels did to one peer's memory. With itself as the peer, `loadedBytes` has the entries that they
// read and wrote in the row maps of high throughput.
struct LanewayLinkTraffic {
  uint64_t loadedBytes;
  uint64_t storedBytes;
  uint64_t flags;
  uint64_t polls;
  // Across teams.
  uint64_t putBytes;
  uint64_t messages;  // puts, signals and words
  uint64_t atomics;   // signals, alone or with a put
};

#pragma GCC visibility push(default)

// Returns the counts since the last call. `rank` must be a rank of this process. Ranks have the numbers that
// ncclCommInitRank gave them.
LanewayLinkTraffic lanewayEmulatorTakeTraffic(int rank, int peer);

// Sets the seed of all later delays. It starts as LANEWAY_SEED, or 1.
void lanewayEmulatorSetSeed(uint64_t seed);

// Makes this thread's device allocations of more than `bytes` fail. SIZE_MAX ends that.
void lanewayEmulatorLimitAllocations(size_t bytes);

#pragma GCC visibility pop
}
