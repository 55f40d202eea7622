// A lane is one CTA of a kernel. Only this file knows that, so all other code would run unchanged on a part of a
// caller's CTA, or in another order of CTAs. A program has one kind of lane, so it is named and not passed around.
#pragma once

#include "jit_templates/group/threads.cuh"
#include "spec.h"

namespace laneway {

// Tokens that follow each other.
struct Run {
  int first;
  int tokens;
};

struct Lane {
  static constexpr int kCount = NBLOCKS;
  static int number() { return hw::block(); }
  static bool isLast() { return number() == kCount - 1; }

  static int warp() { return hw::warp(); }
  static int thread() { return warp() * hw::kWarpWidth + hw::thread(); }
  static int threads() { return hw::warps() * hw::kWarpWidth; }
  static void sync() { hw::syncBlock(); }

  // Shared memory starts with the kernel's fixed state. The rest is its room.
  template <class State>
  static State& state() {
    static_assert(sizeof(State) <= sharedStateBytes(spec::kRanks));
    return *reinterpret_cast<State*>(hw::sharedMemory());
  }
  static char* room() { return hw::sharedMemory() + sharedStateBytes(spec::kRanks); }

  // Deals the indices 0 to `count` - 1 over the lane's threads.
  template <class Visit>
  static void deal(int count, Visit visit) {
    LANEWAY_ROLLED
    for (int index = thread(); index < count; index += threads()) visit(index);
  }

  // The same from the last thread down, so that the first warps can do something else meanwhile.
  template <class Visit>
  static void dealFromLast(int count, Visit visit) {
    LANEWAY_ROLLED
    for (int index = threads() - 1 - thread(); index < count; index += threads()) visit(index);
  }

  // This lane's part of a batch that is cut into equal runs, when 2^`shareBits` lanes take the same run.
  static Run runOf(int batch, int shareBits = 0) {
    const int size = divideUp(batch, kCount);
    const int first = lesser((number() >> shareBits) * size, batch);
    return {first, lesser(size, batch - first)};
  }

  // For one thread of each lane. True in the last to get here, which also readies `finished` for the next kernel.
  static bool finishesLast(uint32_t* finished) {
    const bool last = hw::countFinished(finished) == kCount - 1;
    if (last) hw::exchange(finished, 0);
    return last;
  }
};

}  // namespace laneway
