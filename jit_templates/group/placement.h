// Which rank has an expert. Both the host and the kernels compile this file, and no other turns a slot into a rank.
//
// A slot holds one expert's weights. The kernels turn each id into a slot as they read it, and go by slots from there.
// Without a table that takes arithmetic, and with one replicas.cuh.
#pragma once

#include "jit_templates/parameters.h"

namespace laneway {

// The experts that a batch names, as int32 or int64 [token][column]. A negative id names none.
struct Ids {
  const void* data;
  bool wide;

  int64_t operator[](int index) const {
    return wide ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
  const char* address(int index) const { return static_cast<const char*>(data) + index * (wide ? 8 : 4); }
};

// The ranks from `firstRank` on each have equally many slots, which are numbered through.
struct Placement {
  int32_t experts;
  int32_t slots;
  int32_t localExperts;  // the slots of a rank
  int32_t firstRank;
  Divisor byLocalExperts;
  // In order, each rank has `fewest` experts, and the first `fullerRanks` one more.
  int32_t fewest;
  int32_t fullerRanks;
  Divisor byFewest;
  Divisor byMost;

  static constexpr Placement of(int experts, int ranks, int localExperts, int firstRank) {
    const int fewest = experts / ranks;
    return {experts,
            ranks * localExperts,
            localExperts,
            firstRank,
            Divisor::of(localExperts),
            fewest,
            experts % ranks,
            Divisor::of(fewest == 0 ? 1 : fewest),
            Divisor::of(fewest + 1)};
  }

  constexpr bool hasExperts(int rank) const { return rank >= firstRank; }
  constexpr bool isExpert(int64_t id) const { return id >= 0 && id < experts; }
  constexpr int rankOf(int slot) const { return firstRank + byLocalExperts.divide(slot); }
  constexpr int firstOn(int rank) const { return (rank - firstRank) * localExperts; }
  constexpr bool isOn(int rank, int slot) const { return slot >= firstOn(rank) && slot < firstOn(rank) + localExperts; }
  // A slot's number on its rank.
  constexpr int numberOn(int rank, int slot) const { return slot - firstOn(rank); }

  // The rest is for experts that are dealt in order.
  constexpr int expertsBefore(int rank) const {
    return (rank - firstRank) * fewest + (rank - firstRank < fullerRanks ? rank - firstRank : fullerRanks);
  }
  // It is -1 for an id that names no expert.
  constexpr int slotOf(int64_t id) const {
    if (!isExpert(id)) return -1;
    const auto expert = static_cast<int>(id);
    if (slots == experts) return expert;
    const bool early = expert < fullerRanks * (fewest + 1);
    const int rank = firstRank + (early ? byMost.divide(expert) : byFewest.divide(expert - fullerRanks));
    return firstOn(rank) + expert - expertsBefore(rank);
  }
};

// The numbers are those of lanewaySplit_t. The host resolves kAuto.
enum class Split : uint8_t { kAuto, kFirst, kEven, kByBatch };

// A placement table of the caller's.
struct Table {
  const int32_t* experts;  // [slot]; null if there is none
  Split split;
};

// The shared memory of a table's lists; see replicas.cuh.
constexpr uint32_t replicaWords(const Placement& placement) { return 2 * placement.experts + 3 * placement.slots + 1; }

// Quotas are found in at most this many rounds, and a gap is left if it is a rank's load over this; see ht/quotas.cuh.
constexpr int kQuotaRounds = 16;
constexpr int kNegligibleGap = 256;

}  // namespace laneway
