// The emulator's stand-in for jit_templates/hw/lsa.cuh.
#pragma once

#include "emulator/hardware.cuh"

namespace laneway::hw {

inline char* windowOn(const void* window, int place) { return emulator::useWindow(window, place); }

inline uint64_t windowKey(const Peers& /*peers*/, const void* window) { return emulator::windowNumber(window); }

class Barrier {
 public:
  Barrier(const DevCommBytes& devComm, int session)
      : devComm_(devComm.bytes),
        index_(session),
        session_(emulator::openSession(devComm_, session)),
        count_(*session_.epoch + 1) {
    syncWarp();
    if (thread() == 0) *session_.epoch = count_;
  }

  void arrive() const {
    for (int peer = thread(); peer < session_.ranks; peer += kWarpWidth) {
      uint32_t* inbox = emulator::sessionInbox(devComm_, index_, peer, session_.rank);
      emulator::checkAccess(inbox, sizeof(*inbox), sizeof(*inbox), Access::kFlag);
      __atomic_store_n(inbox, count_, __ATOMIC_RELEASE);
      emulator::progress();
    }
  }

  bool passed() const {
    for (int peer = thread(); peer < session_.ranks; peer += kWarpWidth) {
      const uint32_t seen = observe(emulator::sessionInbox(devComm_, index_, session_.rank, peer));
      if (static_cast<int32_t>(seen - count_) < 0) return false;
    }
    return true;
  }

 private:
  const void* devComm_;
  int index_;
  emulator::Session session_;
  uint32_t count_;
};

}  // namespace laneway::hw
