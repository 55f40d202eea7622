// Everything that the kernels ask of the GPU, as PTX. The emulator replaces this file, lsa.cuh and gin.cuh.
//
// The kernels use the instructions of LANEWAY_ARCH, which is 90 for sm_90. It is the GPU's own or an earlier one.
#pragma once

#include "jit_templates/hw/narrow_floats.cuh"
#include "jit_templates/parameters.h"

// Before sm_90 no kernel is launched early.
#if __CUDA_ARCH__ >= 900
#define LANEWAY_AWAIT_EARLIER_WORK asm volatile("griddepcontrol.wait;" ::: "memory")
#else
#define LANEWAY_AWAIT_EARLIER_WORK
#endif

// Defines a kernel whose argument is named `call`. It may be launched early, so it first waits for the work before it.
#define LANEWAY_KERNEL(name, warps, Call)                                                                              \
  __forceinline__ void name##Body(const Call& call);                                                                   \
  extern "C" __global__ void __launch_bounds__((warps) * kThreadsPerWarp, 1) name(const __grid_constant__ Call call) { \
    LANEWAY_AWAIT_EARLIER_WORK;                                                                                        \
    name##Body(call);                                                                                                  \
  }                                                                                                                    \
  __forceinline__ void name##Body(const Call& call)
// The same for a kernel that may run beside the one before it. It waits last, so that later work still follows both.
#define LANEWAY_EARLY_KERNEL(name, warps, Call)                                                                        \
  __forceinline__ void name##Body(const Call& call);                                                                   \
  extern "C" __global__ void __launch_bounds__((warps) * kThreadsPerWarp, 1) name(const __grid_constant__ Call call) { \
    name##Body(call);                                                                                                  \
    LANEWAY_AWAIT_EARLIER_WORK;                                                                                        \
  }                                                                                                                    \
  __forceinline__ void name##Body(const Call& call)
#define LANEWAY_UNROLL _Pragma("unroll")
// Left to itself the compiler unrolls short run-time loops 16 times, and the roles no longer fit the instruction cache.
#define LANEWAY_ROLLED _Pragma("unroll 1")
// A function that is called, not inlined: it stays out of the hot code, and NVRTC optimizes it once for all entries.
#define LANEWAY_APART __noinline__

namespace laneway::hw {

// Threads. Every thread of the warp or block must make a collective call, and the call orders their accesses.

constexpr int kWarpWidth = kThreadsPerWarp;
inline int thread() { return static_cast<int>(threadIdx.x % kWarpWidth); }
inline int warp() { return static_cast<int>(threadIdx.x / kWarpWidth); }
inline int warps() { return static_cast<int>(blockDim.x / kWarpWidth); }
inline int block() { return static_cast<int>(blockIdx.x); }
// Equal in all blocks of a launch, and different in launches that run at one time.
inline uint32_t launch() {
  uint64_t grid = 0;
  asm("mov.u64 %0, %%gridid;" : "=l"(grid));
  return static_cast<uint32_t>(grid);
}
inline void syncBlock() { __syncthreads(); }
inline void syncWarp() { __syncwarp(); }
inline uint32_t ballot(bool vote) {
  syncWarp();
  return __ballot_sync(~0U, vote);
}
inline uint32_t warpMin(uint32_t value) {
  syncWarp();
  return __reduce_min_sync(~0U, value);
}
inline uint32_t warpSum(uint32_t value) {
  syncWarp();
  return __reduce_add_sync(~0U, value);
}
template <class Word>
Word shuffle(Word value, int from) {
  return __shfl_sync(~0U, value, from);
}
// The threads that pass the same key as this one.
inline uint32_t match(uint32_t key) {
  syncWarp();
  return __match_any_sync(~0U, key);
}
inline int countBits(uint32_t bits) { return __popc(bits); }
inline int bitWidth(uint32_t number) { return 32 - __clz(number); }

inline uint64_t nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
// Called between two polls, to leave the issue slots to warps that have work.
inline void pause() { __nanosleep(100); }
// A wait that is expected to be short polls this often with a `spin` between, before it takes pauses.
constexpr int kEagerPolls = 256;
inline void spin() {}
// The polls between two looks at the clock.
constexpr uint32_t kPollsPerCheck = 64;
// Once every block has called this, the stream's next kernel may take SMs, even if it then waits for this one's end. So
// call it only once every peer has begun the call, since a peer may share the GPU and need those SMs.
inline void letNextKernelLaunch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
inline void trap() { __trap(); }

// Words that the threads of one GPU share.

inline char* sharedMemory() {
  extern __shared__ __align__(kLineBytes) char bytes[];
  return bytes;
}
inline uint32_t sharedAddress(const void* at) { return static_cast<uint32_t>(__cvta_generic_to_shared(at)); }

// Release and acquire among the threads of a block, on shared memory.
inline void announce(uint32_t* word, uint32_t value) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(sharedAddress(word)), "r"(value) : "memory");
}
// Says only that reads have ended. Their values have arrived, so unlike a release this waits for no other access.
inline void announceCredit(uint32_t* word, uint32_t value) {
  asm volatile("st.relaxed.cta.shared.u32 [%0], %1;" ::"r"(sharedAddress(word)), "r"(value) : "memory");
}
inline uint32_t observe(const uint32_t* word) {
  uint32_t value = 0;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(sharedAddress(word)) : "memory");
  return value;
}

