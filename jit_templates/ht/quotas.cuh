// Routing under a table: turning a run's ids into slots, and the quotas that split an expert's rows for one batch.
//
// Every lane of every rank works out the same quotas from the same integers, so none are sent. An expert's tokens are
// numbered by home and then by token. Its first replica takes as many as its quota, and the next goes on from there.
#pragma once

#include "jit_templates/group/replicas.cuh"
#include "jit_templates/ht/loads.cuh"

namespace laneway::ht {

// All rows start at their first replicas. In each round every expert that could close a gap between its ranks bids for
// them, and one that wins them all pours its rows anew, like water. Winners share no rank, so they work side by side.
class Quotas {
 public:
  // `memory` is shared memory for `quotaWords`.
  Quotas(const Placement& placement, const Replicas& replicas, int32_t* memory)
      : totals(memory),
        earlier(totals + placement.experts),
        placement_(placement),
        replicas_(replicas),
        quotas_(earlier + placement.experts),
        loads_(quotas_ + placement.slots),
        bids_(reinterpret_cast<uint32_t*>(loads_ + spec::kRanks)) {}

  // Both are collective over the lane. It must synchronize between them, and have set the `totals`.
  void clear() const {
    Lane::deal(placement_.slots + 2 * spec::kRanks + 1, [&](int index) { quotas_[index] = 0; });
  }
  void level() const {
    Lane::deal(placement_.experts, [&](int expert) {
      const int slot = replicas_.first(expert);
      if (slot < 0) return;
      quotas_[slot] = totals[expert];
      hw::add(&loads_[placement_.rankOf(slot)], totals[expert]);
    });
    Lane::sync();
    LANEWAY_ROLLED
    for (uint32_t round = 1; round <= kQuotaRounds; ++round) {
      dealSplitExperts([&](int expert) { bid(expert, round); });
      Lane::sync();
      if (latestRound() != round) break;
      dealSplitExperts([&](int expert) {
        if (hasWon(expert, round)) pour(expert);
      });
      Lane::sync();
    }
  }

  // The slot of the token that has `ordinal` others of the run before it.
  int slotFor(int expert, int32_t ordinal) const {
    int slot = replicas_.first(expert);
    int32_t before = earlier[expert] + ordinal;
    LANEWAY_ROLLED
    for (; slot >= 0 && replicas_.next(slot) >= 0 && before >= quotas_[slot]; slot = replicas_.next(slot))
      before -= quotas_[slot];
    return slot;
  }

  int32_t* totals;   // [expert]
  int32_t* earlier;  // [expert]: its tokens before this lane's run

 private:
  // A bid has its round above the digits of its gap, and those above its expert. So it needs no clearing.
  static constexpr uint32_t kGapUnit = kMaxExperts;
  static constexpr uint32_t kRoundUnit = 64 * kGapUnit;

  template <class Visit>
  void dealSplitExperts(Visit visit) const {
    Lane::deal(placement_.experts, [&](int expert) {
      if (replicas_.areSeveral(expert)) visit(expert);
    });
  }
  uint32_t& latestRound() const { return bids_[spec::kRanks]; }

  void bid(int expert, uint32_t round) const {
    int32_t heaviest = 0;
    int32_t lightest = 0x7FFFFFFF;
    replicas_.forEach(expert, [&](int slot, int rank) {
      if (quotas_[slot] != 0) heaviest = greater(heaviest, loads_[rank]);
      lightest = lesser(lightest, loads_[rank]);
    });
    const int32_t gap = heaviest - lightest;
    if (gap <= 1 + heaviest / kNegligibleGap) return;
    const uint32_t own = round * kRoundUnit + hw::bitWidth(gap) * kGapUnit + expert;
    replicas_.forEach(expert, [&](int /*slot*/, int rank) { hw::raiseTo(&bids_[rank], own); });
    hw::exchange(&latestRound(), round);
  }

  bool hasWon(int expert, uint32_t round) const {
    bool won = true;
    replicas_.forEach(expert, [&](int /*slot*/, int rank) {
      won = won && bids_[rank] / kRoundUnit == round && bids_[rank] % kGapUnit == static_cast<uint32_t>(expert);
    });
    return won;
  }

