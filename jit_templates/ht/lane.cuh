// What the warps of one CTA of a dispatch or combine share, and their waits for it.
#pragma once

#include "jit_templates/ht/tiles.cuh"
#include "jit_templates/ht/wait.cuh"

namespace laneway::ht {

// The position of a warp or a rank that has no more steps.
constexpr uint32_t kFinished = 0x7FFFFFFF;

// The two ends of a ring.
enum Side : uint8_t { kProduced, kConsumed };

// The rows that a rank's window has for this rank's tokens.
struct Offer {
  char* first;
  int64_t rows;
};

struct Lane {
  Offer offers[spec::kRanks];
  char* windows[spec::kRanks];
  uint64_t loaded[kMaxWarps];
  uint32_t positions[kMaxWarps];
  uint32_t heard[2][spec::kRanks];  // [side]: the steps that each rank has finished
  uint32_t call;
  uint32_t signature;
  uint32_t greeted;  // by every rank, which makes `direct` and `offers` valid
  uint32_t entered;
  Operation operation;
  bool direct;
  uint32_t failedAtEntry;
};
static_assert(sizeof(Lane) <= kSharedStateBytes);
inline Lane& lane() { return *reinterpret_cast<Lane*>(hw::sharedMemory()); }

inline uint64_t* flagIn(char* window, const PipeLayout& layout, Side side, int laneIndex, int rank) {
  const uint64_t flags = side == kProduced ? layout.produced : layout.consumed;
  return reinterpret_cast<uint64_t*>(window + flags) + laneIndex * spec::kRanks + rank;
}

inline int64_t progressOf(const PipeCall& call, Side side, int laneIndex, int rank) {
  return progressIn(lane().call, hw::loadFlag(flagIn(call.peers.localWindow, call.layout, side, laneIndex, rank)));
}

inline void reportOn(const PipeCall& call, IncidentKind kind, int peer, int64_t found = 0, int64_t limit = 0) {
  report(call.peers, {kind, lane().operation, peer, hw::block(), lane().call, found, limit});
}

// A running rank consumes all that has been produced and produces beyond what has been consumed, so it never has the
// lowest flag.
inline LANEWAY_APART void reportTimeout(const PipeCall& call) {
  if (hasFailed(call.peers)) return;  // saves the search
  reportOn(call, IncidentKind::kTimeout, suspect(call.peers, [&](int rank, int laneIndex) {
             constexpr int64_t kAbsent = -1;
             return lesser(2 * greater(progressOf(call, kProduced, laneIndex, rank), kAbsent),
                           2 * greater(progressOf(call, kConsumed, laneIndex, rank), kAbsent) + 1);
           }));
}

// Returns false if the group has failed.
template <class Ready>
bool awaitPeers(const PipeCall& call, Ready ready) {
  if (await(call.peers, ready)) return true;
  reportTimeout(call);
  return false;
}

// One copy of this loop serves every wait of the workers.
inline LANEWAY_APART bool pollWord(const PipeCall& call, const uint32_t* word, uint32_t least) {
  return awaitPeers(call, [&] { return hw::observe(word) >= least; });
}

// Waits until a word of `lane()` has reached `least`.
inline bool awaitWord(const PipeCall& call, const uint32_t* word, uint32_t least) {
  return hw::observe(word) >= least || pollWord(call, word, least);
}

// Collective over a warp, once its block has synchronized. True in the last block of the kernel to get here.
inline bool finishesLast(const Peers& peers) {
  uint32_t* finished = &peers.state->finishedLanes[lane().operation == Operation::kCombine ? 1 : 0];
  const bool last = leadsWarp() && hw::countFinished(finished) == NBLOCKS - 1;
  if (last) hw::exchange(finished, 0);
  return !warpAll(!last);
}

}  // namespace laneway::ht
