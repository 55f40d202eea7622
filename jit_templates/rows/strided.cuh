// Moving a span of a row, word by word, out of or into a tensor that vectors and bulk copies cannot reach.
#pragma once

#include "jit_templates/group/call.cuh"
#include "jit_templates/rows/format.h"

namespace laneway {

// Deals a span's words over the sharers as `visit(offset, Word{})`, with offsets in the span.
template <class Visit>
void dealWords(const Strided& tensor, Span span, Sharer sharer, Visit visit) {
  const auto deal = [&]<class Word>(Word word) {
    sharer.deal(static_cast<int>(span.bytes / sizeof(Word)),
                [&](uint32_t index) { visit(index * uint32_t{sizeof(Word)}, word); });
  };
  tensor.wordBytes == 1 ? deal(uint8_t{}) : deal(uint32_t{});
}

// Collective over the warp. `store(offset, word)` takes the words.
template <class Store>
void gather(const Strided& from, int row, Span span, Store store) {
  dealWords(from, span, Sharer::among(1), [&]<class Word>(uint32_t offset, Word) {
    store(offset, hw::loadPeer(reinterpret_cast<const Word*>(from.at(row, span.offset + offset))));
  });
}

// Stores `load(offset, Word{})` to each row that `forRows(use)` names. The first span brings a row's padding along.
template <class Load, class ForRows>
void scatter(const Strided& to, Span span, Sharer sharer, Load load, ForRows forRows) {
  const auto store = [&]<class Word>(uint32_t byte, Word word) {
    forRows([&](int row) { hw::storePeer(reinterpret_cast<Word*>(to.at(row, byte)), word); });
  };
  dealWords(to, span, sharer, [&](uint32_t offset, auto word) { store(span.offset + offset, load(offset, word)); });
  sharer.deal(span.offset == 0 ? static_cast<int>(to.padding) : 0,
              [&](int byte) { store(to.rowBytes + byte, uint8_t{0}); });
}

// Collective over the warp.
inline LANEWAY_APART void fillWithNan(const Strided& to, int rows) {
  if (to.movesByVectors()) return fillWithNan(to.data, int64_t{rows} * to.rowBytes);
  scatter(
      to, {0, to.rowBytes}, Sharer::among(1), []<class Word>(uint32_t, Word) { return static_cast<Word>(~0U); },
      [&](auto use) { Sharer::alone().deal(rows, use); });
}

}  // namespace laneway