// Atomic, and without order.
inline uint32_t peek(const uint32_t* word) { return *static_cast<const volatile uint32_t*>(word); }
inline uint64_t peek(const uint64_t* word) { return *static_cast<const volatile uint64_t*>(word); }
inline uint32_t exchange(uint32_t* word, uint32_t value) { return atomicExch(word, value); }
inline void setBits(uint32_t* word, uint32_t bits) { atomicOr(word, bits); }
inline void raiseTo(uint32_t* word, uint32_t least) { atomicMax(word, least); }
inline int32_t add(int32_t* word, int32_t amount) { return atomicAdd(word, amount); }
inline uint64_t add(uint64_t* word, uint64_t amount) {
  uint64_t before = 0;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;" : "=l"(before) : "l"(word), "l"(amount));
  return before;
}
// Nothing waits for this one.
inline void tally(uint64_t* word, uint64_t amount) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(word), "l"(amount));
}

inline void raiseTo(int64_t* word, int64_t least) {
  asm volatile("red.relaxed.gpu.global.max.s64 [%0], %1;" ::"l"(word), "l"(least));
}

// These have order within the GPU: the first acquires, the second releases, and the third does both.
inline void addAcquiring(uint64_t* word, uint64_t amount) {
  asm volatile("{ .reg .b64 before; atom.acquire.gpu.global.add.u64 before, [%0], %1; }" ::"l"(word), "l"(amount)
               : "memory");
}
inline void tallyInOrder(uint64_t* word, uint64_t amount) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(word), "l"(amount) : "memory");
}
inline uint32_t exchangeInOrder(uint32_t* word, uint32_t value) {
  uint32_t before = 0;
  asm volatile("atom.acq_rel.gpu.global.exch.b32 %0, [%1], %2;" : "=r"(before) : "l"(word), "r"(value) : "memory");
  return before;
}

// Release and acquire with another kernel on this GPU, which must be in the same memory synchronization domain.
inline void postSignal(int32_t* flag, int32_t value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}
inline int32_t loadSignal(const int32_t* flag) {
  int32_t value = 0;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

// Counts one block or row as finished and returns how many were before it, whose work it then sees.
inline uint32_t countFinished(uint32_t* word) {
  uint32_t before = 0;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(word) : "memory");
  return before;
}

inline uint32_t loadFinished(const uint32_t* word) {
  uint32_t value = 0;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

// Stores `value` if the word still is `expected`, and returns what it was. It acquires and releases within the GPU.
inline uint64_t compareExchange(uint64_t* word, uint64_t expected, uint64_t value) {
  uint64_t before = 0;
  asm volatile("atom.acq_rel.gpu.global.cas.b64 %0, [%1], %2, %3;"
               : "=l"(before)
               : "l"(word), "l"(expected), "l"(value)
               : "memory");
  return before;
}

// Entries of the row map. These are ordinary accesses, which the emulator counts.

template <class Word>
Word loadEntry(const Word* at) {
  return *at;
}
template <class Word>
void storeEntry(Word* at, Word value) {
  *at = value;
}

// Peers.

inline char* peerWindow(const Peers& peers, int place) { return peers.state->windows[place]; }

// Reads data in a window that a flag has announced.
template <class Word>
Word loadPeer(const Word* at) {
  return __ldcg(at);
}

// Writes data that a flag will announce.
template <class Word>
void storePeer(Word* at, Word value) {
  *at = value;
}

// Flags are polled in this rank's own memory only.
inline uint64_t loadFlag(const uint64_t* flag) {
  uint64_t value = 0;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}
// Whoever sees `value` also sees every write that this thread has made or observed.
inline void postFlag(uint64_t* flag, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}
// Says that reads have ended. Their values have already arrived, so this needs no fence and its round trip.
inline void postCredit(uint64_t* flag, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

// Rows.

// Whether bytes should stay in L2. The caller's tensors pass through once; a ring is read again at once. Bytes that are
// kept outlast all others, so their last reader must load them with kOnce.
enum class Use : uint8_t { kOnce, kAgain, kKept };

inline uint64_t cachePolicy(Use use) {
  uint64_t once = 0;
  uint64_t again = 0;
  uint64_t kept = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(again));
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(kept));
  if (use == Use::kKept) return kept;
  return use == Use::kOnce ? once : again;
}
// Saves writing a used line back to DRAM. It counts as a write of unknown bytes.
inline void discardLine(const char* at) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(at) : "memory"); }

struct alignas(kVectorBytes) Vector {
  uint32_t words[4];
};

