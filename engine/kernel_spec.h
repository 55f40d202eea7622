// The constants that are baked into a group's kernels.
#pragma once

#include <array>
#include <cstdint>

#include "engine/group_config.h"
#include "jit_templates/ht/parameters.h"
#include "runtime/compiler.h"

namespace laneway {

// Longer rows move in several tiles.
constexpr uint32_t kLargestTile = 16 << 10;

// Token counts, row widths and top-k are not here, so no call ever compiles.
struct KernelSpec {
  int ranks = 0;
  int teamSize = 0;
  ncclGinType_t gin = NCCL_GIN_TYPE_NONE;
  int ncclVersion = 0;
  PerPass<int> dispatchBlocks{};
  PerPass<int> combineBlocks{};
  bool clip = false;
  bool lowLatency = false;
  bool masks = false;
  Pacing pacing;
  // The rest is for high throughput.
  int routeBlocks = 0;
  int tailSession = 0;
  int dispatchWorkers = 0;
  int gateways = 0;
  std::array<int, kPlainFormats> combineWarps{};  // the launch bounds of each format's entry

  bool acrossTeams() const { return teamSize < ranks; }
  int combineWarpsFor(FormatId format) const {
    return combineWarps[static_cast<int>(format == FormatId::kQuantized ? FormatId::kBf16 : format)];
  }
  int dispatchWarps() const { return dispatchWorkers + ht::kFlagWarps + gateways; }
};

KernelSpec kernelSpecFor(const GroupConfig& config);

// The program that holds an operation's kernels. Dispatch and combine on equally many SMs share one, since NVRTC takes
// a second over NCCL's headers and reads one program at a time.
Program programFor(const KernelSpec& spec, Operation operation, int architecture, Pass pass = kForward);

}  // namespace laneway
