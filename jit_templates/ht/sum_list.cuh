// Many narrow sums at once. A warp lists all of their rows, and then runs down the list with several loads in flight,
// wherever one sum ends and the next begins. Each sum has the order and the roundings of `reduce`.
#pragma once

#include "jit_templates/ht/pipe.cuh"
#include "jit_templates/rows/reduce.cuh"

namespace laneway::ht {

// It lies in the warp's slot. Its calls are collective over the warp.
class SumList {
 public:
  explicit SumList(const CombineCall& call)
      : call_(call), targets_(reinterpret_cast<char**>(Lane::room() + Lane::warp() * call.slots.bytes)) {}

  // Each thread with a `target` lists one sum of `count` rows. `describe(add)` calls `add(row, weight)` for each, where
  // the weight is an index among those that `weigh` will get.
  template <class Describe>
  void fill(char* target, int count, bool copies, Describe describe) {
    const ListedRow zeros{call_.peers.state->zeros, hw::bitCast<float>(-1), -1, false};
    const int listed = target == nullptr ? 0 : greater(count, 1);
    const int end = sumThroughThread(listed);
    count_ = hw::shuffle(end, hw::kWarpWidth - 1);
    warpFor(kListedRowsInFlight, [&](int index) { rows()[count_ + index] = zeros; });
    if (target != nullptr) {
      int next = end - listed;
      describe([&](const char* row, int32_t weight) {
        if (next < end) rows()[next++] = {row, hw::bitCast<float>(weight), -1, copies};
      });
      while (next < end) rows()[next++] = zeros;
      rows()[end - 1].target = static_cast<int16_t>(hw::thread());
      targets_[hw::thread()] = target;
    }
    hw::syncWarp();
  }

  // Without `weights`, each is 1.
  void weigh(const float* weights) const {
    warpFor(count_, [&](int index) {
      const auto at = hw::bitCast<int32_t>(rows()[index].weight);
      rows()[index].weight = weights != nullptr && at >= 0 ? hw::loadPeer(weights + at) : 1;
    });
    hw::syncWarp();
  }

  // Stores that many bytes of each sum. The list may then be filled again.
  void sum(uint32_t bytes, hw::Use use) const {
    LANEWAY_ROLLED
    for (uint32_t offset = hw::thread() * kVectorBytes; offset < bytes; offset += hw::kWarpWidth * kVectorBytes) {
      if (call_.dtype == Dtype::kBf16) {
        sumVectors<Bf16>(offset, use);
      } else {
        call_.dtype == Dtype::kFp16 ? sumVectors<Fp16>(offset, use) : sumVectors<Fp32>(offset, use);
      }
    }
    hw::syncWarp();
  }

 private:
  ListedRow* rows() const { return reinterpret_cast<ListedRow*>(targets_ + kThreadsPerWarp); }

  template <class Element>
  void sumVectors(uint32_t offset, hw::Use use) const {
    VectorSum<Element> sum;
    LANEWAY_ROLLED
    for (const ListedRow* first = rows(); first < rows() + count_; first += kListedRowsInFlight) {
      hw::Vector loaded[kListedRowsInFlight];
      LANEWAY_UNROLL
      for (int next = 0; next < kListedRowsInFlight; ++next)
        loaded[next] = hw::loadVector(first[next].row + offset, hw::Use::kOnce);
      LANEWAY_UNROLL
      for (int next = 0; next < kListedRowsInFlight; ++next) {
        const ListedRow listed = first[next];
        if (listed.copies) {
          hw::storeVector(targets_[listed.target] + offset, loaded[next], use);
          continue;
        }
        sum.add(listed.weight, loaded[next]);
        if (listed.target < 0) continue;
        hw::storeVector(targets_[listed.target] + offset, sum.rounded(), use);
        sum = {};
      }
    }
  }

  const CombineCall& call_;
  char** targets_;  // [thread], and after them the rows
  int count_ = 0;
};

}  // namespace laneway::ht
