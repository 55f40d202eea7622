// Numbering the tokens of a lane's run under keys, such as the experts that they name.
//
// It goes in rounds. A bitmap for each key has a bit for each token of the round, so a token's number under a key is a
// count of bits, whatever order the threads run in.
#pragma once

#include "jit_templates/group/lane.cuh"
#include "jit_templates/ht/parameters.h"

namespace laneway::ht {

// Its tokens are numbered from the start of the round.
class Ordinals {
 public:
  // `memory` is shared memory for (1 + bitmapWords) words a key.
  Ordinals(const RouteCall& call, int keys, uint32_t* memory)
      : call_(call), keys_(keys), counts_(memory), bitmaps_(memory + keys) {}

  // Collective over the lane. In each round `enter(token, index)` calls `mark` for one column of the batch, and then
  // `use(round)`, which is collective, may ask the rest. Each thread then has the `total` of the keys that it is dealt.
  template <class Enter, class Use>
  void count(Run run, Enter enter, Use use) const {
    const int roundTokens = call_.bitmapWords * kBitsPerWord;
    const int topk = call_.map.topk;
    Lane::deal(keys_, [&](int key) { counts_[key] = 0; });
    LANEWAY_ROLLED
    for (int done = 0; done < run.tokens; done += roundTokens) {
      const Run round{run.first + done, lesser(roundTokens, run.tokens - done)};
      const int words = divideUp(round.tokens, kBitsPerWord);
      Lane::deal(keys_, [&](int key) {
        LANEWAY_ROLLED
        for (int index = 0; index < words; ++index) word(key, index) = 0;
      });
      Lane::sync();
      Lane::deal(round.tokens * topk,
                 [&](int index) { enter(call_.byTopk.divide(index), round.first * topk + index); });
      Lane::sync();
      use(round);
      Lane::sync();
      Lane::deal(keys_, [&](int key) {
        LANEWAY_ROLLED
        for (int index = 0; index < words; ++index) counts_[key] += hw::countBits(word(key, index));
      });
    }
  }

  void mark(int key, int token) const { hw::setBits(&word(key, token / kBitsPerWord), bitOf(token)); }
  bool isMarked(int key, int token) const { return (word(key, token / kBitsPerWord) & bitOf(token)) != 0; }
  uint32_t& word(int key, int index) const { return bitmaps_[index * keys_ + key]; }

  // The tokens of the run before this one that have the key.
  uint32_t earlierUnder(int key, int token) const {
    uint32_t earlier = counts_[key] + hw::countBits(word(key, token / kBitsPerWord) & (bitOf(token) - 1));
    LANEWAY_ROLLED
    for (int index = 0; index < token / kBitsPerWord; ++index) earlier += hw::countBits(word(key, index));
    return earlier;
  }
  uint32_t total(int key) const { return counts_[key]; }

 private:
  static uint32_t bitOf(int token) { return 1U << token % kBitsPerWord; }

  const RouteCall& call_;
  int keys_;
  uint32_t* counts_;   // [key]: tokens in earlier rounds
  uint32_t* bitmaps_;  // [word][key]
};

}  // namespace laneway::ht
