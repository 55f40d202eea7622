// Many narrow sums at once. A warp lists all of their rows, and then runs down the list with the next rows on their
// way, wherever one sum ends and the next begins. Each sum has the order and the roundings of `reduce`.
#pragma once

#include "jit_templates/ht/pipe.cuh"
#include "jit_templates/rows/reduce.cuh"

namespace laneway::ht {

constexpr uint32_t kWarpBytes = hw::kWarpWidth * kVectorBytes;

// The first `bytes` of rows that lie at a fixed distance.
struct RowSource {
  const char* first;
  uint32_t stride;
  uint32_t bytes;

  // Finding a row takes as many instructions as adding a vector of it, so a thread takes two where it can.
  bool byPairs() const { return bytes % (2 * kWarpBytes) == 0; }
};

// It lies in the warp's tray: the fetched vectors, each sum's target, and the list. Its calls are collective over the
// warp, and come in the order in which they stand here.
class SumList {
 public:
  // The shuffle shows the compiler that the warp has one tray, which saves registers.
  explicit SumList(const CombineCall& call)
      : call_(call), tray_(Lane::room() + hw::shuffle(Lane::warp(), 0) * call.trays.bytes) {}

  // Each thread with a `target` lists one sum of at most `most` rows. `describe(add)` calls `add(row, weight)` for
  // each, where the weight is an index among those that `weigh` will get.
  template <class Describe>
  void fill(char* target, int most, bool copies, Describe describe) {
    ListedRow* own = reinterpret_cast<ListedRow*>(tray_) + hw::thread() * most;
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
    close(own, listed, end);
  }

  // In place of that, each such thread lists at most `most` copies, and is told their number. `describe(add)` calls
  // `add(row, offset)` for a row that goes that far behind `target`. They are not weighed.
  template <class Describe>
  int fillCopies(char* target, int most, Describe describe) {
    ListedRow* own = reinterpret_cast<ListedRow*>(tray_) + hw::thread() * most;
    int listed = 0;
    if (target != nullptr) {
      describe([&](uint32_t row, uint32_t offset) {
        if (listed < most) own[listed++] = {row, 1, 1, hw::bitCast<float>(offset)};
      });
    }
    const int end = sumThroughThread(listed);
    count_ = hw::shuffle(end, hw::kWarpWidth - 1);
    Sharer::alone().deal(listed, [&](int index) {
      rows()[end - listed + index] = own[index];
      targets()[end - listed + index] = target + hw::bitCast<uint32_t>(own[index].weight);
    });
    if (leadsWarp()) targets()[count_] = nullptr;
    close(own, listed, end);
    return listed;
  }

  // Starts to load the rows.
  void begin(const RowSource& source, uint32_t offset = hw::thread() * kVectorBytes) const {
    LANEWAY_ROLLED
    for (int group = 0; offset < source.bytes && group < kGroupsInTray - 1; ++group) {
      source.byPairs() ? fetch<2>(source, offset, group * kVectorsInGroup / 2, group)
                       : fetch<1>(source, offset, group * kVectorsInGroup, group);
    }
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
    const auto sumAs = [&]<class Element>(Element, uint32_t offset) {
      source.byPairs() ? sum<Element, 2>(source, offset, use) : sum<Element, 1>(source, offset, use);
    };
    LANEWAY_ROLLED
    for (uint32_t offset = hw::thread() * kVectorBytes; offset < source.bytes;
         offset += kWarpBytes * (source.byPairs() ? 2 : 1)) {
      if (offset >= kWarpBytes) begin(source, offset);
      if (call_.dtype == Dtype::kBf16) {
        sumAs(Bf16{}, offset);
      } else {
        call_.dtype == Dtype::kFp16 ? sumAs(Fp16{}, offset) : sumAs(Fp32{}, offset);
      }
    }
    hw::syncWarp();
  }

 private:
  // Completes the last group with rows that end no sum.
  void close(const ListedRow* own, int listed, int end) const {
    if (listed != 0 && end == count_)
      Sharer::alone().deal(kVectorsInGroup - 1, [&](int index) { rows()[end + index] = {own[0].row, 0, 0, 0}; });
    hw::syncWarp();
  }

  char** targets() const { return reinterpret_cast<char**>(tray_ + call_.trays.rowsBytes); }
  ListedRow* rows() const { return reinterpret_cast<ListedRow*>(tray_ + call_.trays.listOffset); }
  hw::Vector* fetched(int place, int index) const {
    return reinterpret_cast<hw::Vector*>(tray_) + (place * kVectorsInGroup + index) * hw::kWarpWidth + hw::thread();
  }

  // Fetches this thread's `kVectors` of each row of the group from `first`, into a place of the tray.
  template <int kVectors>
  void fetch(const RowSource& source, uint32_t offset, int first, int place) const {
    constexpr int kRows = kVectorsInGroup / kVectors;
    if (first < count_) {
      const char* from[kRows];
      LANEWAY_UNROLL
      for (int row = 0; row < kRows; ++row)
        from[row] = source.first + (uint64_t{rows()[first + row].row} * source.stride + offset);
      LANEWAY_UNROLL
      for (int index = 0; index < kVectorsInGroup; ++index)
        hw::fetchVector(fetched(place, index), from[index / kVectors] + index % kVectors * kWarpBytes, hw::Use::kOnce);
    }
    hw::endFetchGroup();
  }

  template <class Element, int kVectors>
  void sum(const RowSource& source, uint32_t offset, hw::Use use) const {
    constexpr int kRows = kVectorsInGroup / kVectors;
    VectorSum<Element> totals[kVectors];
    char* const* target = targets();
    const auto store = [&](auto vectorAt) {
      char* to = *target++ + offset;
      LANEWAY_UNROLL
      for (int vector = 0; vector < kVectors; ++vector)
        hw::storeVector(to + vector * kWarpBytes, vectorAt(vector), use);
    };
    int place = 0;
    LANEWAY_ROLLED
    for (int first = 0; first < count_; first += kRows, place = place == kGroupsInTray - 1 ? 0 : place + 1) {
      fetch<kVectors>(source, offset, first + (kGroupsInTray - 1) * kRows, place == 0 ? kGroupsInTray - 1 : place - 1);
      hw::awaitFetches<kGroupsInTray - 1>();
      LANEWAY_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const auto listed = hw::bitCast<ListedRow>(reinterpret_cast<const uint64_t*>(rows())[first + row]);
        hw::Vector loaded[kVectors];
        LANEWAY_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) loaded[vector] = *fetched(place, row * kVectors + vector);
        if (listed.copies != 0) {
          store([&](int vector) { return loaded[vector]; });
          continue;
        }
        LANEWAY_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) totals[vector].add(listed.weight, loaded[vector]);
        if (listed.ends != 0) store([&](int vector) { return totals[vector].taken(); });
      }
    }
    LANEWAY_ROLLED
    while (*target != nullptr) store([](int /*vector*/) { return hw::Vector{}; });
  }

  const CombineCall& call_;
  char* tray_;
  int count_ = 0;
};

}  // namespace laneway::ht
