// A home orders its own tokens, and sends each rank with experts the result for this lane's share.
//
// Rows are counted under keys: a slot in the expert-major layout, and a rank in the rank-major one. Every lane
// counts the whole batch, so no lane depends on another.
//
// An expert has room for a full batch from each home. A batch that repeats it in its tokens' columns may exceed that,
// and the expert is then crowded: each token has one row there, which all its columns that name the expert share.
#pragma once

#include "jit_templates/group/replicas.cuh"
#include "jit_templates/ll/jobs.cuh"

namespace laneway::ll {

// One column of one token.
struct Pick {
  uint64_t slot : 15;           // or kNoSlot
  uint64_t leads : 1;           // no earlier column names the expert's rank
  uint64_t earlierOfRank : 16;  // rank-major: earlier tokens that visit that rank
  uint64_t value : 32;  // rank-major: the weight; expert-major: earlier rows of the expert, or ~(column of the row that
                        // it shares)
};
constexpr int kNoSlot = 0x7FFF;
static_assert(sizeof(Pick) == sizeof(uint64_t) && kMaxSlots < kNoSlot && kMaxLowLatencyTokens <= 1 << 16);

inline int keysPerRank(const DispatchCall& call) { return call.map.expertMajor ? call.placement.localExperts : 1; }
inline int keyCount(const DispatchCall& call) { return spec::kRanks * keysPerRank(call); }

inline int countWords(const DispatchCall& call) { return countWords(keysPerRank(call), spec::kTables); }
inline bool hasTable(const DispatchCall& call) { return spec::kTables && call.table.experts != nullptr; }

// Shared memory for two numbers a key and one more, and then for the replicas.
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

class BatchOrder {
 public:
  // Collective over the lane, which must synchronize before `count`.
  explicit BatchOrder(const DispatchCall& call)
      : call_(call),
        share_(shareOf(call.tokens)),
        totals_(scratch(call)),
        earlier_(totals_ + keyCount(call)),
        replicas_(call.table, call.placement, crowdedExperts() + 1) {
    Lane::deal(2 * keyCount(call) + 1, [&](int index) { totals_[index] = 0; });
  }

  // Collective over the lane. An id beyond the experts fails the call, and so does a bad table.
  void count() const {
    if (hasTable(call_)) {
      replicas_.read(isActive, [&](int64_t found) {
        failCall(call_, IncidentKind::kBadTable, -1, found, call_.placement.experts);
      });
    }
    const int end = call_.tokens * call_.map.topk;
    LANEWAY_ROLLED
    for (int first = Lane::warp() * stride(); first < end; first += kWarps * stride()) {
      const int key = keyOf(pickAt(first, lesser(first + stride(), end), !call_.map.expertMajor));
      if (key < 0) continue;
      if (first + hw::thread() < share_.first * call_.map.topk) hw::add(&earlier_[key], 1);
      if (hw::add(&totals_[key], 1) != call_.map.maxTokens) continue;
      hw::add(&totals_[key], kCrowded);
      hw::add(crowdedExperts(), 1);
    }
    Lane::sync();
    if (*crowdedExperts() != 0) uncountSharers();
  }

  // Collective over the lane. The warps load and store side by side, and take turns only to number their picks. The
  // last warp goes first, since the first ones have tiles to send.
  void sendPicks() const {
    const int begin = share_.first * call_.map.topk;
    const int end = begin + share_.tokens * call_.map.topk;
    LANEWAY_ROLLED
    for (int round = begin; round < end; round += kWarps * stride()) {
      const int first = round + (kWarps - 1 - Lane::warp()) * stride();
      const int stop = lesser(first + stride(), end);
      const Pick pick = first < end ? pickAt(first, stop, /*findLead=*/true) : Pick{};
      const int shared =
          *crowdedExperts() != 0 && first + hw::thread() < stop ? sharedColumn(first + hw::thread()) : -1;
      int32_t earlier = 0;
      LANEWAY_ROLLED
      for (int turn = round; turn < lesser(round + kWarps * stride(), end); turn += stride()) {
        if (turn != begin) Lane::sync();
        if (turn == first) earlier = countEarlier(shared < 0 ? keyOf(pick) : -1);
      }
      if (first + hw::thread() < stop) sendPick(first + hw::thread(), pick, shared < 0 ? earlier : ~shared);
    }
  }

