// A home orders its own tokens, and sends each rank with experts the result for this lane's share. Every lane counts
// the whole batch, so no lane depends on another.
//
// An expert has room for a full batch from each home. A batch that repeats it in its tokens' columns may exceed that,
// and the expert is then crowded: each token has one row there, which all its columns that name the expert share. In
// the packed layout any repeat crowds an expert.
#pragma once

#include "jit_templates/group/replicas.cuh"
#include "jit_templates/ll/picks.cuh"

namespace laneway::ll {

inline bool hasTable(const DispatchCall& call) { return spec::kTables && call.table.experts != nullptr; }

// Collective over the lane.
inline LANEWAY_APART void reportBadIds(const DispatchCall& call) {
  Lane::deal(call.tokens * call.map.topk, [&](int index) {
    if (const int64_t id = call.ids[index]; id >= call.placement.experts)
      failCall(call, IncidentKind::kBadExpert, -1, id, call.placement.experts);
  });
  Lane::sync();
}

class BatchOrder {
 public:
  // Collective over the lane, which must synchronize before the next step.
  explicit BatchOrder(const DispatchCall& call)
      : call_(call),
        share_(shareOf(call.tokens)),
        totals_(scratch(call)),
        earlier_(totals_ + keyCount(call)),
        replicas_(call.table, call.placement, crowdedExperts() + 1) {
    Lane::deal(2 * keyCount(call) + spec::kRanks + 1, [&](int index) { totals_[index] = 0; });
  }

  const Share& share() const { return share_; }

  // Collective over the lane. A bad table fails the call.
  void readTable() const {
    if (!hasTable(call_)) return;
    replicas_.read(
        isActive, [&](int64_t found) { failCall(call_, IncidentKind::kBadTable, -1, found, call_.placement.experts); });
  }

  // Collective over the lane, which must synchronize before `settle`. It does not need the call's number.
  void count() {
    const int end = call_.tokens * call_.map.topk;
    LANEWAY_ROLLED
    for (int first = turnFrom(kWarps - 3) * stride(); first < end; first += kWarps * stride()) {
      const Pick pick = pickAt(first, lesser(first + stride(), end), !call_.map.expertMajor || call_.map.packed);
      const int key = keyOf(pick);
      const bool repeats = call_.map.packed && !isFirstOfToken(first, key, [](int slot) { return slot; });
      if (key < 0) continue;
      if (call_.map.packed && pick.leads != 0) hw::add(&visitors()[call_.placement.rankOf(pick.slot)], 1);
      if (first + hw::thread() < share_.first * call_.map.topk) hw::add(&earlier_[key], 1);
      if (hw::add(&totals_[key], 1) != call_.map.maxTokens && !repeats) continue;
      hw::setBits(reinterpret_cast<uint32_t*>(&totals_[key]), kCrowded);
      hw::add(crowdedExperts(), 1);
    }
    nextPick_ = weighedPickAt(share_.first * call_.map.topk + turnFrom(kWarps - 2) * stride());
  }

  // Collective over the lane. Returns false if the call has failed, which an id beyond the experts makes it.
  bool settle() const {
    if (isSpoiled()) {
      reportBadIds(call_);
      return false;
    }
    if (*crowdedExperts() != 0) uncountSharers();
    return true;
  }

  // Collective over the lane. The warps load and store side by side, and take turns only to number their picks.
  void sendPicks() const {
    if (isTagged(call_.tokens) && share_.index() != 0) return;
    const int begin = share_.first * call_.map.topk;
    const int end = shareEnd();
    LANEWAY_ROLLED
    for (int round = begin; round < end; round += kWarps * stride()) {
      const int first = round + turnFrom(kWarps - 2) * stride();
      const int index = first + hw::thread();
      const bool real = index < lesser(first + stride(), end);
      Pick pick = round == begin ? nextPick_ : weighedPickAt(first);
      int shared = -1;
      if (real && *crowdedExperts() != 0) {
        shared = sharedColumn(index);
        pick.weight = shared < 0 ? mergedWeightOf(index) : kSharesRow;
      }
      LANEWAY_ROLLED
      for (int turn = round; turn < lesser(round + kWarps * stride(), end); turn += stride()) {
        if (turn != begin) Lane::sync();
        if (turn == first) pick.earlier = countEarlier(shared < 0 ? keyOf(pick) : -1);
      }
      if (first < end && isTagged(call_.tokens)) paceTagged();
      if (real) sendPick(index, pick, shared);
    }
  }

