// The instructions under a `Copy`, which says what each step guarantees. From sm_90 on a thread hands its bytes to the
// copy engine. Before that the whole warp moves them, for one thread after another.
#pragma once

#include "jit_templates/group/threads.cuh"

namespace laneway {

#if LANEWAY_ARCH >= 90

class Carrier {
 public:
  Carrier() = default;
  explicit Carrier(uint64_t* counter) : counter_(counter) {
    if (leadsWarp()) hw::initLoads(counter);
    hw::fenceGlobalProxy();
    hw::syncWarp();
  }

  static void seal() {
    hw::fenceSharedProxy();
    hw::syncWarp();
  }
  static void passAcquiresOn() { hw::fenceGlobalProxy(); }
  static void awaitStoresRead() { hw::awaitStoresRead(); }
  // PTX ends each bulk copy with a proxy fence, so none is needed here.
  static void awaitStores() { hw::awaitStoresLanded(); }

  void beginLoads(uint32_t bytes) const {
    const uint32_t all = hw::warpSum(bytes);
    if (leadsWarp()) hw::expectLoads(counter_, all);
  }
  void load(char* to, const char* from, uint32_t bytes, hw::Use use) const {
    if (bytes != 0) hw::bulkLoad(to, from, bytes, counter_, use);
  }
  void endLoads() { hw::awaitLoads(counter_, rounds_++); }
  static void store(char* to, const char* from, uint32_t bytes, hw::Use use) {
    if (bytes != 0) hw::bulkStore(to, from, bytes, use);
  }

  // Whether a thread must come to another `load` or `store`, given whether it has one of its own to make.
  static bool goesOn(bool own) { return own; }

 private:
  uint64_t* counter_ = nullptr;
  uint32_t rounds_ = 0;
};

#else

// Its stores are ordinary ones, and end with a barrier of the warp. So any later release by the warp covers them.
class Carrier {
 public:
  Carrier() = default;
  explicit Carrier(uint64_t* /*counter*/) {}

  static void seal() { hw::syncWarp(); }
  static void passAcquiresOn() {}
  static void awaitStoresRead() {}
  static void awaitStores() {}

  static void beginLoads(uint32_t /*bytes*/) {}
  static void load(char* to, const char* from, uint32_t bytes, hw::Use use) {
    inTurn(to, from, bytes, [use](char* tray, const char* source, uint32_t end) {
      LANEWAY_ROLLED
      for (uint32_t at = hw::thread() * kVectorBytes; at < end; at += kStride)
        hw::fetchVector(reinterpret_cast<hw::Vector*>(tray + at), source + at, use);
    });
  }
  static void endLoads() {
    hw::endFetchGroup();
    hw::awaitFetches<0>();
    hw::syncWarp();
  }
  static void store(char* to, const char* from, uint32_t bytes, hw::Use use) {
    inTurn(to, from, bytes, [use](char* target, const char* tray, uint32_t end) {
      constexpr uint32_t kVectors = 4;
      LANEWAY_ROLLED
      for (uint32_t at = hw::thread() * kVectorBytes; at < end; at += kVectors * kStride) {
        hw::Vector held[kVectors] = {};
        LANEWAY_UNROLL
        for (uint32_t next = 0; next < kVectors; ++next) {
          if (at + next * kStride < end) held[next] = *reinterpret_cast<const hw::Vector*>(tray + at + next * kStride);
        }
        LANEWAY_UNROLL
        for (uint32_t next = 0; next < kVectors; ++next) {
          if (at + next * kStride < end) hw::storeVector(target + at + next * kStride, held[next], use);
        }
      }
    });
    hw::syncWarp();
  }

  static bool goesOn(bool own) { return !warpAll(!own); }

 private:
  static constexpr uint32_t kStride = hw::kWarpWidth * kVectorBytes;

  // Begins with a barrier, so the bytes may be those that other threads have just read or written.
  template <class Move>
  static void inTurn(char* to, const char* from, uint32_t bytes, Move move) {
    LANEWAY_ROLLED
    for (uint32_t owners = hw::ballot(bytes != 0); owners != 0; owners &= owners - 1) {
      const int owner = firstAmong(owners);
      char* target = pointerOf(to, owner);
      const char* source = pointerOf(const_cast<char*>(from), owner);
      move(target, source, hw::shuffle(bytes, owner));
    }
  }
};

#endif

}  // namespace laneway