  // Collective over one warp.
  void sendCounts() const {
    warpFor(keyCount(call_), [&](int key) {
      const int rank = key / keysPerRank(call_);
      if (!isActive(rank) || !isNear(call_, rank)) return;
      int32_t* counts = countsIn(call_, regionOn(call_, rank, call_.peers.rank));
      hw::storePeer(counts + key % keysPerRank(call_), rowsUnder(key));
    });
    // The receiving half may be another kernel, and compares the others' with this rank's own.
    warpFor(spec::kTables ? spec::kRanks : 0, [&](int rank) {
      if (rank == call_.peers.rank || (isActive(rank) && isNear(call_, rank)))
        hw::storePeer(countsIn(call_, regionOn(call_, rank, call_.peers.rank)) + keysPerRank(call_), digest());
    });
  }

  // Collective over the last lane to finish sending. Puts the whole batch's picks and counts to the other teams.
  void sendAcross() const {
    if (call_.tokens == 0) return;
    const Peers& peers = call_.peers;
    const int keys = keysPerRank(call_);
    const int words = countWords(call_);
    auto* staged = reinterpret_cast<int32_t*>(exchange().inboxes[peers.rank] + outboxOffset(call_));
    Lane::deal(spec::kRanks * words, [&](int index) {
      const int rank = index / words;
      const int word = index % words;
      hw::storePeer(staged + seatOf(peers, rank) * words + word,
                    word < keys ? rowsUnder(rank * keys + word) : digest());
    });
    Lane::sync();
    Lane::deal(spec::kRanks, [&](int rank) {
      if (!isActive(rank) || !isLinked(call_, rank)) return;
      if (!call_.relayed && !call_.placement.hasExperts(rank)) return;
      const OpenBatch batch = batchTo(call_, rank);
      const uint64_t region = regionOffset(call_, peers.rank);
      const auto picksBytes = static_cast<uint32_t>(sizeof(Pick) * call_.tokens * call_.map.topk);
      batch.put(call_.inbox.window, {region + call_.picks, region + call_.picks, picksBytes});
      const int seat = seatOf(peers, rank);
      const int first = call_.relayed ? seatAt(teamOf(seat), 0) : seat;
      const uint32_t bytes = sizeof(int32_t) * words;
      batch.put(call_.inbox.window, {region + placeOf(first) * bytes, outboxOffset(call_) + first * bytes,
                                     call_.relayed ? spec::kTeamSize * bytes : bytes});
    });
  }

 private:
  // A bit of a key's total, above any count.
  static constexpr int32_t kCrowded = 1 << 30;
  static_assert(kMaxLowLatencyTokens * kMaxTopk < kCrowded);

  int32_t* crowdedExperts() const { return earlier_ + keyCount(call_); }
  int32_t rowsUnder(int key) const { return totals_[key] & ~kCrowded; }
  int32_t digest() const { return static_cast<int32_t>(replicas_.digest()); }

  // The slot that a column goes to, or -1.
  int slotOf(int64_t id, int index) const {
    if (!hasTable(call_)) return call_.placement.slotOf(id);
    return replicas_.slotFor(id, call_.peers.rank + call_.byTopk.divide(index));
  }
  int slotAt(int index) const { return slotOf(call_.ids[index], index); }

  // The earlier column whose row a pick shares, or -1.
  int sharedColumn(int index) const {
    const int64_t id = call_.ids[index];
    const int slot = slotOf(id, index);
    if (slot < 0 || (hw::peek(reinterpret_cast<uint32_t*>(&totals_[slot])) & kCrowded) == 0) return -1;
    const int first = call_.byTopk.divide(index) * call_.map.topk;
    LANEWAY_ROLLED
    for (int earlier = first; earlier < index; ++earlier) {
      if (call_.ids[earlier] == id) return earlier - first;
    }
    return -1;
  }

