// A home orders its own tokens, and sends each rank with experts the result for this lane's chunk.
//
// Rows are counted under keys: an expert in the expert-major layout, and a rank in the rank-major one. Every lane
// counts the whole batch, so no lane depends on another.
#pragma once

#include "jit_templates/ll/jobs.cuh"

namespace laneway::ll {

// One column of one token.
struct Pick {
  uint64_t expert : 15;     // or kNoExpert
  uint64_t leads : 1;       // no earlier column names the expert's rank
  uint64_t rankPlace : 16;  // rank-major: earlier tokens that visit that rank
  uint64_t value : 32;      // rank-major: the weight; expert-major: earlier picks of the expert
};
constexpr int kNoExpert = 0x7FFF;
static_assert(sizeof(Pick) == sizeof(uint64_t) && kMaxExperts < kNoExpert && kMaxTokens <= 1 << 16);

inline int rankOf(const DispatchCall& call, int expert) {
  return call.attentionRanks + call.byLocalExperts.divide(expert);
}
inline int keysPerRank(const DispatchCall& call) { return call.map.expertMajor ? call.localExperts : 1; }
inline int keyCount(const DispatchCall& call) { return spec::kRanks * keysPerRank(call); }

// Shared memory for two numbers a key.
inline int32_t* scratch(const DispatchCall& call) {
  return reinterpret_cast<int32_t*>(hw::sharedMemory() + listsEnd(spec::kRanks, call.map.topk));
}

// A teammate's region has a receiver's counts for each lane. One from another team has them once, for each place.
inline int32_t* countsIn(const DispatchCall& call, char* region, bool near = true) {
  return reinterpret_cast<int32_t*>(region) + (near ? hw::block() : ownPlace(call.common.peers)) * keysPerRank(call);
}
// The offset in a region of a token's picks. Lanes that share a token each have their own copy.
inline uint64_t picksOffset(const DispatchCall& call, const Chunk& chunk, int token) {
  return call.picks + sizeof(Pick) * (chunk.shareBits != 0 ? hw::block() : token) * call.map.topk;
}
inline Pick loadPick(const char* picks, int column) {
  return hw::bitCast<Pick>(hw::loadPeer(reinterpret_cast<const uint64_t*>(picks) + column));
}

class BatchOrder {
 public:
  // Collective over the block, which must synchronize before `count`.
  BatchOrder(const DispatchCall& call, const Exchange& exchange)
      : call_(call),
        exchange_(exchange),
        chunk_(chunkOf(call.tokens)),
        experts_((spec::kRanks - call.attentionRanks) * call.localExperts),
        totals_(scratch(call)),
        places_(totals_ + keyCount(call)) {
    blockFor(kWarps, 2 * keyCount(call), [&](int index) { totals_[index] = 0; });
  }

  // Collective over the block.
  void count() const {
    blockFor(kWarps, call_.tokens * call_.map.topk, [&](int index) {
      const int key = keyOf(pickAt(index, !call_.map.expertMajor));
      if (key < 0) return;
      hw::add(&totals_[key], 1);
      if (index < chunk_.first * call_.map.topk) hw::add(&places_[key], 1);
    });
    hw::syncBlock();
  }

  // Collective over one warp.
  void sendPicks() const {
    const int end = (chunk_.first + chunk_.tokens) * call_.map.topk;
    LANEWAY_ROLLED
    for (int first = chunk_.first * call_.map.topk; first < end; first += hw::kWarpWidth) {
      const int index = first + hw::thread();
      const Pick pick = index < end ? pickAt(index, true) : Pick{kNoExpert, 0, 0, 0};
      const int key = keyOf(pick);
      const uint32_t alike = hw::match(key);
      const int32_t place = key < 0 ? 0 : places_[key] + placeAmong(alike);
      hw::syncWarp();
      if (key >= 0 && placeAmong(alike) == 0) places_[key] = place + hw::countBits(alike);
      if (index < end) sendPick(index, pick, place);
    }
  }

  // Collective over one warp.
  void sendCounts() const {
    warpFor(keyCount(call_), [&](int key) {
      const int rank = key / keysPerRank(call_);
      if (!Exchange::active(rank) || !exchange_.near(rank)) return;
      int32_t* counts = countsIn(call_, exchange_.region(rank, call_.common.peers.rank));
      hw::storePeer(counts + key % keysPerRank(call_), lesser(totals_[key], call_.map.maxTokens));
    });
  }

