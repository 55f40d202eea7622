// Small steps that a warp takes together.
#pragma once

#include "jit_templates/hw/hardware.cuh"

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
inline bool warpAll(bool vote) { return hw::ballot(!vote) == 0; }

inline uint32_t warpMax(uint32_t value) { return ~hw::warpMin(~value); }

// The sum of this thread's value and those of the threads before it.
inline int32_t sumThroughThread(int32_t value) {
  LANEWAY_UNROLL
  for (int distance = 1; distance < hw::kWarpWidth; distance *= 2) {
    const int32_t before = hw::shuffle(value, greater(hw::thread() - distance, 0));
    if (hw::thread() >= distance) value += before;
  }
  return value;
}

// Collective over the warp. Takes the next number from a counter in shared memory.
inline int32_t claimFrom(int32_t* counter) { return hw::shuffle(leadsWarp() ? hw::add(counter, 1) : 0, 0); }

// The value of the thread whose number differs from this one's in `bit`.
inline float partnersValue(float value, int bit) {
  return hw::bitCast<float>(hw::shuffle(hw::bitCast<uint32_t>(value), hw::thread() ^ bit));
}

// The pointer of another thread.
inline char* pointerOf(char* own, int thread) {
  return hw::bitCast<char*>(hw::shuffle(hw::bitCast<uint64_t>(own), thread));
}

// How many threads before this one are in `threads`.
inline int countBefore(uint32_t threads) { return hw::countBits(threads & ((1U << hw::thread()) - 1)); }

// The first of `threads`, which must not be empty.
inline int firstAmong(uint32_t threads) { return hw::countBits((threads - 1) & ~threads); }

// One thread's place among those of its warp that work on one job.
struct Sharer {
  int job;
  int thread;  // it has no part unless this is below `threads`
  int threads;

  // The threads of the warp are dealt over the jobs in turn, so the first ones lead.
  static Sharer among(int jobs) { return {hw::thread() % jobs, hw::thread() / jobs, hw::kWarpWidth / jobs}; }
  // A thread that does a job by itself.
  static constexpr Sharer alone() { return {0, 0, 1}; }
  bool leads() const { return thread == 0; }
  bool hasPart() const { return thread < threads; }

  // Deals the indices 0 to `count` - 1 over the job's sharers.
  template <class Visit>
  void deal(int count, Visit visit) const {
    LANEWAY_ROLLED
    for (int index = thread; hasPart() && index < count; index += threads) visit(index);
  }

  // Collective over the warp, with one `count`. Lists, in order, the first `room` of the items that `find(index, item)`
  // finds for the job, and returns their number. An item may take the place of one that `find` has read.
  template <class Item, class Find>
  int collect(Item* list, int room, int count, Find find) const {
    const uint32_t sharers = threads == hw::kWarpWidth ? ~0U : hw::match(job);
    int listed = 0;
    LANEWAY_ROLLED
    for (int first = 0; first < count; first += threads) {
      Item item{};
      const bool found = hasPart() && first + thread < count && find(first + thread, item);
      const uint32_t finders = hw::ballot(found) & sharers;
      if (found && listed + countBefore(finders) < room) list[listed + countBefore(finders)] = item;
      listed += hw::countBits(finders);
    }
    hw::syncWarp();
    return lesser(listed, room);
  }
};

// `deal` and `collect` for a warp that has one job.
template <class Visit>
void warpFor(int count, Visit visit) {
  Sharer::among(1).deal(count, visit);
}
template <class Item, class Find>
int warpCollect(Item* list, int count, Find find) {
  return Sharer::among(1).collect(list, 0x7FFFFFFF, count, find);
}

}  // namespace laneway
