// What the warps of one CTA of a dispatch or combine share, and their waits for it.
#pragma once

#include "jit_templates/ht/tiles.cuh"
#include "jit_templates/ht/wait.cuh"
#include "jit_templates/rows/copy.cuh"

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

// How far a lane is with the same lane on its rail in another team; see gateway.cuh.
struct LinkState {
  uint32_t landed;    // steps that have come from there
  uint32_t credited;  // chunks of them that are free again
  uint32_t freed;     // steps of this rank's that the other end is done with
  uint32_t closed;
  bool greeted;
};

struct Lane {
  Offer offers[spec::kTeamSize];
  char* windows[spec::kTeamSize];
  uint64_t loaded[kMaxWarps];
  uint32_t positions[kMaxWarps];
  uint32_t heard[2][spec::kRanks];  // [side]: the steps that each seat has finished
  LinkState links[kTeams];
  uint32_t relayed[kAcrossTeams ? spec::kRanks : 1];  // [team][place]: the landed steps that a teammate knows of
  int32_t claimedBundles;                             // see walk.cuh
  uint32_t call;
  uint32_t signature;
  uint32_t greeted;  // by every rank, which makes `offers` valid, and `direct` if this rank offers a window
  uint32_t entered;  // every teammate has left the rings of the last call
  Operation operation;
  bool direct;
  bool writer;  // see writers.cuh
  uint32_t failedAtEntry;
};
static_assert(sizeof(Lane) <= kSharedStateBytes);
inline Lane& lane() { return *reinterpret_cast<Lane*>(hw::sharedMemory()); }

inline Copy warpsCopy() { return Copy(&lane().loaded[hw::warp()]); }

// From this rank to the memory of a teammate.
inline Hop hopTo(const Peers& peers, int place) {
  const auto clocksIn = [](char* window) {
    return reinterpret_cast<LinkClocks*>(window + WindowHead{spec::kRanks}.clocks());
  };
  return {clocksIn(lane().windows[ownPlace(peers)]), clocksIn(lane().windows[place])};
}

inline uint64_t* flagIn(char* window, const PipeLayout& layout, Side side, int laneIndex, int seat) {
  const uint64_t flags = side == kProduced ? layout.produced : layout.consumed;
  return reinterpret_cast<uint64_t*>(window + flags) + laneIndex * spec::kRanks + seat;
}

inline int64_t progressOf(const PipeCall& call, Side side, int laneIndex, int seat) {
  return progressIn(lane().call, hw::loadFlag(flagIn(call.peers.localWindow, call.layout, side, laneIndex, seat)));
}

// The offset in a window of a lane's greeting from a seat; see greeting.cuh.
inline uint64_t greetingAt(const PipeCall& call, int laneIndex, int sender) {
  return call.layout.greetings + sizeof(Greeting) * ((laneIndex * 2 + lane().call % 2) * spec::kRanks + sender);
}
inline Greeting* greetingIn(char* window, const PipeCall& call, int sender, int laneIndex = hw::block()) {
  return reinterpret_cast<Greeting*>(window + greetingAt(call, laneIndex, sender));
}

// The offset in a window of a record of `step` in this lane's ring for a team.
inline uint64_t recordAt(const Rings& rings, const Ring& ring, int team, uint32_t step, uint32_t term = 0) {
  const uint32_t index = (step - ring.byDepth.divide(step) * ring.depth) * ring.recordsPerStep + term;
  return rings.offset + (team * NBLOCKS + hw::block()) * rings.laneBytes + index * ring.recordBytes;
}

inline void failCall(const PipeCall& call, IncidentKind kind, int peer, int64_t found = 0, int64_t limit = 0) {
  failGroup(call.peers, {kind, lane().operation, peer, hw::block(), lane().call, found, limit});
}

// A running teammate consumes all that has been produced and produces beyond what has been consumed, so it never has
// the lowest flag. Of other ranks a lane knows only whether they have begun, and whether its own links are done.
inline int64_t progressOf(const PipeCall& call, int laneIndex, int seat) {
  if (isTeammate(call.peers, seat)) {
    const int64_t produced = progressOf(call, kProduced, laneIndex, seat);
    const int64_t consumed = progressOf(call, kConsumed, laneIndex, seat);
    return greater(lesser(2 * produced, 2 * consumed + 1), kAbsent);
  }
  const Greeting* greeting = greetingIn(call.peers.localWindow, call, seat, laneIndex);
  if (progressIn(lane().call, hw::loadFlag(&greeting->flag)) < 0) return kAbsent;
  const bool owes = relaysFor(call.peers, seat) && hw::observe(&lane().links[teamOf(seat)].closed) == 0;
  return 2 * int64_t{kFinished} - (owes ? 2 : 1);
}

inline LANEWAY_APART void reportTimeout(const PipeCall& call) {
  if (hasFailed(call.peers)) return;  // saves the search
  failCall(call, IncidentKind::kTimeout,
           suspect(call.peers, [&](int seat, int laneIndex) { return progressOf(call, laneIndex, seat); }));
}

// Returns false if the group has failed.
template <bool kHeeds = true, class Ready>
bool awaitPeers(const PipeCall& call, Ready ready) {
  if (await<kHeeds>(call.peers, ready)) return true;
  reportTimeout(call);
  return false;
}

// One copy of this loop serves every wait of the workers. They have no registers to spare for the notices, and the
// listener outlasts them.
inline LANEWAY_APART bool pollWord(const PipeCall& call, const uint32_t* word, uint32_t least) {
  return awaitPeers<false>(call, [&] { return hw::observe(word) >= least; });
}

// Waits until a word of `lane()` has reached `least`.
inline bool awaitWord(const PipeCall& call, const uint32_t* word, uint32_t least) {
  return hw::observe(word) >= least || pollWord(call, word, least);
}

// Collective over a warp, once its block has synchronized. True in the last block of the kernel to get here.
inline bool finishesLast(const Peers& peers) {
  uint32_t* finished = &peers.state->finishedLanes[lane().operation == Operation::kCombine ? 1 : 0];
  return hw::ballot(leadsWarp() && isLastOf(NBLOCKS, finished)) != 0;
}

}  // namespace laneway::ht
