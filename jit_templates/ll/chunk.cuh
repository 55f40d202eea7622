// Which part of a batch a lane moves. It follows from the batch's size alone, so every rank can work it out.
#pragma once

#include "jit_templates/group/teams.cuh"
#include "jit_templates/ll/parameters.h"

namespace laneway::ll {

// Bytes of a row.
struct Span {
  uint32_t offset;
  uint32_t bytes;
};

// A run of tokens. In a small batch several lanes have the same token, and each takes a share of every piece of it,
// since one SM would take longer over the copies than everything else in the call does.
struct Chunk {
  int first;
  int tokens;
  int shareBits;  // 2 to this power lanes share the token

  uint32_t share() const { return hw::block() & ((1 << shareBits) - 1); }
  uint32_t shareBytes(uint32_t pieceBytes) const {
    constexpr uint32_t kUnit = kThreadsPerWarp * kVectorBytes;
    return ((divideUp(pieceBytes, kUnit) + (1U << shareBits) - 1) >> shareBits) * kUnit;
  }
  // It may be empty.
  Span shareOf(uint32_t piece, uint32_t pieceBytes, uint32_t rowBytes) const {
    const uint32_t end = lesser((piece + 1) * pieceBytes, rowBytes);
    const uint32_t offset = lesser(piece * pieceBytes + share() * shareBytes(pieceBytes), end);
    return {offset, lesser(shareBytes(pieceBytes), end - offset)};
  }
};

// A negative batch is empty. Across teams no token is shared, so that each is one put.
inline Chunk chunkOf(int batch, bool mayShare = true) {
  if (batch <= 0) return {};
  const int shareBits = mayShare && !kAcrossTeams ? shareBitsFor(batch, NBLOCKS) : 0;
  const int size = divideUp(batch, NBLOCKS);
  const int first = lesser((hw::block() >> shareBits) * size, batch);
  return {first, lesser(size, batch - first), shareBits};
}

}  // namespace laneway::ll
