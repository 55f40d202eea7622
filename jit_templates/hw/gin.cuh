// Everything that the kernels ask of GIN, NCCL's way across the network. The emulator replaces this file.
//
// Messages land in any order, but for the signal of `signalAfterPuts`, which only a backend with spec::kOrdered has.
// One thread makes each call. A peer is named by its seat, and a signal belongs to one context. A call that sends
// takes one entry of a queue, and waits without a deadline while that is full. A context has one queue for each peer
// with spec::kQueuePerPeer, and otherwise one for all.
#pragma once

#include "jit_templates/hw/hardware.cuh"
#include "spec.h"

namespace laneway::hw {

// Copies bytes of a window to the same window of a peer. It sends what this thread has written or observed. Without
// spec::kOrdered it then adds 1 to the peer's signal, once they have landed.
LANEWAY_APART void put(const Peers& peers, int context, int seat, void* window, uint64_t to, uint64_t from,
                       uint32_t bytes, int signal);

// The same without a signal, a fence or a doorbell. It sends what this thread had written or observed before its last
// `releaseToNetwork`, and may not leave before the next `signalAfterPuts` to that peer.
LANEWAY_APART void queuePut(const Peers& peers, int context, int seat, uint64_t to, uint64_t from, uint32_t bytes);

// Adds 1 to a peer's signal once the context's earlier puts to it have landed, whichever threads made them.
LANEWAY_APART void signalAfterPuts(const Peers& peers, int context, int seat, int signal);

inline void releaseToNetwork() { __threadfence_system(); }

// Stores a word in a peer's part of the group's window, in one piece. It announces no other data.
LANEWAY_APART void putWord(const Peers& peers, int context, int seat, uint64_t to, uint64_t value);

// The low kSignalBits of one of this rank's signals, which start at 0. It acquires the puts that it counts.
LANEWAY_APART uint32_t readSignal(const Peers& peers, int context, int signal);

// The entries that a queue has for these calls.
LANEWAY_APART int queueDepth(const Peers& peers, int context, int seat);

// Marks the end of a queue, and tells whether all before a mark has left it. That takes a few milliseconds at most.
LANEWAY_APART QueueMark markQueue(const Peers& peers, int context, int seat);
LANEWAY_APART bool hasPassed(const Peers& peers, int context, QueueMark mark);

// Waits a few milliseconds at most for the messages so far to leave this rank, and says whether they have.
LANEWAY_APART bool flush(const Peers& peers, int context);

}  // namespace laneway::hw

// A group in one team makes none of these calls, and so need not wait for NVRTC to read their headers.
#ifdef LANEWAY_GIN_BACKEND

#include <stdint.h>
// That must come first; see lsa.cuh.
#include <nccl_device/impl/core__funcs.h>
#include <nccl_device/impl/gin__funcs.h>
#include <nccl_device/impl/ptr__funcs.h>

