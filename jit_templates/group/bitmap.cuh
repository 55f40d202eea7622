// Finding the set bits of a bitmap by their number, at a cost that does not depend on the clear bits between them.
#pragma once

#include "jit_templates/group/threads.cuh"

namespace laneway {

// The part that one word has of a bitmap whose first `count` bits are set.
constexpr uint32_t bitsBelow(int count, int word) {
  const int own = count - word * kBitsPerWord;
  return own >= kBitsPerWord ? ~0U : (1U << greater(own, 0)) - 1;
}

// A bitmap of which each thread of a warp holds one word. Making one and `find` are collective over the warp.
class WarpBitmap {
 public:
  WarpBitmap() = default;
  explicit WarpBitmap(uint32_t word)
      : word_(word),
        through_(sumThroughThread(hw::countBits(word))),
        count_(hw::shuffle(through_, hw::kWarpWidth - 1)) {}

  int count() const { return count_; }

  // The position of the set bit that has `earlier` others before it. Each thread may ask for another.
  int find(int earlier) const {
    int holder = 0;
    LANEWAY_UNROLL
    for (int span = hw::kWarpWidth / 2; span != 0; span /= 2) {
      if (hw::shuffle(through_, holder + span - 1) <= earlier) holder += span;
    }
    const uint32_t word = hw::shuffle(word_, holder);
    const int later = hw::shuffle(through_, holder) - earlier - 1;
    int bit = 0;
    LANEWAY_UNROLL
    for (int span = kBitsPerWord / 2; span != 0; span /= 2) {
      if (hw::countBits(word >> (bit + span)) > later) bit += span;
    }
    return holder * kBitsPerWord + bit;
  }

 private:
  uint32_t word_ = 0;
  int through_ = 0;  // the set bits of this word and of those before it
  int count_ = 0;
};

}  // namespace laneway
