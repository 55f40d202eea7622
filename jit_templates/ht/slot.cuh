// One warp's piece of shared memory, through which it moves tiles: one load, any number of stores.
#pragma once

#include "jit_templates/ht/lane.cuh"

namespace laneway::ht {

// All calls are collective over the warp. Its leader issues the copies, since bulk groups belong to a thread.
class Slot {
 public:
  explicit Slot(const Tiling& tiling)
      : tiling_(tiling), tile_(hw::sharedMemory() + kSharedStateBytes + hw::warp() * tiling.slotBytes) {
    if (leadsWarp()) hw::initLoads(loadCounter());
    hw::syncWarp();
  }
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;
  ~Slot() { drain(); }

  char* tile() const { return tile_; }
  char* scales() const { return tile_ + tiling_.tileBytes; }
  float* weights() const { return reinterpret_cast<float*>(tile_ + tiling_.weightsOffset); }
  char* spare() const { return tile_ + tiling_.spareOffset; }
  uint32_t spareBytes() const { return tiling_.listOffset - tiling_.spareOffset; }
  int32_t* columns() const { return reinterpret_cast<int32_t*>(tile_ + tiling_.listOffset); }
  Term* terms() const { return reinterpret_cast<Term*>(tile_ + tiling_.listOffset); }
  Push* pushes() const { return reinterpret_cast<Push*>(tile_ + tiling_.listOffset); }

  // Waits until earlier stores and all threads have read the slot, so that it can be written.
  static void reclaim() {
    if (leadsWarp()) hw::awaitStoresRead();
    seal();
  }

  // Makes what the threads have written to the slot visible to each other and to the next store.
  static void seal() {
    hw::fenceSharedProxy();
    hw::syncWarp();
  }

  // Starts loads of `bytes` in all, which `issue(load)` names by calling `load(to, from, bytes)`. Until `endLoad` the
  // warp may fill the parts of the slot that they leave alone.
  template <class Issue>
  static void beginLoads(uint32_t bytes, hw::Use use, Issue issue) {
    reclaim();
    if (!leadsWarp()) return;
    hw::fenceGlobalProxy();
    hw::expectLoads(loadCounter(), bytes);
    issue([&](char* to, const char* from, uint32_t part) {
      if (part != 0) hw::bulkLoad(to, from, part, loadCounter(), use);
    });
  }
  static void beginLoad(char* to, const char* from, uint32_t bytes, hw::Use use) {
    beginLoads(bytes, use, [&](auto load) { load(to, from, bytes); });
  }
  void endLoad() { hw::awaitLoads(loadCounter(), rounds_++); }

  // Fills the record, or the bundle, with zeros.
  void clear() const {
    reclaim();
    warpFor(static_cast<int>(tiling_.spareOffset / kVectorBytes),
            [&](int index) { reinterpret_cast<hw::Vector*>(tile_)[index] = {}; });
    seal();
  }

  // `from` is in the slot.
  static void store(char* to, const char* from, uint32_t bytes, hw::Use use) {
    if (leadsWarp() && bytes != 0) hw::bulkStore(to, from, bytes, use);
  }

  // Waits until the stores have landed. Only then may a flag speak of them.
  static void drain() {
    if (!leadsWarp()) return;
    hw::awaitStoresLanded();
    hw::fenceGlobalProxy();
  }

 private:
  static uint64_t* loadCounter() { return &lane().loaded[hw::warp()]; }

  const Tiling& tiling_;
  char* tile_;
  uint32_t rounds_ = 0;
};

}  // namespace laneway::ht
