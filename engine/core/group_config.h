// A group's config, checked and with every choice made.
#pragma once

#include <laneway/placement.h>

#include <array>
#include <cstdint>
#include <optional>

#include "engine/core/link_model.h"
#include "jit_templates/group/placement.h"
#include "runtime/device.h"
#include "runtime/settings.h"
#include "runtime/sm_budget.h"
#include "runtime/topology.h"

namespace laneway {

constexpr uint32_t kMaxRowBytes = 4 << 20;
// Keeps every row number, with padding, in 31 bits.
constexpr int64_t kMaxRows = int64_t{1} << 30;
constexpr uint64_t kMaxInboxBytes = uint64_t{64} << 30;

struct GroupConfig {
  int ranks = 0;
  int teamSize = 0;
  int ncclVersion = 0;
  int attentionRanks = 0;  // the first ranks, which then hold all tokens and no experts
  int experts = 0;
  int spareSlots = 0;
  int maxTokens = 0;
  int capacity = 0;
  int maxTopk = 0;
  uint32_t maxRowBytes = 0;
  SmBudget sms;
  DeviceLimits device;
  int actsAs = kHopper;  // the architecture whose instructions the kernels use: the GPU's, or an earlier one
  LinkModel link;
  Pacing pacing;
  uint64_t timeoutNs = 0;
  uint64_t inboxBytes = 0;  // low latency: 0 lets the handles decide
  // Low latency. Without the first, the link model says which batches have tags.
  std::optional<int> taggedTokens;
  bool pushes = false;  // so does a plain dispatch of a larger batch
  bool lowLatency = false;
  bool eager = false;  // there is no capacity, and each call's outputs must hold its rows
  bool masks = false;
  bool tables = false;
  bool invariant = false;  // high throughput: so are the sums of the expert-major layout
  lanewaySum_t askedSum = LANEWAY_SUM_AUTO;
  bool topkGiven = false;
  bool clip = false;
  bool lineInfo = false;
  bool dropOverflow = false;
  bool windowsRequired = false;
  bool markUnusedRows = false;  // clients of the first release expect unused flat rows to name no expert
  ncclEpHtFlow_t flow = NCCL_EP_HT_FLOW_AUTO;
  ncclEpMetaExchangePolicy_t counterPolicy = NCCL_EP_META_EXCHANGE_AUTO;
  // Across teams.
  GinBackend gin = GinBackend::kNone;
  bool railsOnly = false;
  int mostEfaSignals = 512;
  int mostContexts = 0;  // 0 leaves it to the library

  int teams() const { return ranks / teamSize; }
  bool acrossTeams() const { return teamSize < ranks; }
  int expertRanks() const { return ranks - attentionRanks; }
  // The slots of each of those ranks, and of all.
  int localExperts() const { return divideUp(experts, expertRanks()) + spareSlots; }
  int slots() const { return expertRanks() * localExperts(); }
  Placement placement() const { return Placement::of(experts, expertRanks(), localExperts(), attentionRanks); }
  // The slots that a rank can ever fill. Its tensors need no entries for the rest.
  int usableSlots(int rank) const { return tables ? localExperts() : (experts + ranks - 1 - rank) / expertRanks(); }
  // What NCCL_EP_EXPERT_ID_GLOBAL adds to the number of a rank's slot.
  int firstGlobalId(int rank) const { return tables ? placement().firstOn(rank) : placement().expertsBefore(rank); }
};

// Whether the device headers that go with that NCCL have the backend.
bool supportsGin(int ncclVersion, GinBackend gin);

// Whether the user has asked for a line about each new group.
bool wantsSummary(Settings& settings);

// Fails for a GPU that is too old.
void requireArchitecture(const DeviceLimits& device);

// Fails for a bad value or one beyond a limit. It allocates nothing.
GroupConfig resolveGroupConfig(const ncclEpGroupConfig_t& given, const Wiring& wiring, const DeviceLimits& device,
                               Settings& settings, const lanewayGroupOptions_t& options = {});

// The deadline of each wait for peers on the host: in creating a group or a handle, and in destroying a group.
Duration resolveSetUpTimeout(uint64_t givenNs, Settings& settings);

// A value that must be equal on all ranks, under the name that its user knows.
struct AgreedValue {
  const char* name;
  uint64_t value;
};
using AgreedValues = std::array<AgreedValue, 29>;
AgreedValues agreedValues(const GroupConfig& config);

}  // namespace laneway