inline Vector loadVector(const char* at, Use use) {
  Vector value;
  asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(value.words[0]), "=r"(value.words[1]), "=r"(value.words[2]), "=r"(value.words[3])
               : "l"(at), "l"(cachePolicy(use))
               : "memory");
  return value;
}
inline void storeVector(char* at, const Vector& value, Use use) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(at), "r"(value.words[0]),
               "r"(value.words[1]), "r"(value.words[2]), "r"(value.words[3]), "l"(cachePolicy(use))
               : "memory");
}
// A word that a peer writes while its owner polls it. Each of these is one access without order, which PTX makes atomic
// for scalars up to .b128. It would not for a vector of four .u32.
inline void postWhole(Vector* at, const Vector& value) {
  asm volatile(
      "{ .reg .b64 low, high; .reg .b128 all; mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4}; mov.b128 all, {low, high};"
      "st.relaxed.sys.global.b128 [%0], all; }" ::"l"(at),
      "r"(value.words[0]), "r"(value.words[1]), "r"(value.words[2]), "r"(value.words[3])
      : "memory");
}
inline Vector pollWhole(const Vector* at) {
  Vector value;
  asm volatile(
      "{ .reg .b64 low, high; .reg .b128 all; ld.relaxed.sys.global.b128 all, [%4]; mov.b128 {low, high}, all;"
      "mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
      : "=r"(value.words[0]), "=r"(value.words[1]), "=r"(value.words[2]), "=r"(value.words[3])
      : "l"(at)
      : "memory");
  return value;
}
inline void postWhole(uint32_t* at, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}
inline uint32_t pollWhole(const uint32_t* at) {
  uint32_t value = 0;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}
// The same as `loadVector` into shared memory, which takes no registers. A thread's fetches form groups, and
// it may read those of all but the latest `kPending`.
inline void fetchVector(Vector* to, const char* at, Use use) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(sharedAddress(to)), "l"(at),
               "l"(cachePolicy(use))
               : "memory");
}
inline void endFetchGroup() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
void awaitFetches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}
// For the few numbers beside each row. Left in L2 with the usual priority they cost a dispatch 2%.
inline void storeOnce(int64_t* at, int64_t value) {
  asm volatile("st.global.L2::cache_hint.s64 [%0], %1, %2;" ::"l"(at), "l"(value), "l"(cachePolicy(Use::kOnce))
               : "memory");
}
inline void storeOnce(float* at, float value) {
  asm volatile("st.global.L2::cache_hint.f32 [%0], %1, %2;" ::"l"(at), "f"(value), "l"(cachePolicy(Use::kOnce))
               : "memory");
}
// Into L1, where it stays until the next acquire.
inline void prefetchLine(const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }
// Into L2, where one instruction can do that.
inline void prefetch(const char* at, uint32_t bytes, Use use) {
#if LANEWAY_ARCH >= 90
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(at), "r"(bytes),
               "l"(cachePolicy(use)));
#endif
}

#if LANEWAY_ARCH >= 90
// Bulk copies go through another proxy than ordinary accesses. These fences order one kind against the other.
inline void fenceSharedProxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
inline void fenceGlobalProxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// `loaded` is a word of shared memory that counts finished rounds of loads. One round at a time may use it.
inline void initLoads(uint64_t* loaded) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(sharedAddress(loaded)) : "memory");
  fenceSharedProxy();
}
// Starts a round whose loads have this many bytes in all. Any threads of the warp may issue them.
inline void expectLoads(uint64_t* loaded, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(sharedAddress(loaded)), "r"(bytes)
               : "memory");
}
// With `shared::cluster` in place of `shared::cta`, sm_120 would call a routine of the driver, which takes gigabytes.
inline void bulkLoad(char* tray, const char* from, uint32_t bytes, uint64_t* loaded, Use use) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(
          sharedAddress(tray)),
      "l"(from), "r"(bytes), "r"(sharedAddress(loaded)), "l"(cachePolicy(use))
      : "memory");
}
// Collective over the warp.
inline void awaitLoads(uint64_t* loaded, uint32_t earlierRounds) {
  uint32_t done = 0;
  while (done == 0) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(sharedAddress(loaded)), "r"(earlierRounds % 2)
                 : "memory");
  }
  syncWarp();
}

inline void bulkStore(char* to, const char* tray, uint32_t bytes, Use use) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(to),
               "r"(sharedAddress(tray)), "r"(bytes), "l"(cachePolicy(use))
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
// This thread's bulk stores have read their tray. Their bytes may still be on the way, though on sm_90 the two waits
// are one instruction, so a tray is held for the whole round trip of its store.
inline void awaitStoresRead() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
inline void awaitStoresLanded() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
#endif

// a * b + c, rounded once.
inline float multiplyAdd(float a, float b, float c) { return __fmaf_rn(a, b, c); }

template <class To, class From>
To bitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

}  // namespace laneway::hw