  void uncountSharers() const {
    Lane::deal(call_.tokens * call_.map.topk, [&](int index) {
      if (sharedColumn(index) < 0) return;
      hw::add(&totals_[slotAt(index)], -1);
      if (index < share_.first * call_.map.topk) hw::add(&earlier_[slotAt(index)], -1);
    });
    Lane::sync();
  }

  // The picks that a warp takes at a time: whole tokens if they fit, so that one vote finds the leads.
  int stride() const {
    const int tokens = call_.byTopk.divide(hw::kWarpWidth);
    return tokens == 0 ? hw::kWarpWidth : tokens * call_.map.topk;
  }

  // Collective over the warp. This thread's pick of those from `first` up to `end`, or one of no expert.
  Pick pickAt(int first, int end, bool findLead) const {
    const int index = first + hw::thread();
    const int64_t id = index < end ? call_.ids[index] : -1;
    const int slot = slotOf(id, index);
    const bool valid = slot >= 0;
    if (id >= call_.placement.experts) failCall(call_, IncidentKind::kBadExpert, -1, id, call_.placement.experts);
    bool leads = valid;
    if (findLead) {
      const int token = call_.byTopk.divide(index);
      const int rank = call_.placement.rankOf(valid ? slot : 0);
      leads &= countBefore(hw::match(valid ? token * spec::kRanks + rank : -1)) == 0;
      LANEWAY_ROLLED
      for (int earlier = token * call_.map.topk; leads && earlier < first; ++earlier)
        leads = !call_.placement.isOn(rank, slotAt(earlier));
    }
    return {static_cast<uint64_t>(valid ? slot : kNoSlot), leads ? 1U : 0U, 0, 0};
  }

  int keyOf(const Pick& pick) const {
    if (pick.slot == kNoSlot) return -1;
    if (call_.map.expertMajor) return pick.slot;
    return pick.leads != 0 ? call_.placement.rankOf(pick.slot) : -1;
  }

  // Collective over the warp. Returns how many earlier picks of the batch have this key.
  int32_t countEarlier(int key) const {
    const uint32_t alike = hw::match(key);
    const int32_t earlier = key < 0 ? 0 : earlier_[key] + countBefore(alike);
    hw::syncWarp();
    if (key >= 0 && countBefore(alike) == 0) earlier_[key] = earlier + hw::countBits(alike);
    return earlier;
  }

  void sendPick(int index, Pick pick, int32_t earlier) const {
    const Peers& peers = call_.peers;
    const int maker = keyOf(pick) < 0 ? -1 : call_.placement.rankOf(pick.slot);
    if (share_.index() == 0)
      call_.map.makers[index] = sealed(call_.map, exchange().call, maker >= 0 && isActive(maker) ? maker : -1);
    if (call_.map.expertMajor) {
      pick.value = static_cast<uint32_t>(earlier);
    } else {
      pick.earlierOfRank = earlier;
      pick.value = hw::bitCast<uint32_t>(weightAt(call_.inputWeights, index));
    }
    const uint64_t offset = regionOffset(call_, peers.rank) + picksOffset(call_, share_, share_.first) +
                            sizeof(Pick) * (index - share_.first * call_.map.topk);
    for (int rank = 0; rank < spec::kRanks; ++rank) {
      if (rank != peers.rank && (!call_.placement.hasExperts(rank) || !isActive(rank) || !isNear(call_, rank)))
        continue;
      hw::storePeer(reinterpret_cast<uint64_t*>(exchange().inboxes[rank] + offset), hw::bitCast<uint64_t>(pick));
    }
  }

  const DispatchCall& call_;
  Share share_;
  int32_t* totals_;   // [key]
  int32_t* earlier_;  // [key]: picks before the next one of this share
  Replicas replicas_;
};

}  // namespace laneway::ll
