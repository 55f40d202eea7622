// Which part of a batch a lane moves. It follows from the batch's size alone, so every rank can work it out.
#pragma once

#include "jit_templates/group/teams.cuh"
#include "jit_templates/ll/parameters.h"

namespace laneway::ll {

// A run of tokens. In a small batch several lanes have the same token, and each takes a share of every tile of it,
// since one SM would take longer over the copies than everything else in the call does.
struct Share : Run {
  int shareBits;  // 2 to this power lanes share the token

  uint32_t index() const { return Lane::number() & ((1 << shareBits) - 1); }
  uint32_t shareBytes(uint32_t tileBytes) const {
    constexpr uint32_t kUnit = kThreadsPerWarp * kVectorBytes;
    return ((divideUp(tileBytes, kUnit) + (1U << shareBits) - 1) >> shareBits) * kUnit;
  }
  // It may be empty.
  Span partOf(uint32_t tile, uint32_t tileBytes, uint32_t rowBytes) const {
    const uint32_t end = lesser((tile + 1) * tileBytes, rowBytes);
    const uint32_t offset = lesser(tile * tileBytes + index() * shareBytes(tileBytes), end);
    return {offset, lesser(shareBytes(tileBytes), end - offset)};
  }
};

// A negative batch is empty. Across teams no token is shared, so that each is one put.
inline Share shareOf(int batch, bool mayShare = true) {
  if (batch <= 0) return {};
  const int shareBits = mayShare && !kAcrossTeams ? shareBitsFor(batch, Lane::kCount) : 0;
  return {Lane::runOf(batch, shareBits), shareBits};
}

}  // namespace laneway::ll
