// The replicas of each expert under a placement table, as lists in shared memory.
//
// The table is read anew in every call, so the caller may rewrite it at any time between two.
#pragma once

#include "jit_templates/group/lane.cuh"
#include "jit_templates/group/placement.h"

namespace laneway {

// Collective over the lane. Starts the loads of a table, if there is one.
inline void prefetchTable(const Table& table, const Placement& placement) {
  if (table.experts != nullptr && Lane::thread() < placement.slots) hw::prefetchLine(table.experts + Lane::thread());
}

class Replicas {
 public:
  // `memory` is shared memory for `replicaWords`.
  Replicas(const Table& table, const Placement& placement, int32_t* memory)
      : table_(table),
        placement_(placement),
        digest_(memory),
        first_(digest_ + 1),
        next_(first_ + placement.experts),
        heads_(next_ + placement.slots),
        links_(heads_ + placement.experts),
        precedence_(links_ + placement.slots) {}

  // Collective over the lane. Only the replicas on ranks for which `isLive` holds count. A thread that finds a fault
  // calls `refuse` with the `found` of a kBadTable.
  template <class IsLive, class Refuse>
  void read(IsLive isLive, Refuse refuse) const {
    Lane::deal(placement_.experts, [&](int expert) { first_[expert] = heads_[expert] = -1; });
    if (Lane::thread() == 0) *digest_ = static_cast<int32_t>(table_.split);
    Lane::sync();
    Lane::deal(placement_.slots, [&](int slot) {
      const int32_t expert = table_.experts[slot];
      if (expert >= placement_.experts) refuse(kIdBeyondExperts + expert);
      next_[slot] = placement_.isExpert(expert) ? expert : -1;
      if (next_[slot] < 0) return;
      links_[slot] = static_cast<int32_t>(hw::exchange(reinterpret_cast<uint32_t*>(&heads_[expert]), slot));
      hw::add(digest_, digestOf(slot, expert));
    });
    Lane::sync();
    Lane::deal(placement_.experts, [&](int expert) {
      if (heads_[expert] < 0) refuse(expert);
    });
    Lane::deal(placement_.slots, [&](int slot) { precedence_[slot] = precedenceOf(slot, isLive); });
    Lane::sync();
    Lane::deal(placement_.slots, [&](int slot) { link(slot); });
    Lane::sync();
  }

  // Of the table and its split. It is 0 if there is no table.
  uint32_t digest() const { return table_.experts == nullptr ? 0 : static_cast<uint32_t>(*digest_) | 1U << 31; }

  // Both give -1 after the last.
  int first(int expert) const { return first_[expert]; }
  int next(int slot) const { return next_[slot]; }
  bool areSeveral(int expert) const { return first(expert) >= 0 && next(first(expert)) >= 0; }

  // Calls `visit(slot, rank)` for each replica of the expert, in their order.
  template <class Visit>
  void forEach(int expert, Visit visit) const {
    LANEWAY_ROLLED
    for (int slot = first(expert); slot >= 0; slot = next(slot)) visit(slot, placement_.rankOf(slot));
  }

  // The slot of an id under a split that needs no counts, or -1. `turn` is the token's number plus its home's.
  int slotFor(int64_t id, int turn) const {
    if (!placement_.isExpert(id)) return -1;
    const auto expert = static_cast<int>(id);
    int slot = first(expert);
    if (table_.split != Split::kEven || !areSeveral(expert)) return slot;
    int count = 0;
    forEach(expert, [&](int /*slot*/, int /*rank*/) { ++count; });
    LANEWAY_ROLLED
    for (int skipped = turn % count; skipped != 0; --skipped) slot = next(slot);
    return slot;
  }

 private:
  static constexpr int32_t kLast = 0x7FFFFFFF;

  static int32_t digestOf(int slot, int expert) {
    uint32_t mixed = (static_cast<uint32_t>(slot) * kMaxExperts + expert + 1) * 0x9E3779B1;
    mixed = (mixed ^ mixed >> 15) * 0x85EBCA6B;
    return static_cast<int32_t>(mixed ^ mixed >> 13);
  }

  // Until `link`, `next_` has each slot's expert, and `heads_` and `links_` list an expert's slots in any order.
  template <class Visit>
  void forTwins(int slot, Visit visit) const {
    LANEWAY_ROLLED
    for (int twin = heads_[next_[slot]]; twin >= 0; twin = links_[twin]) visit(twin);
  }

  // A number that grows with the order of replicas, or -1 for a slot that gets no rows.
  template <class IsLive>
  int32_t precedenceOf(int slot, IsLive isLive) const {
    const int rank = placement_.rankOf(slot);
    if (next_[slot] < 0 || !isLive(rank)) return -1;
    bool shadowed = false;
    forTwins(slot, [&](int twin) { shadowed = shadowed || (twin < slot && twin >= placement_.firstOn(rank)); });
    return shadowed ? -1 : placement_.numberOn(rank, slot) * kMaxRanks + rank;
  }

  void link(int slot) const {
    const int32_t own = precedence_[slot];
    if (own < 0) return;
    bool leads = true;
    int successor = -1;
    int32_t nearest = kLast;
    forTwins(slot, [&](int twin) {
      const int32_t other = precedence_[twin];
      leads = leads && !within(other, own);
      if (other <= own || other >= nearest) return;
      nearest = other;
      successor = twin;
    });
    if (leads) first_[next_[slot]] = slot;
    next_[slot] = successor;
  }

  const Table& table_;
  const Placement& placement_;
  int32_t* digest_;
  int32_t* first_;       // [expert]
  int32_t* next_;        // [slot]
  int32_t* heads_;       // [expert]
  int32_t* links_;       // [slot]
  int32_t* precedence_;  // [slot]
};

}  // namespace laneway
