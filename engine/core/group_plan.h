// The decisions that follow from a group's config, as far as they have one form in both algorithms.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "engine/core/group_config.h"
#include "jit_templates/rows/format.h"
#include "runtime/compiler.h"
#include "runtime/window.h"

namespace laneway {

// A kernel before it is compiled. Token counts, row widths and top-k are not in its program, so no call ever compiles.
struct KernelSpec {
  Program program;
  const char* entry;
  int blocks;
  int warps;  // the most
};

// An index into `GroupPlan::kernels`.
using KernelId = size_t;

// The kernels that move rows. Only high throughput has the last three.
enum class Entry : uint8_t {
  kCombineBf16,
  kCombineFp16,
  kCombineFp32,
  kCombineQuantized,
  kDispatch,
  kDispatchQuantized,
  kDispatchGradients,
  kDispatchByExperts,
  kCombineByColumns
};
constexpr size_t kEntries = 9;
constexpr Entry combineEntry(Dtype dtype, FormatId format) {
  return format == FormatId::kPlain ? static_cast<Entry>(dtype) : Entry::kCombineQuantized;
}

class GroupPlan {
 public:
  // Of RankState and what follows it.
  size_t queuesOffset() const { return sizeof(RankState) + config.localExperts() * sizeof(uint64_t); }
  size_t stateBytes() const;
  // The device memory of the group itself, without its handles and inboxes.
  uint64_t groupBytes() const;

  KernelId kernel(Entry entry, Pass pass = kForward) const { return entries_[pass][static_cast<int>(entry)]; }
  KernelId leave() const { return leave_; }

  GroupConfig config;
  std::vector<KernelSpec> kernels;
  DevCommPlan devComm;
  // Of the group's window. Its first `controlBytes` start as kCallBeforeFirst.
  uint64_t windowBytes = 0;
  uint64_t controlBytes = 0;

 protected:
  // An algorithm has its templates in one `folder`. If it has `allPairs`, a rank sends to every rank of another team,
  // and otherwise only along its rail.
  GroupPlan(const GroupConfig& resolved, const char* folder, bool allPairs)
      : config(resolved), folder_(folder), allPairs_(allPairs) {}

  KernelId addKernel(const char* file, const char* entry, int blocks, int warps, const std::string& constants = "");
  // Adds an entry for each of `warps`, and leave. `constants` are the algorithm's own lines of their spec.
  void addRowKernels(const std::vector<int>& warps, const std::string& constants);
  // Across teams; see DevCommPlan. Fails if the backend has too few signals.
  void addNetwork(int usualContexts, int sources, int signalsEach);

 private:
  Program programOf(std::vector<std::string> files, int blocks, const std::string& constants) const;
  Program rowProgram(int blocks, const std::string& constants) const;
  // Along a rail a lane has at most kRailMessages under way, so a queue that holds them needs no check for room.
  bool queuesSuffice() const { return !allPairs_ && sizesQueues(config.gin); }
  KernelId add(KernelSpec kernel);
  void fitSignals();

  const char* folder_;
  bool allPairs_;
  PerPass<std::array<KernelId, kEntries>> entries_{};
  KernelId leave_ = 0;
};

}  // namespace laneway
