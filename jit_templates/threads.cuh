// Small steps that a warp or a block takes together.
#pragma once

#include "jit_templates/hardware.cuh"

namespace laneway {

template <class Number>
constexpr Number lesser(Number a, Number b) {
  return b < a ? b : a;
}
template <class Number>
constexpr Number greater(Number a, Number b) {
  return a < b ? b : a;
}

// Whether the index is from 0 to `count` - 1.
constexpr bool within(int32_t index, int32_t count) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(count);
}

inline bool leadsWarp() { return hw::thread() == 0; }
inline int threadInBlock() { return hw::warp() * hw::kWarpWidth + hw::thread(); }
inline bool warpAll(bool vote) { return hw::ballot(!vote) == 0; }

inline uint32_t warpMax(uint32_t value) { return ~hw::warpMin(~value); }

// The value of the thread whose number differs from this one's in `bit`.
inline float partnersValue(float value, int bit) {
  return hw::bitCast<float>(hw::shuffle(hw::bitCast<uint32_t>(value), hw::thread() ^ bit));
}

// The pointer of another thread.
inline char* pointerOf(char* own, int thread) {
  return hw::bitCast<char*>(hw::shuffle(hw::bitCast<uint64_t>(own), thread));
}

// How many threads before this one are in `threads`.
inline int placeAmong(uint32_t threads) { return hw::countBits(threads & ((1U << hw::thread()) - 1)); }

// The first of `threads`, which must not be empty.
inline int firstAmong(uint32_t threads) { return hw::countBits((threads - 1) & ~threads); }

// Deals the indices 0 to `count` - 1 over the threads of the warp.
template <class Visit>
void warpFor(int count, Visit visit) {
  LANEWAY_ROLLED
  for (int index = hw::thread(); index < count; index += hw::kWarpWidth) visit(index);
}

// Collective over the warp. All threads visit, in order, the indices that pass the test. The others cost almost
// nothing.
template <class Test, class Visit>
void forEachWhere(int count, Test test, Visit visit) {
  LANEWAY_ROLLED
  for (int first = 0; first < count; first += hw::kWarpWidth) {
    uint32_t passed = hw::ballot(first + hw::thread() < count && test(first + hw::thread()));
    LANEWAY_ROLLED
    for (; passed != 0; passed &= passed - 1) visit(first + firstAmong(passed));
  }
}

// Collective over the warp. Lists, in order, the items that `find(index, item)` finds, and returns their number.
template <class Item, class Find>
int warpCollect(Item* list, int count, Find find) {
  int listed = 0;
  LANEWAY_ROLLED
  for (int first = 0; first < count; first += hw::kWarpWidth) {
    Item item{};
    const bool found = first + hw::thread() < count && find(first + hw::thread(), item);
    const uint32_t finders = hw::ballot(found);
    if (found) list[listed + placeAmong(finders)] = item;
    listed += hw::countBits(finders);
  }
  hw::syncWarp();
  return listed;
}

// For one thread of each block. True in the last to get here, which also readies `finished` for the next kernel.
inline bool isLastOf(uint32_t blocks, uint32_t* finished) {
  const bool last = hw::countFinished(finished) == blocks - 1;
  if (last) hw::exchange(finished, 0);
  return last;
}

// Deals the indices over a block of `warps` warps.
template <class Visit>
void blockFor(int warps, int count, Visit visit) {
  LANEWAY_ROLLED
  for (int index = threadInBlock(); index < count; index += warps * hw::kWarpWidth) visit(index);
}

}  // namespace laneway
