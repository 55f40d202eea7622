// Summing rows through a slot: those that a token has on this rank, or in a direct call those on all ranks.
//
// Bulk loads bring the same piece of every row into the slot, and the sums go from registers to their place. So the
// slot is free for the next piece at once, and never waits for a link.
#pragma once

#include "jit_templates/ht/slot.cuh"
#include "jit_templates/rows/reduce.cuh"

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

// Collective over the warp. The sharers of each sum start the loads of one round into its slot.
template <class OriginOf>
void loadPieces(Copy& copy, const Slot& slot, const Pieces& pieces, Sharer sharer, uint32_t round, hw::Use use,
                OriginOf originOf) {
  const uint32_t bytes = pieces.bytesIn(round);
  copy.beginLoads(sharer.leads() ? pieces.terms * bytes : 0);
  sharer.deal(bytes == 0 ? 0 : pieces.terms, [&](int term) {
    const Origin origin = originOf(slot.terms()[term]);
    copy.load(slot.tile() + term * pieces.pieceBytes, origin.tile + pieces.offsetIn(round), bytes, use, origin.hop);
  });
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

// Collective over the warp. Stores `add(a, b)` of the vectors of a slot's two terms.
template <class Add, class Store>
void addPieces(const Slot& slot, const Pieces& pieces, uint32_t round, Add add, Store store) {
  constexpr uint32_t kStride = hw::kWarpWidth * kVectorBytes;
  const uint32_t end = pieces.bytesIn(round);
  const auto sumAt = [&](uint32_t offset) {
    const auto* vector = reinterpret_cast<const hw::Vector*>(slot.tile() + offset);
    return add(hw::Vector(vector[0]), hw::Vector(vector[pieces.pieceBytes / kVectorBytes]));
  };
  LANEWAY_ROLLED
  for (uint32_t at = hw::thread() * kVectorBytes; at < end; at += 2 * kStride) {
    const bool both = at + kStride < end;
    const hw::Vector sums[]{sumAt(at), sumAt(both ? at + kStride : at)};
    store(at, sums[0]);
    if (both) store(at + kStride, sums[1]);
  }
}

// `sumPieces` for two terms, which is the usual sum of several. Without weights it takes a fifth of the instructions,
// and may give -0 for 0, so the result must go into another sum.
template <class Format, class Store>
void sumPair(const Slot& slot, const Pieces& pieces, uint32_t round, bool weighted, Store store) {
  const auto addWords = [](hw::Vector a, const hw::Vector& b) {
    LANEWAY_UNROLL
    for (int word = 0; word < 4; ++word) a.words[word] = Format::add(a.words[word], b.words[word]);
    return a;
  };
  if (!weighted && !spec::kClip) return addPieces(slot, pieces, round, addWords, store);
  const float weights[]{slot.terms()[0].weight, slot.terms()[1].weight};
  const auto addWeighted = [&](const hw::Vector& a, const hw::Vector& b) {
    VectorSum<Format> sum;
    sum.add(weights[0], a);
    sum.add(weights[1], b);
    return sum.rounded();
  };
  addPieces(slot, pieces, round, addWeighted, store);
}

}  // namespace laneway::ht
