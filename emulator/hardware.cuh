// The hardware layer in plain C++. The emulator compiles the templates with this in place of
// jit_templates/hw/hardware.cuh, where each function is described.
#pragma once

#include "emulator/machine.h"
#include "emulator/narrow_floats.h"
#include "jit_templates/parameters.h"

#define LANEWAY_KERNEL(name, warps, Call) extern "C" __attribute__((visibility("default"))) void name(const Call& call)
#define LANEWAY_EARLY_KERNEL LANEWAY_KERNEL
#define LANEWAY_UNROLL
#define LANEWAY_ROLLED
#define LANEWAY_APART

namespace laneway::hw {

using emulator::Access;

using emulator::nanoseconds;
using emulator::pause;
using emulator::syncBlock;

constexpr int kWarpWidth = LANEWAY_WARP_WIDTH;
inline int thread() { return emulator::place().thread; }
inline int warp() { return emulator::place().warp; }
inline int warps() { return emulator::place().warps; }
inline int block() { return emulator::place().block; }
using emulator::launch;
// A poll takes up to 10 ms here.
constexpr uint32_t kPollsPerCheck = 2;
constexpr int kEagerPolls = 2;
inline void spin() { pause(); }
inline void syncWarp() { emulator::exchangeInWarp(0); }
inline uint32_t ballot(bool vote) {
  const uint64_t* votes = emulator::exchangeInWarp(vote ? 1 : 0);
  uint32_t bits = 0;
  for (int index = 0; index < kWarpWidth; ++index) bits |= static_cast<uint32_t>(votes[index]) << index;
  return bits;
}
inline uint32_t warpMin(uint32_t value) {
  const uint64_t* values = emulator::exchangeInWarp(value);
  for (int index = 0; index < kWarpWidth; ++index) {
    if (values[index] < value) value = static_cast<uint32_t>(values[index]);
  }
  return value;
}
inline uint32_t warpSum(uint32_t value) {
  const uint64_t* values = emulator::exchangeInWarp(value);
  uint64_t sum = 0;
  for (int index = 0; index < kWarpWidth; ++index) sum += values[index];
  return static_cast<uint32_t>(sum);
}
template <class Word>
Word shuffle(Word value, int from) {
  return static_cast<Word>(emulator::exchangeInWarp(value)[from]);
}
inline uint32_t match(uint32_t key) {
  const uint64_t* keys = emulator::exchangeInWarp(key);
  uint32_t bits = 0;
  for (int index = 0; index < kWarpWidth; ++index) bits |= (keys[index] == key ? 1U : 0U) << index;
  return bits;
}
inline int bitWidth(uint32_t number) { return number == 0 ? 0 : 32 - __builtin_clz(number); }
inline int countBits(uint32_t bits) { return __builtin_popcount(bits); }
inline void letNextKernelLaunch() {}
inline void trap() { emulator::refuse("the kernel trapped"); }

inline char* sharedMemory() { return emulator::place().sharedMemory; }
inline void announce(uint32_t* word, uint32_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
  emulator::progress();
}
inline void announceCredit(uint32_t* word, uint32_t value) { announce(word, value); }
inline uint32_t observe(const uint32_t* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
inline uint32_t peek(const uint32_t* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
inline uint64_t peek(const uint64_t* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
inline uint32_t exchange(uint32_t* word, uint32_t value) { return __atomic_exchange_n(word, value, __ATOMIC_RELAXED); }
inline void setBits(uint32_t* word, uint32_t bits) { __atomic_fetch_or(word, bits, __ATOMIC_RELAXED); }
inline int32_t add(int32_t* word, int32_t amount) { return __atomic_fetch_add(word, amount, __ATOMIC_RELAXED); }
inline uint64_t add(uint64_t* word, uint64_t amount) { return __atomic_fetch_add(word, amount, __ATOMIC_RELAXED); }
inline void addAcquiring(uint64_t* word, uint64_t amount) { __atomic_fetch_add(word, amount, __ATOMIC_SEQ_CST); }
inline void tallyInOrder(uint64_t* word, uint64_t amount) {
  emulator::release();
  __atomic_fetch_add(word, amount, __ATOMIC_RELEASE);
}
inline uint32_t exchangeInOrder(uint32_t* word, uint32_t value) {
  return __atomic_exchange_n(word, value, __ATOMIC_ACQ_REL);
}
inline void tally(uint64_t* word, uint64_t amount) { __atomic_fetch_add(word, amount, __ATOMIC_RELAXED); }
template <class Word>
void raiseTo(Word* word, Word least) {
  Word seen = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (seen < least && !__atomic_compare_exchange_n(word, &seen, least, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}
inline void postSignal(int32_t* flag, int32_t value) {
  emulator::checkSignal(flag);
  __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}
inline int32_t loadSignal(const int32_t* flag) {
  emulator::checkSignal(flag);
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}
inline uint32_t loadFinished(const uint32_t* word) { return observe(word); }
inline uint64_t compareExchange(uint64_t* word, uint64_t expected, uint64_t value) {
  __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  return expected;
}
inline uint32_t countFinished(uint32_t* word) {
  emulator::release();
  return __atomic_fetch_add(word, 1, __ATOMIC_ACQ_REL);
}

template <class Word>
Word loadEntry(const Word* at) {
  emulator::countEntry(at, sizeof(Word));
  return *at;
}
template <class Word>
void storeEntry(Word* at, Word value) {
  emulator::countEntry(at, sizeof(Word));
  *at = value;
}

inline char* peerWindow(const Peers& peers, int place) {
  emulator::useWindow(peers.window, place);
  return peers.state->windows[place];
}

template <class Word>
Word loadPeer(const Word* at) {
  emulator::checkAccess(at, sizeof(Word), sizeof(Word), Access::kLoad);
  return *at;
}

template <class Word>
void storePeer(Word* at, Word value) {
  if (!emulator::holdsStore(at, &value, sizeof(Word))) *at = value;
}

inline uint64_t loadFlag(const uint64_t* flag) {
  emulator::checkAccess(flag, sizeof(*flag), sizeof(*flag), Access::kPoll);
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}
// To ThreadSanitizer a credit is a release too, since it cannot order reads alone.
inline void postCredit(uint64_t* flag, uint64_t value) {
  emulator::checkAccess(flag, sizeof(*flag), sizeof(*flag), Access::kFlag);
  __atomic_store_n(flag, value, __ATOMIC_RELEASE);
  emulator::progress();
}
inline void postFlag(uint64_t* flag, uint64_t value) {
  emulator::release();
  postCredit(flag, value);
}

enum class Use : uint8_t { kOnce, kAgain, kKept };

inline void discardLine(const char* at) {
  emulator::checkAccess(at, kLineBytes, kLineBytes, Access::kStore);
  __builtin_memset(const_cast<char*>(at), 0xFF, kLineBytes);
}

struct alignas(kVectorBytes) Vector {
  uint32_t words[4];
};

inline Vector loadVector(const char* at, Use /*use*/) {
  emulator::checkAccess(at, kVectorBytes, kVectorBytes, Access::kLoad);
  return *reinterpret_cast<const Vector*>(at);
}
inline void storeVector(char* at, const Vector& value, Use /*use*/) { storePeer(reinterpret_cast<Vector*>(at), value); }
template <class Word>
void postWhole(Word* at, const Word& value) {
  emulator::postWhole(at, &value, sizeof(Word));
}
// The last 32 bits land last, so the others are at least as new.
template <class Word>
Word pollWhole(const Word* at) {
  emulator::checkAccess(at, sizeof(Word), sizeof(Word), Access::kPoll);
  uint32_t parts[sizeof(Word) / 4];
  for (int part = sizeof(Word) / 4 - 1; part >= 0; --part)
    parts[part] = __atomic_load_n(reinterpret_cast<const uint32_t*>(at) + part, __ATOMIC_ACQUIRE);
  return __builtin_bit_cast(Word, parts);
}
inline void fetchVector(Vector* to, const char* at, Use use) { *to = loadVector(at, use); }
inline void endFetchGroup() {}
template <int kPending>
void awaitFetches() {}
inline void storeOnce(int64_t* at, int64_t value) { storePeer(at, value); }
inline void storeOnce(float* at, float value) { storePeer(at, value); }

inline void prefetchLine(const void* at) { emulator::checkAccess(at, 1, 1, Access::kLoad); }
inline void prefetch(const char* at, uint32_t bytes, Use /*use*/) {
  emulator::checkAccess(at, bytes, kVectorBytes, Access::kLoad);
}

#if LANEWAY_ARCH >= 90
inline void fenceSharedProxy() {}
inline void fenceGlobalProxy() {}

// The word holds the rounds above the bytes that the latest still lacks.
inline void initLoads(uint64_t* loaded) { *loaded = 0; }
inline void expectLoads(uint64_t* loaded, uint32_t bytes) { tally(loaded, uint64_t{1} << 32 | bytes); }
inline void bulkLoad(char* tray, const char* from, uint32_t bytes, uint64_t* loaded, Use /*use*/) {
  tally(loaded, -uint64_t{bytes});
  emulator::bulkLoad(tray, from, bytes);
}
inline void awaitLoads(const uint64_t* loaded, uint32_t earlierRounds) {
  syncWarp();
  if (thread() == 0 && *loaded != uint64_t{earlierRounds + 1} << 32) {
    emulator::refuse("a warp awaits other loads than it issued");
  }
  emulator::finishLoads();
  syncWarp();
}
inline void bulkStore(char* to, const char* tray, uint32_t bytes, Use /*use*/) { emulator::bulkStore(to, tray, bytes); }
inline void awaitStoresRead() { emulator::finishStoreReads(); }
inline void awaitStoresLanded() { emulator::finishStores(); }
#endif

inline uint32_t packBf16(float low, float high) {
  return emulator::narrowBf16(low) | uint32_t{emulator::narrowBf16(high)} << 16;
}
inline uint32_t packFp16(float low, float high) {
  return emulator::narrowFp16(low) | uint32_t{emulator::narrowFp16(high)} << 16;
}
using emulator::widenFp16;
inline float widenBf16(uint32_t half) { return __builtin_bit_cast(float, half << 16); }
inline uint32_t addBf16(uint32_t a, uint32_t b) {
  return packBf16(widenBf16(a) + widenBf16(b), widenBf16(a >> 16) + widenBf16(b >> 16));
}
inline uint32_t addFp16(uint32_t a, uint32_t b) {
  return packFp16(widenFp16(a) + widenFp16(b), widenFp16(a >> 16) + widenFp16(b >> 16));
}
inline uint32_t largerBf16Sizes(uint32_t a, uint32_t b) {
  const auto larger = [&](int shift) {
    const uint32_t first = a >> shift & 0x7FFF;
    const uint32_t second = b >> shift & 0x7FFF;
    return (first > 0x7F80 || (second <= 0x7F80 && second > first) ? second : first) << shift;
  };
  return larger(0) | larger(16) | ((a ^ b) & 0x80008000);
}
inline float multiplyAdd(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

template <class To, class From>
To bitCast(From from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace laneway::hw
