// One warp's bulk copies through shared memory: a round of loads, and then any number of stores.
#pragma once

#include "jit_templates/rows/pacer.cuh"

namespace laneway {

// Any thread may call `load`, `store`, `countStores` and the drains on its own. The other calls are collective over the
// warp.
class Copy {
 public:
  // For stores alone.
  Copy() = default;
  // `counter` is a word of shared memory for this warp alone. Loads see all that the warp has acquired so far.
  explicit Copy(uint64_t* counter) : counter_(counter) {
    if (leadsWarp()) hw::initLoads(counter);
    hw::fenceGlobalProxy();
    hw::syncWarp();
  }
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;
  ~Copy() { drain(); }

  // Makes what the threads have written to shared memory visible to each other and to later copies.
  static void seal() {
    hw::fenceSharedProxy();
    hw::syncWarp();
  }

  // Waits until earlier stores have read their sources, which may then be overwritten. Later loads see all that the
  // warp has acquired so far.
  void reclaim() {
    hw::awaitStoresRead();
    stores_.await();
    seal();
    hw::fenceGlobalProxy();
  }

  // Waits until this thread's stores have landed. Only then may a flag speak of them. PTX ends each bulk copy with a
  // proxy fence, so none is needed here.
  void drain() {
    hw::awaitStoresLanded();
    stores_.await();
    copying_ = false;
  }
  // The same, but a paced link need not have carried what `countStores` told it of.
  void drainCopies() {
    if (!spec::kPaced || copying_) drain();
  }

  // Starts a round in which this thread will load `bytes` in all. Their place must have been reclaimed if a store has
  // read it or a thread has written it. Ordinary reads whose values have been used need no more than this call.
  void beginLoads(uint32_t bytes) const {
    const uint32_t all = hw::warpSum(bytes);
    if (leadsWarp()) hw::expectLoads(counter_, all);
  }
  void load(char* to, const char* from, uint32_t bytes, hw::Use use, Hop hop = {}) {
    if (bytes == 0) return;
    const int64_t now = pacersTime();
    hw::bulkLoad(to, from, bytes, counter_, use);
    loads_.bookLoad(hop, bytes, now);
  }
  void endLoads() {
    hw::awaitLoads(counter_, rounds_++);
    loads_.await();
    if constexpr (spec::kPaced) hw::syncWarp();
  }

  void store(char* to, const char* from, uint32_t bytes, hw::Use use, Hop hop = {}) {
    if (bytes == 0) return;
    const int64_t now = pacersTime();
    hw::bulkStore(to, from, bytes, use);
    stores_.bookStore(hop, bytes, now);
    copying_ = true;
  }

  // Tells a paced link of bytes that the warp is about to store from its registers.
  void countStores(uint32_t bytes, Hop hop) { stores_.bookStore(hop, bytes, pacersTime()); }

  // Fills shared memory with zeros, ready to be stored. The threads that share a place name the same.
  void clear(char* at, uint32_t bytes, Sharer sharer) {
    reclaim();
    sharer.deal(static_cast<int>(bytes / kVectorBytes),
                [&](int index) { reinterpret_cast<hw::Vector*>(at)[index] = {}; });
    seal();
  }

 private:
  uint64_t* counter_ = nullptr;
  uint32_t rounds_ = 0;
  bool copying_ = false;
  Pacer loads_;
  Pacer stores_;
};

}  // namespace laneway
