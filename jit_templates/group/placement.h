// Which rank has an expert. Both the host and the kernels compile this file, and no other turns an id into a rank.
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

// The ranks from `firstRank` on each have equally many experts, in order.
struct Placement {
  int32_t experts;
  int32_t localExperts;
  int32_t firstRank;
  Divisor byLocalExperts;

  constexpr bool hasExperts(int rank) const { return rank >= firstRank; }
  constexpr bool isExpert(int64_t id) const { return id >= 0 && id < experts; }
  constexpr int rankOf(int expert) const { return firstRank + byLocalExperts.divide(expert); }
  constexpr int firstOn(int rank) const { return (rank - firstRank) * localExperts; }
  constexpr bool isOn(int rank, int64_t id) const { return id >= firstOn(rank) && id < firstOn(rank) + localExperts; }
  // An expert's number on its rank.
  constexpr int numberOn(int rank, int expert) const { return expert - firstOn(rank); }
};

}  // namespace laneway