  // Collective over the last block to finish sending. Puts the whole batch's picks and counts to the other teams.
  void sendAcross() const {
    if (call_.tokens == 0) return;
    const Peers& peers = call_.common.peers;
    const int keys = keysPerRank(call_);
    auto* staged = reinterpret_cast<int32_t*>(Exchange::inbox(peers.rank) + exchange_.outboxOffset());
    blockFor(kWarps, keyCount(call_), [&](int key) {
      hw::storePeer(staged + seatOf(peers, key / keys) * keys + key % keys, lesser(totals_[key], call_.map.maxTokens));
    });
    hw::syncBlock();
    blockFor(kWarps, spec::kRanks, [&](int rank) {
      if (!Exchange::active(rank) || !exchange_.linked(rank)) return;
      if (!call_.common.relayed && rank < call_.attentionRanks) return;
      const Post post = exchange_.postTo(rank);
      const uint64_t region = exchange_.regionOffset(peers.rank);
      post.put(region + call_.picks, region + call_.picks, sizeof(Pick) * call_.tokens * call_.map.topk);
      const int seat = seatOf(peers, rank);
      const int first = call_.common.relayed ? seatAt(teamOf(seat), 0) : seat;
      const uint32_t bytes = sizeof(int32_t) * keys;
      post.put(region + placeOf(first) * bytes, exchange_.outboxOffset() + first * bytes,
               call_.common.relayed ? spec::kTeamSize * bytes : bytes);
    });
  }

 private:
  int64_t idAt(int index) const {
    return call_.wideIds ? static_cast<const int64_t*>(call_.ids)[index]
                         : static_cast<const int32_t*>(call_.ids)[index];
  }

  // Whether no id from `first` up to `index` is on the rank whose experts begin at `rankStart`.
  template <class Id>
  bool leads(const Id* ids, int first, int index, int rankStart) const {
    constexpr int kAtOnce = 8;
    bool found = false;
    LANEWAY_ROLLED
    for (; first < index; first += kAtOnce) {
      LANEWAY_UNROLL
      for (int next = 0; next < kAtOnce; ++next) {
        const Id id = ids[lesser(first + next, index - 1)];
        found |= id >= rankStart && id < rankStart + call_.localExperts;
      }
    }
    return !found;
  }

  Pick pickAt(int index, bool findLead) const {
    const int64_t id = idAt(index);
    if (id < 0 || id >= experts_) return {kNoExpert, 0, 0, 0};
    const int rankStart = call_.byLocalExperts.divide(static_cast<uint32_t>(id)) * call_.localExperts;
    const int first = findLead ? call_.byTopk.divide(index) * call_.map.topk : index;
    const bool alone = call_.wideIds ? leads(static_cast<const int64_t*>(call_.ids), first, index, rankStart)
                                     : leads(static_cast<const int32_t*>(call_.ids), first, index, rankStart);
    return {static_cast<uint64_t>(id), alone ? 1U : 0U, 0, 0};
  }

  int keyOf(const Pick& pick) const {
    if (pick.expert == kNoExpert) return -1;
    if (call_.map.expertMajor) return pick.expert;
    return pick.leads != 0 ? rankOf(call_, pick.expert) : -1;
  }

  void sendPick(int index, Pick pick, int32_t place) const {
    const Peers& peers = call_.common.peers;
    // An expert has room for a full batch from each home, which only repeats can exceed.
    const bool beyond = place >= call_.map.maxTokens;
    if (beyond || idAt(index) >= experts_) {
      report(peers, {beyond ? IncidentKind::kRepeats : IncidentKind::kBadExpert, Operation::kDispatch, -1, hw::block(),
                     Exchange::call(), idAt(index), beyond ? call_.map.maxTokens : experts_});
    }
    const int maker = keyOf(pick) < 0 || beyond ? -1 : rankOf(call_, pick.expert);
    if (chunk_.share() == 0)
      call_.map.makers[index] = static_cast<int16_t>(maker >= 0 && Exchange::active(maker) ? maker : -1);
    if (call_.map.expertMajor) {
      pick.value = beyond ? kNoPlace : place;
    } else {
      pick.rankPlace = place;
      pick.value = hw::bitCast<uint32_t>(weightAt(call_.inputWeights, index));
    }
    const uint64_t offset = exchange_.regionOffset(peers.rank) + picksOffset(call_, chunk_, chunk_.first) +
                            sizeof(Pick) * (index - chunk_.first * call_.map.topk);
    for (int rank = 0; rank < spec::kRanks; ++rank) {
      if (rank != peers.rank && (rank < call_.attentionRanks || !Exchange::active(rank) || !exchange_.near(rank)))
        continue;
      hw::storePeer(reinterpret_cast<uint64_t*>(Exchange::inbox(rank) + offset), hw::bitCast<uint64_t>(pick));
    }
  }

  static constexpr uint32_t kNoPlace = ~0U;

  const DispatchCall& call_;
  const Exchange& exchange_;
  Chunk chunk_;
  int experts_;
  int32_t* totals_;  // [key]
  int32_t* places_;  // [key]: picks before the next one of this chunk
};

}  // namespace laneway::ll