  // Collective over one warp.
  void sendCounts() const {
    const int self = call_.peers.rank;
    const int words = countWords(call_);
    // The receiving half may be another kernel, and compares the others' digests with this rank's own.
    if (spec::kTables && leadsWarp()) hw::storePeer(countsIn(call_, regionOn(call_, self, self)) + words - 1, digest());
    hw::syncWarp();
    if (!isTagged(call_.tokens)) {
      return warpFor(spec::kRanks * words, [&](int index) {
        const int rank = index / words;
        if (isActive(rank) && isNear(call_, rank))
          hw::storePeer(countsIn(call_, regionOn(call_, rank, self)) + index % words, countFor(rank, index % words));
      });
    }
    paceTagged();
    LANEWAY_ROLLED
    for (int rank = Lane::number(); call_.tokens != 0 && rank < spec::kRanks; rank += Lane::kCount) {
      warpFor(call_.placement.hasExperts(rank) ? words : 0, [&](int word) {
        postNumber(taggedRegionOn(call_, rank, self), word, static_cast<uint32_t>(countFor(rank, word)));
      });
    }
  }

  // Collective over the last lane to finish sending. Puts the whole batch's picks and counts to the other teams.
  void sendAcross() const {
    if (call_.tokens == 0) return;
    const Peers& peers = call_.peers;
    const int words = countWords(call_);
    auto* staged = reinterpret_cast<int32_t*>(exchange().inboxes[peers.rank] + outboxOffset(call_));
    Lane::deal(spec::kRanks * words, [&](int index) {
      hw::storePeer(staged + seatOf(peers, index / words) * words + index % words,
                    countFor(index / words, index % words));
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

  // Collective over the warp. Lists `targetOn(rank)` for each active rank that a token visits, and returns their
  // number. It needs no picks, and so no wait for the warp that makes them.
  template <class Target, class TargetOn>
  int listVisits(int token, Target* targets, TargetOn targetOn) const {
    const int end = (token + 1) * call_.map.topk;
    int listed = 0;
    LANEWAY_ROLLED
    for (int first = end - call_.map.topk; first < end; first += hw::kWarpWidth) {
      const Pick pick = pickAt(first, end, /*findLead=*/true);
      const int rank = call_.placement.rankOf(pick.slot);
      const bool visits = pick.leads != 0 && isActive(rank);
      const uint32_t leaders = hw::ballot(visits);
      if (visits) targets[listed + countBefore(leaders)] = targetOn(rank);
      listed += hw::countBits(leaders);
    }
    hw::syncWarp();
    return listed;
  }

 private:
  // A bit of a key's total, above any count.
  static constexpr int32_t kCrowded = 1 << 30;
  static_assert(kMaxLowLatencyTokens * kMaxTopk < kCrowded);

  int32_t* visitors() const { return earlier_ + keyCount(call_); }  // [rank]
  int32_t* crowdedExperts() const { return visitors() + spec::kRanks; }
  int32_t digest() const { return static_cast<int32_t>(replicas_.digest()); }
  int32_t countFor(int rank, int word) const {
    const int keys = keysPerRank(call_);
    if (word < keys) return totals_[rank * keys + word] & ~kCrowded;
    return !spec::kTables || (call_.map.packed && word == keys) ? visitors()[rank] : digest();
  }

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

  int shareEnd() const { return (share_.first + share_.tokens) * call_.map.topk; }

  // A packed row's weight may be any NaN but kSharesRow.
  uint32_t bitsOf(float weight) const {
    return lesser(hw::bitCast<uint32_t>(weight), call_.map.packed ? kSharesRow - 1 : kSharesRow);
  }
  // Collective over the warp. This thread's pick of those of the share from `first`, with its own weight.
  Pick weighedPickAt(int first) const {
    const int end = lesser(first + stride(), shareEnd());
    if (first >= end) return kNoPick;
    const bool weighs = first + hw::thread() < end && call_.inputWeights.data != nullptr;
    const float weight = weighs ? weightAt(call_.inputWeights, first + hw::thread()) : 0;
    Pick pick = pickAt(first, end, /*findLead=*/true);
    pick.weight = bitsOf(weight);
    return pick;
  }
  // With those of the columns that share its row.
  uint32_t mergedWeightOf(int index) const {
    if (call_.inputWeights.data == nullptr) return 0;
    float weight = weightAt(call_.inputWeights, index);
    LANEWAY_ROLLED
    for (int later = index + 1; later < (call_.byTopk.divide(index) + 1) * call_.map.topk; ++later) {
      if (call_.ids[later] == call_.ids[index]) weight += weightAt(call_.inputWeights, later);
    }
    return bitsOf(weight);
  }

  // The picks that a warp takes at a time: whole tokens if they fit, so that one vote finds the leads.
  int stride() const {
    const int tokens = call_.byTopk.divide(hw::kWarpWidth);
    return tokens == 0 ? hw::kWarpWidth : tokens * call_.map.topk;
  }

  // Collective over the warp, whose columns start at `first`. Whether no earlier column of this thread's token has a
  // slot of the same kind. It is true without a slot.
  template <class KindOf>
  bool isFirstOfToken(int first, int slot, KindOf kindOf) const {
    const int token = call_.byTopk.divide(first + hw::thread());
    const int kind = kindOf(greater(slot, 0));
    bool leads = countBefore(hw::match(slot < 0 ? -1 : token * kMaxSlots + kind)) == 0;
    LANEWAY_ROLLED
    for (int earlier = token * call_.map.topk; leads && slot >= 0 && earlier < first; ++earlier) {
      const int other = slotAt(earlier);
      leads = other < 0 || kindOf(other) != kind;
    }
    return leads || slot < 0;
  }

  // Collective over the warp. This thread's pick of those from `first` up to `end`, or one of no expert.
  Pick pickAt(int first, int end, bool findLead) const {
    const int index = first + hw::thread();
    const int64_t id = index < end ? call_.ids[index] : -1;
    const int slot = slotOf(id, index);
    if (id >= call_.placement.experts) spoil();
    const bool leads = !findLead || isFirstOfToken(first, slot, [&](int any) { return call_.placement.rankOf(any); });
    return slot < 0 ? kNoPick : Pick{static_cast<uint64_t>(slot), leads ? 1U : 0U, 0, 0};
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

  void sendPick(int index, const Pick& pick, int shared) const {
    const int self = call_.peers.rank;
    const auto bits = hw::bitCast<uint64_t>(pick);
    if (isTagged(call_.tokens)) {
      const hw::Vector head = headWith(bits);
      const uint64_t offset = taggedRegionAt(call_, self) + call_.tagged.picks + Place::headAt(index);
      for (int rank = 0; rank < spec::kRanks; ++rank) {
        if (call_.placement.hasExperts(rank))
          hw::postWhole(reinterpret_cast<hw::Vector*>(exchange().controls[rank] + offset), head);
      }
    } else {
      const uint64_t offset = regionOffset(call_, self) + picksOffset(call_, share_, share_.first) +
                              sizeof(Pick) * (index - share_.first * call_.map.topk);
      for (int rank = 0; rank < spec::kRanks; ++rank) {
        if (rank == self || (call_.placement.hasExperts(rank) && isActive(rank) && isNear(call_, rank)))
          hw::storePeer(reinterpret_cast<uint64_t*>(exchange().inboxes[rank] + offset), bits);
      }
    }
    if (share_.index() != 0) return;
    const int rank = keyOf(pick) < 0 ? -1 : call_.placement.rankOf(pick.slot);
    const int maker = rank >= 0 && isActive(rank) ? rank : -1;
    call_.map.makers[index] = sealed(call_.map, exchange().call, shared < 0 ? maker : spec::kRanks + shared);
  }

  const DispatchCall& call_;
  Share share_;
  int32_t* totals_;   // [key]
  int32_t* earlier_;  // [key]: picks before the next one of this share
  Replicas replicas_;
  Pick nextPick_ = kNoPick;  // this thread's first of the share
};

}  // namespace laneway::ll
