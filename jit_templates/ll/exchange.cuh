// What the warps of a lane share during a low-latency call, which is one exchange: send, flag, wait, receive.
#pragma once

#include "jit_templates/group/call.cuh"
#include "jit_templates/ll/parameters.h"

namespace laneway::ll {

// Of the jobs of a lane; see jobs.cuh.
enum class Queue : uint8_t { kOwnTokens, kTaggedHomes, kOtherHomes, kEnd };

// See tags.cuh.
constexpr bool kMayTag = !spec::kMasks && !kAcrossTeams;

struct ExchangeState {
  char* controls[spec::kRanks];  // each rank's part of the group's window, or its relay's
  char* inboxes[spec::kRanks];
  int32_t batches[spec::kRanks];  // what each rank's flag said, or -1 if it is masked
  uint32_t late[spec::kRanks];
  int32_t nextJobs[static_cast<int>(Queue::kEnd)];
  // In the scale model; see pacing.cuh.
  int64_t startNs;
  uint32_t dueNs[kWarps];
  uint32_t idledNs[kWarps];
  int32_t taggedTokens;
  uint32_t lost;  // a wait for tags has failed; unlike `spoiled` it may be set between any two barriers
  uint32_t call;
  uint32_t salt;
  uint32_t signature;
  uint32_t spoiled;
  uint32_t pulsedAt;
  bool last;
  bool failedAtEntry;
  bool active[spec::kRanks];
};
inline ExchangeState& exchange() { return Lane::state<ExchangeState>(); }

// Whether this lane has found that the call fails. It then tells no peer that its part has been sent.
inline bool isSpoiled() { return hw::peek(&exchange().spoiled) != 0; }
// Collective over the warp. A count that never came reads as 0, and what it placed would overlap other writes.
inline bool isLost() { return kMayTag && !warpAll(hw::peek(&exchange().lost) == 0); }

// These are for any one thread. The first is for the hot loops, and leaves it to `syncAndReport` to fail the group.
inline void spoil() { hw::setBits(&exchange().spoiled, 1); }
inline void failCall(const ExchangeCall& call, IncidentKind kind, int peer = -1, int64_t found = 0, int64_t limit = 0) {
  failGroup(call.peers, {kind, call.operation, peer, Lane::number(), exchange().call, found, limit});
  spoil();
}

// Collective over the lane. Only an unsound row map spoils a call while the group is healthy.
inline void syncAndReport(const ExchangeCall& call) {
  Lane::sync();
  if (Lane::thread() == 0 && isSpoiled()) failCall(call, IncidentKind::kUnprepared, -1, 0, -1);
}

}  // namespace laneway::ll