namespace laneway::hw {

using Gin = ncclGin_BackendOne<LANEWAY_GIN_BACKEND>;

#if NCCL_VERSION_CODE < NCCL_VERSION(2, 30, 7)
using StrongSignal = ncclGin_SignalAdd;
#else
using StrongSignal = ncclGin_StrongSignalAdd;
#endif

#if NCCL_GIN_EFA_GDA_ENABLE
inline ncclGin_WeakSignalAdd signalOfPut(int signal) { return {static_cast<ncclGinSignal_t>(signal), 1}; }
#else
inline ncclGin_None signalOfPut(int /*signal*/) { return {}; }
#endif

inline const ncclDevComm& devCommOf(const Peers& peers) {
  return *reinterpret_cast<const ncclDevComm*>(peers.state->devComm.bytes);
}
inline Gin ginOf(const Peers& peers, int context) { return {devCommOf(peers), context}; }

LANEWAY_APART void put(const Peers& peers, int context, int seat, void* window, uint64_t to, uint64_t from,
                       uint32_t bytes, int signal) {
  const auto known = static_cast<ncclWindow_t>(window);
  ginOf(peers, context)
      .put(ncclTeamWorld(devCommOf(peers)), seat, known, to, known, from, bytes, signalOfPut(signal), ncclGin_None{},
           ncclCoopThread{}, ncclGin_None{}, cuda::thread_scope_thread, cuda::thread_scope_system);
}

LANEWAY_APART void queuePut(const Peers& peers, int context, int seat, uint64_t to, uint64_t from, uint32_t bytes) {
  const auto known = static_cast<ncclWindow_t>(peers.window);
  ginOf(peers, context)
      .put(ncclTeamWorld(devCommOf(peers)), seat, known, to, known, from, bytes, ncclGin_None{}, ncclGin_None{},
           ncclCoopThread{}, ncclGin_None{}, cuda::thread_scope_system, cuda::thread_scope_system,
           ncclGinOptFlagsAggregateRequests);
}

LANEWAY_APART void signalAfterPuts(const Peers& peers, int context, int seat, int signal) {
  ginOf(peers, context)
      .signal(ncclTeamWorld(devCommOf(peers)), seat, StrongSignal{static_cast<ncclGinSignal_t>(signal), 1});
}

LANEWAY_APART void putWord(const Peers& peers, int context, int seat, uint64_t to, uint64_t value) {
  ginOf(peers, context)
      .putValue(ncclTeamWorld(devCommOf(peers)), seat, static_cast<ncclWindow_t>(peers.window), to, value);
}

LANEWAY_APART uint32_t readSignal(const Peers& peers, int context, int signal) {
  return static_cast<uint32_t>(ginOf(peers, context).readSignal(static_cast<ncclGinSignal_t>(signal), kSignalBits));
}

// NCCL has no call for this, so it is read from the backend's own state.
LANEWAY_APART int queueDepth(const Peers& peers, int context, [[maybe_unused]] int seat) {
  const auto backend = ginOf(peers, context)._makeCtx();
#if NCCL_GIN_PROXY_ENABLE
  return static_cast<const ncclGinProxyGpuCtx_t*>(backend.handle)[backend.contextId].queueSize;
#elif NCCL_GIN_GDAKI_ENABLE
  // Only low latency asks, and there a peer's number in the backend is its seat.
  return static_cast<const ncclGinGdakiGPUContext*>(backend.handle)[backend.contextId].gdqp[seat].sq_wqe_num;
#elif NCCL_GIN_GPI_ENABLE
  // Its flushes take entries too.
  return (1 << nccl::gin::gpi::gpi_gpu_channel_get_ptr(backend)->queue_.log_depth) / 2;
#else
  return nccl::gin::efa_gda::getDevHandle(backend)->data.sq_size;
#endif
}

#if NCCL_VERSION_CODE < NCCL_VERSION(2, 32, 0)
// These headers have no deadline, but with the abort flag set a wait gives up, silently, after 10,000 polls. Each of
// those is a load from beyond L1, so a wait that was much shorter than that has succeeded.
inline bool endsInTime(const Peers& peers, int context, ncclGinRequest_t& request) {
  constexpr uint64_t kSureNs = 500'000;
  ncclDevComm aborted = devCommOf(peers);
  aborted.abortFlag = &peers.state->one;
  const uint64_t start = nanoseconds();
  Gin(aborted, context).wait(request);
  return nanoseconds() - start <= kSureNs;
}
#endif

LANEWAY_APART QueueMark markQueue(const Peers& peers, int context, int seat) {
  ncclGinRequest_t request{};
  if constexpr (spec::kQueuePerPeer) ginOf(peers, context).flushAsync(ncclTeamWorld(devCommOf(peers)), seat, &request);
  return bitCast<QueueMark>(request);
}

LANEWAY_APART bool hasPassed(const Peers& peers, int context, QueueMark mark) {
  if constexpr (!spec::kQueuePerPeer) return flush(peers, context);
  auto request = bitCast<ncclGinRequest_t>(mark);
#if NCCL_VERSION_CODE < NCCL_VERSION(2, 32, 0)
  return endsInTime(peers, context, request);
#else
  return ginOf(peers, context).wait(request, ncclCoopThread{}, ncclGin_None{}, cuda::memory_order_acquire, 0) ==
         ncclSuccess;
#endif
}

LANEWAY_APART bool flush(const Peers& peers, int context) {
#if NCCL_VERSION_CODE < NCCL_VERSION(2, 32, 0)
  for (int seat = 0; seat < spec::kRanks; ++seat) {
    if (seat / spec::kTeamSize == peers.seat / spec::kTeamSize) continue;
    if (!spec::kAllPairs && seat % spec::kTeamSize != peers.seat % spec::kTeamSize) continue;
    ncclGinRequest_t request;
    ginOf(peers, context).flushAsync(ncclTeamWorld(devCommOf(peers)), seat, &request);
    if (!endsInTime(peers, context, request)) return false;
  }
  return true;
#else
  // GPI asks each peer in turn and starts over at every call, so one call must have time for them all.
  constexpr uint64_t kCyclesPerPeer = LANEWAY_GIN_BACKEND == NCCL_NET_DEVICE_GIN_GPI ? 50'000 : 0;
  constexpr uint64_t kCycles = 2'000'000 + kCyclesPerPeer * spec::kRanks;
  return ginOf(peers, context).flush(ncclCoopThread{}, cuda::memory_order_acquire, ncclGin_None{}, kCycles) ==
         ncclSuccess;
#endif
}

}  // namespace laneway::hw

#endif
