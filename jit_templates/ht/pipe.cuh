// The flow control of dispatch and combine: in each lane, producers fill a ring and consumers on any rank empty it.
//
// Every worker announces, in shared memory, the first step that it has not finished (ring.cuh). A herald for each side
// posts the least of these to the same lane of every teammate, and a listener repeats their flags in shared memory
// (heralds.cuh). Across teams a rank has a ring for each home on its rail, and a gateway sends to the other teams
// (gateway.cuh). This file has what those warps share, and their waits for it.
//
// It cannot deadlock: whoever holds the oldest unfinished step of a lane depends only on older steps, or on the
// producers of the same step. The first steps, which share a flag, depend on no consumer.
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
struct ChannelState {
  uint32_t landed;    // steps that have come from there
  uint32_t credited;  // chunks of them that are free again
  uint32_t freed;     // steps of this rank's that the other end is done with
  uint32_t closed;
  bool greeted;
};

struct PipeState {
  Offer offers[spec::kTeamSize];
  char* windows[spec::kTeamSize];
  uint64_t loaded[kMaxWarps];
  uint32_t positions[kMaxWarps];
  uint32_t heard[2][spec::kRanks];  // [side]: the steps that each seat has finished
  ChannelState channels[kTeams];
  uint32_t relayed[kAcrossTeams ? spec::kRanks : 1];  // [team][place]: the landed steps that a teammate knows of
  int32_t claimedBundles;                             // see walk.cuh
  Run round;                                          // the lane's tokens, or by experts those that are staged
  int32_t roundJobs;
  uint32_t call;
  uint32_t signature;
  uint32_t greeted;     // by every rank, which makes `offers`, `direct` and `byExperts` valid if this rank offers them
  uint32_t entered;     // every teammate has left the rings of the last call
  Operation operation;  // for reports
  bool direct;
  bool byExperts;
  uint32_t failedAtEntry;
};
inline PipeState& pipe() { return Lane::state<PipeState>(); }

inline Copy warpsCopy() { return Copy(&pipe().loaded[Lane::warp()]); }

// From this rank to the memory of a teammate.
inline Hop hopTo(const Peers& peers, int place) {
  return hopBetween(pipe().windows[ownPlace(peers)], pipe().windows[place]);
}

inline uint64_t* flagIn(char* window, const PipeLayout& layout, Side side, int laneIndex, int seat) {
  const uint64_t flags = side == kProduced ? layout.produced : layout.consumed;
  return reinterpret_cast<uint64_t*>(window + flags) + laneIndex * spec::kRanks + seat;
}

inline int64_t progressOf(const PipeCall& call, Side side, int laneIndex, int seat) {
  return progressIn(pipe().call, hw::loadFlag(flagIn(call.peers.localWindow, call.layout, side, laneIndex, seat)));
}

// The offset in a window of a lane's greeting from a seat; see greeting.cuh.
inline uint64_t greetingAt(const PipeCall& call, int laneIndex, int sender) {
  return call.layout.greetings + sizeof(Greeting) * ((laneIndex * 2 + pipe().call % 2) * spec::kRanks + sender);
}
inline Greeting* greetingIn(char* window, const PipeCall& call, int sender, int laneIndex = Lane::number()) {
  return reinterpret_cast<Greeting*>(window + greetingAt(call, laneIndex, sender));
}

inline void failCall(const PipeCall& call, IncidentKind kind, int peer, int64_t found = 0, int64_t limit = 0) {
  failGroup(call.peers, {kind, pipe().operation, peer, Lane::number(), pipe().call, found, limit});
}

