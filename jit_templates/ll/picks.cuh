// What a home tells the ranks with experts about its batch: a pick for each column of each token, and counts.
//
// Rows are counted under keys: a slot in the expert-major layouts, and a rank in the rank-major one.
#pragma once

#include "jit_templates/ll/jobs.cuh"

namespace laneway::ll {

// One column of one token.
struct Pick {
  uint64_t slot : 15;     // or kNoSlot
  uint64_t leads : 1;     // no earlier column names the slot's rank
  uint64_t earlier : 16;  // the home's rows before it under its key
  uint64_t weight : 32;   // or, in the expert-major layouts, kSharesRow
};
constexpr int kNoSlot = 0x7FFF;
constexpr Pick kNoPick{kNoSlot, 0, 0, 0};
// The column has no row of its own, and takes that of an earlier one with the same expert.
constexpr uint32_t kSharesRow = 0xFFFFFFFF;
static_assert(sizeof(Pick) == sizeof(uint64_t) && kMaxSlots < kNoSlot && kMaxLowLatencyTokens <= 1 << 16);

inline int keysPerRank(const DispatchCall& call) { return call.map.expertMajor ? call.placement.localExperts : 1; }
inline int keyCount(const DispatchCall& call) { return spec::kRanks * keysPerRank(call); }
inline int countWords(const DispatchCall& call) {
  return countWords(keysPerRank(call), call.map.packed, spec::kTables);
}

// Shared memory for two numbers a key, one for each rank and one more, and then for the replicas.
inline int32_t* scratch(const DispatchCall& call) {
  return reinterpret_cast<int32_t*>(Lane::room() + listsBytes(call.map.topk));
}

// A teammate's region has a receiver's counts for each lane. One from another team has them once, for each place.
inline int32_t* countsIn(const DispatchCall& call, char* region, bool near = true) {
  return reinterpret_cast<int32_t*>(region) + (near ? Lane::number() : ownPlace(call.peers)) * countWords(call);
}
// The offset in a region of a token's picks. Lanes that share a token each have their own copy.
inline uint64_t picksOffset(const DispatchCall& call, const Share& share, int token) {
  return call.picks + sizeof(Pick) * (share.shareBits != 0 ? Lane::number() : token) * call.map.topk;
}
inline Pick loadPick(const char* picks, int column) {
  return hw::bitCast<Pick>(hw::loadPeer(reinterpret_cast<const uint64_t*>(picks) + column));
}

// With tags, all lanes read one copy of the counts and the picks.
inline uint64_t taggedRegionAt(const DispatchCall& call, int home) {
  return tagBankAt(call) + home * call.tagged.bytes;
}
inline char* taggedRegionOn(const DispatchCall& call, int rank, int home) {
  return exchange().controls[rank] + taggedRegionAt(call, home);
}
inline uint64_t taggedRecordAt(const DispatchCall& call, int home, int token) {
  return taggedRegionAt(call, home) + call.tagged.records + token * call.tagged.recordBytes;
}

// Both wait if the home's batch has tags, and give nothing if the group then fails.
inline int32_t countFrom(const DispatchCall& call, int home, int word) {
  const int32_t batch = exchange().batches[home];
  if (batch <= 0) return 0;
  if (isTagged(batch))
    return static_cast<int32_t>(takeNumber(call, home, taggedRegionOn(call, call.peers.rank, home), word, 0));
  return hw::loadPeer(countsIn(call, regionFrom(call, home), isNear(call, home)) + word);
}
template <bool kTagged>
Pick pickFrom(const DispatchCall& call, int home, const Share& share, int token, int column) {
  if constexpr (!kTagged) return loadPick(regionFrom(call, home) + picksOffset(call, share, token), column);
  return hw::bitCast<Pick>(takeNumber(call, home, taggedRegionOn(call, call.peers.rank, home) + call.tagged.picks,
                                      token * call.map.topk + column, hw::bitCast<uint64_t>(kNoPick)));
}

}  // namespace laneway::ll
