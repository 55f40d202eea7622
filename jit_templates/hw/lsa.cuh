// Everything that the kernels ask of NCCL inside a team. Its headers take NVRTC a second, so only their users include
// it.
#pragma once

#include "spec.h"
// That chooses the GIN backend, which NCCL's headers ask for.
#include <stdint.h>
// That must come first: nccl.h includes it inside extern "C", where its templates would not compile.
#include <nccl_device/impl/core__funcs.h>
#include <nccl_device/impl/lsa_barrier__funcs.h>
#include <nccl_device/impl/ptr__funcs.h>

#include "jit_templates/hw/hardware.cuh"

namespace laneway::hw {

// Where a teammate's part of any window lies.
inline char* windowOn(void* window, int place) {
  return static_cast<char*>(ncclGetLsaPointer(static_cast<ncclWindow_t>(window), 0, place));
}

// Equal on two ranks only if they name the same window: NCCL gives each one place in the address space of every rank.
inline uint64_t windowKey(const Peers& peers, void* window) { return windowOn(window, 0) - windowOn(peers.window, 0); }

// One warp's use of an LSA barrier session. It orders earlier reads before the peers' later writes, and carries no
// data. Every thread constructs it and arrives, then polls `passed` until that is true once.
class Barrier {
 public:
  Barrier(const DevCommBytes& devComm, int session)
      : session_(Pollers{}, *reinterpret_cast<const ncclDevComm*>(devComm.bytes), ncclTeamTagLsa(), session) {
    static_assert(sizeof(ncclDevComm) <= sizeof(devComm));
    syncWarp();
  }
  void arrive() { session_.arrive(Pollers{}, cuda::memory_order_relaxed); }
  bool passed() { return session_.wait(Pollers{}, cuda::memory_order_acquire, 0) == ncclSuccess; }

 private:
  // A warp whose threads share out the peers but poll on their own, so that the deadline stays with the caller.
  struct Pollers {
    static int thread_rank() { return thread(); }  // NOLINT(readability-identifier-naming): NCCL's name
    static int size() { return kWarpWidth; }
    static void sync() {}
  };
  ncclLsaBarrierSession<Pollers> session_;
};

}  // namespace laneway::hw