// A running teammate consumes all that has been produced and produces beyond what has been consumed, so it never has
// the lowest flag. Of other ranks a lane knows only whether they have begun, and whether its own channels are done.
inline int64_t progressOf(const PipeCall& call, int laneIndex, int seat) {
  if (isTeammate(call.peers, seat)) {
    const int64_t produced = progressOf(call, kProduced, laneIndex, seat);
    const int64_t consumed = progressOf(call, kConsumed, laneIndex, seat);
    return greater(lesser(2 * produced, 2 * consumed + 1), kAbsent);
  }
  const Greeting* greeting = greetingIn(call.peers.localWindow, call, seat, laneIndex);
  if (progressIn(pipe().call, hw::loadFlag(&greeting->flag)) < 0) return kAbsent;
  const bool owes = relaysFor(call.peers, seat) && hw::observe(&pipe().channels[teamOf(seat)].closed) == 0;
  return 2 * int64_t{kFinished} - (owes ? 2 : 1);
}

inline LANEWAY_APART void reportTimeout(const PipeCall& call) {
  if (hasFailed(call.peers)) return;  // saves the search
  LANEWAY_ROLLED
  for (int part = 0; pipe().operation == Operation::kCombine && part < call.signal.parts; ++part) {
    if (hw::loadSignal(call.signal.flags + part) != part) return failCall(call, IncidentKind::kNoSignal, -1, part);
  }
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

// Waits until a word of `pipe()` has reached `least`.
inline bool awaitWord(const PipeCall& call, const uint32_t* word, uint32_t least) {
  return hw::observe(word) >= least || pollWord(call, word, least);
}

// The low bits of a greeting's flag say what it offers, and the rest are the signature.
constexpr uint32_t kOffersWindow = 1;
constexpr uint32_t kOffersByExperts = 2;
constexpr int kOfferBits = 2;
constexpr uint32_t signatureOf(uint32_t call, uint32_t update) { return (call + update * 0x9E3779B1) << kOfferBits; }

// For one thread.
inline void checkEntry(const PipeCall& call, Operation operation) {
  const RowMap& map = call.map;
  const RowMapHeader header = *map.header;
  const int32_t batch = map.batches[ownSeat(call.peers)];
  const bool healthy = beginCountedCall(call.peers, operation, call.layout.calls, pipe().call);
  // Handle memory is the caller's, and may hold anything.
  const bool prepared = header.stamp == map.stamp && batch == call.tokens;
  const int32_t received = lesser(header.totalRows, map.capacity);
  pipe().signature = signatureOf(call.signature, header.update);
  pipe().operation = operation;
  pipe().greeted = pipe().entered = 0;
  pipe().claimedBundles = 0;
  pipe().direct = pipe().byExperts = false;
  pipe().failedAtEntry = healthy && prepared && received <= call.rows ? 0 : 1;
  if (!prepared) {
    failCall(call, IncidentKind::kUnprepared, -1, call.tokens, header.stamp == map.stamp ? batch : -1);
  } else if (received > call.rows) {
    failCall(call, IncidentKind::kShortTensor, -1, call.rows, received);
  }
}

// Collective over the lane. If `pipe().failedAtEntry` after it, nothing may trust the row map.
inline void openPipe(const PipeCall& call, Operation operation) {
  Lane::deal(spec::kRanks, [&](int seat) {
    if (seat < spec::kTeamSize) pipe().windows[seat] = hw::peerWindow(call.peers, seat);
    pipe().heard[kProduced][seat] = pipe().heard[kConsumed][seat] = 0;
    if constexpr (kAcrossTeams) {
      pipe().relayed[seat] = 0;
      if (seat < kTeams) pipe().channels[seat] = {};
    }
  });
  if (leadsWarp()) pipe().positions[Lane::warp()] = 0;
  if (call.crew.roleOf(Lane::warp()) == Role::kListener && leadsWarp()) checkEntry(call, operation);
  Lane::sync();
}

// The rest is collective over a warp, once its lane has synchronized after its work.

// Whether every worker has finished.
inline bool hasCompleted(const PipeCall& call) {
  bool finished = pipe().greeted != 0;
  warpFor(call.crew.workers(), [&](int worker) { finished = finished && pipe().positions[worker] == kFinished; });
  return warpAll(finished);
}

// True in the last lane of the kernel to get here.
inline bool finishesLast(uint32_t* finished) { return hw::ballot(leadsWarp() && Lane::finishesLast(finished)) != 0; }

}  // namespace laneway::ht
