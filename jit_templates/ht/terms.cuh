// Summing rows through a slot: those that a token has on this rank, or in a direct call those on all ranks.
//
// Bulk loads bring the same piece of every row into the slot, and the sums go from registers to their place. So the
// slot is free for the next piece at once, and never waits for a link.
#pragma once

#include "jit_templates/ht/slot.cuh"
#include "jit_templates/reduce.cuh"

namespace laneway::ht {

// How the listed terms of one sum pass through a slot. A thread without a sum has no bytes.
struct Pieces {
  int terms = 0;
  uint32_t tileBytes = 0;
  uint32_t pieceBytes = 0;

  // As few pieces as fit, of about equal size.
  static Pieces of(const Slots& slots, int terms, uint32_t tileBytes) {
    const uint32_t lines = divideUp(tileBytes, kLineBytes);
    const uint32_t room = slots.rowsBytes / kLineBytes;
    if (terms * lines <= room) return {terms, tileBytes, lines * kLineBytes};
    return {terms, tileBytes, divideUp(lines, divideUp(lines, room / terms)) * kLineBytes};
  }

  uint32_t offsetIn(uint32_t round) const { return round * pieceBytes; }
  uint32_t bytesIn(uint32_t round) const { return lesser(pieceBytes, tileBytes - lesser(offsetIn(round), tileBytes)); }

  // Collective over the warp. The pieces of another thread.
  Pieces of(int thread) const {
    return {hw::shuffle(terms, thread), hw::shuffle(tileBytes, thread), hw::shuffle(pieceBytes, thread)};
  }
};

// Where a term's tile lies.
struct Origin {
  const char* tile;
  Hop hop;
};

// Collective over the warp. Each thread starts the loads of one round of its own sum, into its own slot.
template <class OriginOf>
void loadPieces(Copy& copy, const Slot& slot, const Pieces& pieces, uint32_t round, hw::Use use, OriginOf originOf) {
  const uint32_t bytes = pieces.bytesIn(round);
  copy.beginLoads(pieces.terms * bytes);
  LANEWAY_ROLLED
  for (int term = 0; bytes != 0 && term < pieces.terms; ++term) {
    const Origin origin = originOf(slot.terms()[term]);
    copy.load(slot.tile() + term * pieces.pieceBytes, origin.tile + pieces.offsetIn(round), bytes, use, origin.hop);
  }
}

// Collective over the warp, for one slot. `store(offset, vector)` takes the sums, with offsets in the piece.
template <class Format, class Store>
void sumPieces(const Slot& slot, const Pieces& pieces, uint32_t round, Store store) {
  reduce<Format, 1, 1>(
      pieces.terms, 0, pieces.bytesIn(round),
      [&](int term, uint32_t offset) {
        return *reinterpret_cast<const hw::Vector*>(slot.tile() + term * pieces.pieceBytes + offset);
      },
      [&](int term) { return slot.terms()[term].weight; }, store);
}

}  // namespace laneway::ht
