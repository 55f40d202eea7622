// Many narrow sums at once. A warp lists all of their rows, and then runs down the list with the next rows on their
// way, wherever one sum ends and the next begins. Each sum has the order and the roundings of `reduce`.
#pragma once

#include "jit_templates/ht/pipe.cuh"
#include "jit_templates/rows/reduce.cuh"

namespace laneway::ht {

// The first `bytes` of rows that lie at a fixed distance.
struct RowSource {
  const char* first;
  uint32_t stride;
  uint32_t bytes;
};

// It lies in the warp's slot: the fetched vectors, each sum's target, and the list. Its calls are collective over the
// warp, and come in the order in which they stand here.
class SumList {
 public:
  // The shuffle shows the compiler that the warp has one slot, which saves registers.
  explicit SumList(const CombineCall& call)
      : call_(call), slot_(Lane::room() + hw::shuffle(Lane::warp(), 0) * call.slots.bytes) {}

  // Each thread with a `target` lists one sum of at most `most` rows. `describe(add)` calls `add(row, weight)` for
  // each, where the weight is an index among those that `weigh` will get.
  template <class Describe>
  void fill(char* target, int most, bool copies, Describe describe) {
    ListedRow* own = reinterpret_cast<ListedRow*>(slot_) + hw::thread() * most;
    int listed = 0;
    if (target != nullptr) {
      describe([&](uint32_t row, int32_t weight) {
        if (listed < most) own[listed++] = {row, 0, copies, hw::bitCast<float>(weight)};
      });
    }
    const int end = sumThroughThread(listed);
    const uint32_t summers = hw::ballot(listed != 0);
    const uint32_t others = hw::ballot(target != nullptr) & ~summers;
    count_ = hw::shuffle(end, hw::kWarpWidth - 1);
    if (listed != 0) own[listed - 1].ends = 1;
    Sharer::alone().deal(listed, [&](int index) { rows()[end - listed + index] = own[index]; });
    // The targets of sums without rows come last, and then a null.
    if (target != nullptr)
      targets()[listed != 0 ? countBefore(summers) : hw::countBits(summers) + countBefore(others)] = target;
    if (leadsWarp()) targets()[hw::countBits(summers | others)] = nullptr;
    // These complete the last group, and end no sum.
    if (listed != 0 && end == count_)
      Sharer::alone().deal(kRowsInGroup - 1, [&](int index) { rows()[end + index] = {own[0].row, 0, 0, 0}; });
    hw::syncWarp();
  }

  // Starts to load the rows.
  void begin(const RowSource& source, uint32_t offset = hw::thread() * kVectorBytes) const {
    LANEWAY_UNROLL
    for (int group = 0; group < kGroupsInSlot - 1; ++group) fetch(source, offset, group * kRowsInGroup, group);
  }

  // Without `weights`, each is 1.
  void weigh(const float* weights) const {
    warpFor(count_, [&](int index) {
      rows()[index].weight =
          weights == nullptr ? 1 : hw::loadPeer(weights + hw::bitCast<int32_t>(rows()[index].weight));
    });
    hw::syncWarp();
  }

  void finish(const RowSource& source, hw::Use use) const {
    constexpr uint32_t kStride = hw::kWarpWidth * kVectorBytes;
    LANEWAY_ROLLED
    for (uint32_t offset = hw::thread() * kVectorBytes; offset < source.bytes; offset += kStride) {
      if (offset >= kStride) begin(source, offset);
      if (call_.dtype == Dtype::kBf16) {
        sum<Bf16>(source, offset, use);
      } else {
        call_.dtype == Dtype::kFp16 ? sum<Fp16>(source, offset, use) : sum<Fp32>(source, offset, use);
      }
    }
    hw::syncWarp();
  }

 private:
  char** targets() const { return reinterpret_cast<char**>(slot_ + call_.slots.rowsBytes); }
  ListedRow* rows() const { return reinterpret_cast<ListedRow*>(slot_ + call_.slots.listOffset); }
  hw::Vector* fetched(int place, int row) const {
    return reinterpret_cast<hw::Vector*>(slot_) + (place * kRowsInGroup + row) * hw::kWarpWidth + hw::thread();
  }

  // Fetches this thread's vectors of the group from `first` into a place of the slot.
  void fetch(const RowSource& source, uint32_t offset, int first, int place) const {
    if (first < count_ && offset < source.bytes) {
      uint32_t numbers[kRowsInGroup];
      LANEWAY_UNROLL
      for (int row = 0; row < kRowsInGroup; ++row) numbers[row] = rows()[first + row].row;
      LANEWAY_UNROLL
      for (int row = 0; row < kRowsInGroup; ++row)
        hw::fetchVector(fetched(place, row), source.first + offset + uint64_t{numbers[row]} * source.stride);
    }
    hw::endFetchGroup();
  }

  template <class Element>
  void sum(const RowSource& source, uint32_t offset, hw::Use use) const {
    VectorSum<Element> total;
    char* const* target = targets();
    int place = 0;
    LANEWAY_ROLLED
    for (int first = 0; first < count_; first += kRowsInGroup, place = place == kGroupsInSlot - 1 ? 0 : place + 1) {
      fetch(source, offset, first + (kGroupsInSlot - 1) * kRowsInGroup, place == 0 ? kGroupsInSlot - 1 : place - 1);
      hw::awaitFetches<kGroupsInSlot - 1>();
      LANEWAY_UNROLL
      for (int row = 0; row < kRowsInGroup; ++row) {
        const ListedRow listed = rows()[first + row];
        hw::Vector result = *fetched(place, row);
        if (listed.copies == 0) {
          total.add(listed.weight, result);
          if (listed.ends == 0) continue;
          result = total.rounded();
          total = {};
        }
        hw::storeVector(*target++ + offset, result, use);
      }
    }
    LANEWAY_ROLLED
    for (; *target != nullptr; ++target) hw::storeVector(*target + offset, {}, use);
  }

  const CombineCall& call_;
  char* slot_;
  int count_ = 0;
};

}  // namespace laneway::ht