  // The level falls until no rank that shares the rows is above it without them.
  void pour(int expert) const {
    int64_t level = 0x7FFFFFFF;
    int64_t volume = 0;
    int wet = 0;
    LANEWAY_ROLLED
    for (int before = -1; wet != before;) {
      before = wet;
      wet = 0;
      volume = totals[expert];
      replicas_.forEach(expert, [&](int slot, int rank) {
        const int32_t floor = loads_[rank] - quotas_[slot];
        wet += floor <= level ? 1 : 0;
        volume += floor <= level ? floor : 0;
      });
      if (wet != before) level = volume / wet;
    }
    auto left = static_cast<int32_t>(volume - level * wet);
    replicas_.forEach(expert, [&](int slot, int rank) {
      const int32_t floor = loads_[rank] - quotas_[slot];
      const int32_t quota = floor <= level ? static_cast<int32_t>(level) - floor + (left-- > 0 ? 1 : 0) : 0;
      quotas_[slot] = quota;
      loads_[rank] = floor + quota;
    });
  }

  const Placement& placement_;
  const Replicas& replicas_;
  int32_t* quotas_;  // [slot]
  int32_t* loads_;   // [rank]
  uint32_t* bids_;   // [rank]
};

inline bool splitsByBatch(const RouteCall& call) { return hasTable(call) && call.table.split == Split::kByBatch; }

// Deals the columns of a run over the lane, as `visit(token, index, id)`. Both numbers count from the batch's start.
template <class Visit>
void dealColumns(const RouteCall& call, Run run, Visit visit) {
  Lane::deal(run.tokens * call.map.topk, [&](int inRun) {
    const int index = run.first * call.map.topk + inRun;
    visit(call.byTopk.divide(index), index, call.ids[index]);
  });
}

// Collective over the lane. `placedIds` holds the ordinals until it gets the slots.
inline void splitByBatch(const RouteCall& call, const Replicas& replicas, int32_t* memory) {
  const Placement& placement = call.placement;
  const Run run = Lane::runOf(call.tokens);
  const Quotas quotas(placement, replicas, memory);
  const Loads loads(call, quotas.totals, quotas.earlier);
  const Ordinals ordinals(call, placement.experts,
                          reinterpret_cast<uint32_t*>(memory + quotaWords(placement, spec::kRanks)));
  const auto isSplit = [&](int64_t id) { return placement.isExpert(id) && replicas.areSeveral(static_cast<int>(id)); };
  quotas.clear();
  loads.begin();
  Lane::sync();
  ordinals.count(
      run,
      [&](int token, int index) {
        if (const int64_t id = call.ids[index]; placement.isExpert(id)) ordinals.mark(static_cast<int>(id), token);
      },
      [&](Run round) {
        dealColumns(call, round, [&](int token, int index, int64_t id) {
          if (isSplit(id))
            placedIds(call)[index] =
                static_cast<int32_t>(ordinals.earlierUnder(static_cast<int>(id), token - round.first));
        });
      });
  loads.exchange([&](int expert) { return ordinals.total(expert); }, isSplit);
  quotas.level();
  dealColumns(call, run, [&](int /*token*/, int index, int64_t id) {
    int32_t& placed = placedIds(call)[index];
    placed = isSplit(id) ? quotas.slotFor(static_cast<int>(id), placed) : replicas.slotFor(id, 0);
  });
}

// Collective over the lane, in a group with tables. Fills the run's `placedIds` if the call has a table. The tables are
// left to be compared unless it `splitsByBatch`.
inline void placeRun(const RouteCall& call, int32_t* memory) {
  if (!hasTable(call)) return announceTable(call, 0);
  const Replicas replicas(call.table, call.placement, memory);
  replicas.read([](int /*rank*/) { return true; },
                [&](int64_t found) {
                  hw::setBits(&routing().failedEarly, 1);
                  failGroup(call.peers, {IncidentKind::kBadTable, Operation::kRoute, -1, Lane::number(), routing().call,
                                         found, call.placement.experts});
                });
  // Peers are to learn what is wrong with a bad table, and not just that it differs.
  if (!hasFailedEarly()) announceTable(call, replicas.digest());
  if (splitsByBatch(call)) {
    splitByBatch(call, replicas, memory + replicaWords(call.placement));
  } else {
    dealColumns(call, Lane::runOf(call.tokens), [&](int token, int index, int64_t id) {
      placedIds(call)[index] = replicas.slotFor(id, call.peers.rank + token);
    });
  }
  Lane::sync();
}

}  // namespace laneway::ht
