// Summing rows through a tray: those that a token has on this rank, or in a direct call those on all ranks.
//
// Loads bring the same piece of every row into the tray, and the sums go from registers to their place. So the
// tray is free for the next piece at once, and never waits for a link.
#pragma once

#include "jit_templates/ht/tray.cuh"
#include "jit_templates/rows/reduce.cuh"

namespace laneway::ht {

// How the listed rows of one sum pass through a tray. A thread without a sum has no bytes.
struct Pieces {
  int rows = 0;
  uint32_t tileBytes = 0;
  uint32_t pieceBytes = 0;

  // As few pieces as fit, of about equal size.
  static Pieces of(const Trays& trays, int rows, uint32_t tileBytes) {
    const uint32_t lines = divideUp(tileBytes, kLineBytes);
    const uint32_t room = trays.rowsBytes / kLineBytes;
    if (greater(rows, 1) * lines <= room) return {rows, tileBytes, lines * kLineBytes};
    return {rows, tileBytes, divideUp(lines, divideUp(lines, room / greater(rows, 1))) * kLineBytes};
  }

  uint32_t offsetIn(uint32_t round) const { return round * pieceBytes; }
  uint32_t bytesIn(uint32_t round) const { return lesser(pieceBytes, tileBytes - lesser(offsetIn(round), tileBytes)); }

  // Collective over the warp. The pieces of another thread.
  Pieces of(int thread) const {
    return {hw::shuffle(rows, thread), hw::shuffle(tileBytes, thread), hw::shuffle(pieceBytes, thread)};
  }
};

// Where a row's tile lies.
struct Origin {
  const char* tile;
  Hop hop;
};

// Collective over the warp. The sharers of each sum start the loads of one round into its tray.
template <class OriginOf>
void loadPieces(Copy& copy, const Tray& tray, const Pieces& pieces, Sharer sharer, uint32_t round, hw::Use use,
                OriginOf originOf) {
  const uint32_t bytes = pieces.bytesIn(round);
  copy.beginLoads(sharer.leads() ? pieces.rows * bytes : 0);
  copy.loadEach(sharer, bytes == 0 ? 0 : pieces.rows, use, [&](int row) {
    const Origin origin = originOf(tray.rows()[row]);
    return Transfer{tray.tile() + row * pieces.pieceBytes, origin.tile + pieces.offsetIn(round), bytes, origin.hop};
  });
}

// One piece of each listed row, for `reduce`.
template <class Element>
struct TrayTerms {
  const Tray& tray;
  int count;
  uint32_t pieceBytes;

  hw::Vector load(int row, uint32_t offset) const { return loadingAt(tray.tile())(row * pieceBytes + offset); }
  void add(VectorSum<Element>& sum, int row, const hw::Vector& loaded) const {
    sum.add(tray.rows()[row].weight, loaded);
  }
};

// Collective over the warp, for one tray. `store(offset, vector)` takes the sums, with offsets in the piece.
template <class Element, class Store>
void sumPieces(const Tray& tray, const Pieces& pieces, uint32_t round, Store store) {
  reduce<Element, 1, 1>({0, pieces.bytesIn(round)}, store, TrayTerms<Element>{tray, pieces.rows, pieces.pieceBytes});
}

// Collective over the warp. Stores `add(a, b)` of the vectors of a tray's two rows.
template <class Add, class Store>
void addPieces(const Tray& tray, const Pieces& pieces, uint32_t round, Add add, Store store) {
  constexpr uint32_t kStride = hw::kWarpWidth * kVectorBytes;
  const uint32_t end = pieces.bytesIn(round);
  const auto sumAt = [&](uint32_t offset) {
    const auto* vector = reinterpret_cast<const hw::Vector*>(tray.tile() + offset);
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

// `sumPieces` for two rows, which is the usual sum of several. Without weights it takes a fifth of the instructions,
// and may give -0 for 0, so the result must go into another sum.
template <class Element, class Store>
void sumPair(const Tray& tray, const Pieces& pieces, uint32_t round, bool weighted, Store store) {
  const auto addWords = [](hw::Vector a, const hw::Vector& b) {
    LANEWAY_UNROLL
    for (int word = 0; word < 4; ++word) a.words[word] = Element::add(a.words[word], b.words[word]);
    return a;
  };
  if (!weighted && !spec::kClip) return addPieces(tray, pieces, round, addWords, store);
  const float weights[]{tray.rows()[0].weight, tray.rows()[1].weight};
  const auto addWeighted = [&](const hw::Vector& a, const hw::Vector& b) {
    VectorSum<Element> sum;
    sum.add(weights[0], a);
    sum.add(weights[1], b);
    return sum.rounded();
  };
  addPieces(tray, pieces, round, addWeighted, store);
}

}  // namespace laneway::ht
