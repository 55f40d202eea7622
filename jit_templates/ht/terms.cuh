// Summing rows inside a slot: those that a token has on this rank, or in a direct call those on all ranks.
#pragma once

#include "jit_templates/ht/greeting.cuh"
#include "jit_templates/ht/returns.cuh"
#include "jit_templates/ht/slot.cuh"
#include "jit_templates/reduce.cuh"

namespace laneway::ht {

// The rows of the input that hold an arriving token, in column order.
inline int listRows(const CombineCall& call, const Slot& slot, int home, int token) {
  return warpCollect(slot.terms(), call.map.topk, [&](int column, Term& term) {
    term.row = columnsOf(call.map, home, token)[column];
    if (!within(term.row, call.rows)) return false;
    term.weight = call.weighing == Weighing::kApply ? call.inputWeights[term.row] : 1;
    return true;
  });
}

// The rows in all windows that hold one of this rank's tokens, in rank order. A term's `row` is a Visit.
inline int listVisits(const CombineCall& call, const Slot& slot, int token) {
  const int terms = termsOf(call.map, 0, token);
  return warpCollect(slot.terms(), call.map.mostTerms, [&](int index, Term& term) {
    const Visit visit = visitOf(call.map, token, index);
    if (index >= terms) return false;
    term = {hw::bitCast<int32_t>(visit), weightOfTerm(call, 0, token, index)};
    return offeredRow(call.tiling, visit) != nullptr;
  });
}

// Leaves the sum of the listed terms in the slot's tile. `rowOf(term)` says where each lies. The first is loaded in
// place and the others into the spare room, in as few pieces as that allows.
template <class Format, class RowOf>
void sumTerms(Slot& slot, const Tile& tile, int terms, hw::Use use, RowOf rowOf) {
  if (terms == 0) return slot.clear();
  constexpr uint32_t kWarpBytes = kThreadsPerWarp * kVectorBytes;
  const uint32_t room = slot.spareBytes() / greater(terms - 1, 1);
  const uint32_t unit = room < kWarpBytes ? kVectorBytes : kWarpBytes;
  const uint32_t units = divideUp(tile.bytes, unit);
  const uint32_t pieceBytes = divideUp(units, divideUp(units, room / unit)) * unit;
  const auto piece = [&](int term, uint32_t at) {
    return term == 0 ? slot.tile() + at : slot.spare() + (term - 1) * pieceBytes;
  };
  LANEWAY_ROLLED
  for (uint32_t at = 0; at < tile.bytes; at += pieceBytes) {
    const uint32_t bytes = lesser(pieceBytes, tile.bytes - at);
    Slot::beginLoads(terms * bytes, use, [&](auto load) {
      LANEWAY_ROLLED
      for (int term = 0; term < terms; ++term)
        load(piece(term, at), rowOf(slot.terms()[term]) + tile.offset + at, bytes);
    });
    slot.endLoad();
    const auto vectorAt = [&](int term, uint32_t offset) {
      return reinterpret_cast<hw::Vector*>(piece(term, at) + offset);
    };
    reduce<Format, 2>(
        terms, 0, bytes, [&](int term, uint32_t offset) { return *vectorAt(term, offset); },
        [&](int term) { return slot.terms()[term].weight; },
        [&](uint32_t offset, const hw::Vector& sum) { *vectorAt(0, offset) = sum; });
  }
  Slot::seal();
}

}  // namespace laneway::ht
