// One warp's copies through shared memory: a round of loads, and then any number of stores.
#pragma once

#include "jit_templates/rows/carrier.cuh"
#include "jit_templates/rows/pacer.cuh"

namespace laneway {

// Whole vectors for one load or store. Without bytes it is none.
struct Transfer {
  char* to = nullptr;
  const char* from = nullptr;
  uint32_t bytes = 0;
  Hop hop{};

  Transfer onlyIf(bool wanted) const { return {to, from, wanted ? bytes : 0, hop}; }
};

// Any thread may call `countStores` and the drains on its own. The other calls are collective over the warp, and each
// thread names a transfer of its own.
class Copy {
 public:
  // For stores alone.
  Copy() = default;
  // `counter` is a word of shared memory for this warp alone. Loads see all that the warp has acquired so far.
  explicit Copy(uint64_t* counter) : carrier_(counter) {}
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;
  ~Copy() { drain(); }

  // Makes what the threads have written to shared memory visible to each other and to later copies.
  static void seal() { Carrier::seal(); }

  // Waits until earlier stores have read their sources, which may then be overwritten. Later loads see all that the
  // warp has acquired so far.
  void reclaim() {
    Carrier::awaitStoresRead();
    stores_.await();
    seal();
    Carrier::passAcquiresOn();
  }

  // Only after this may a release speak of this thread's stores.
  void drain() {
    Carrier::awaitStores();
    stores_.await();
    copying_ = false;
  }
  // The same, but a paced link need not have carried what `countStores` told it of.
  void drainCopies() {
    if (!spec::kPaced || copying_) drain();
  }

  // Starts a round in which this thread will load `bytes` in all. Their place must have been reclaimed if a store has
  // read it or a thread has written it. Ordinary reads whose values have been used need no more than this call.
  void beginLoads(uint32_t bytes) const { carrier_.beginLoads(bytes); }
  void load(const Transfer& own, hw::Use use) {
    const int64_t now = own.bytes == 0 ? 0 : pacersTime();
    carrier_.load(own.to, own.from, own.bytes, use);
    if (own.bytes != 0) loads_.bookLoad(own.hop, own.bytes, now);
  }
  void endLoads() {
    carrier_.endLoads();
    loads_.await();
    if constexpr (spec::kPaced) hw::syncWarp();
  }

  void store(const Transfer& own, hw::Use use) {
    const int64_t now = own.bytes == 0 ? 0 : pacersTime();
    Carrier::store(own.to, own.from, own.bytes, use);
    if (own.bytes == 0) return;
    stores_.bookStore(own.hop, own.bytes, now);
    copying_ = true;
  }

  // These deal `transferAt(0)` to `transferAt(count - 1)` over a job's sharers. Each job may have another count.
  template <class TransferAt>
  void loadEach(Sharer sharer, int count, hw::Use use, TransferAt transferAt) {
    deal(sharer, count, transferAt, [&](const Transfer& own) { load(own, use); });
  }
  template <class TransferAt>
  void storeEach(Sharer sharer, int count, hw::Use use, TransferAt transferAt) {
    deal(sharer, count, transferAt, [&](const Transfer& own) { store(own, use); });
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
  template <class TransferAt, class Make>
  static void deal(Sharer sharer, int count, TransferAt transferAt, Make make) {
    const auto isOwn = [&](int index) { return sharer.hasPart() && index < count; };
    LANEWAY_ROLLED
    for (int index = sharer.thread; Carrier::goesOn(isOwn(index)); index += sharer.threads)
      make(isOwn(index) ? transferAt(index) : Transfer{});
  }

  Carrier carrier_;
  bool copying_ = false;
  Pacer loads_;
  Pacer stores_;
};

// The transfer of a warp whose threads all name the same.
inline Transfer onceForWarp(const Transfer& common) { return common.onlyIf(leadsWarp()); }

}  // namespace laneway
