// The one signal of a low-latency call: each lane tells the same lane of every rank that its part has been sent.
//
// Calls alternate between two banks. A bank is free again two calls later, because every pair of ranks that are active
// for each other signals in every call, tokens or not. Sending never waits.
#pragma once

#include "jit_templates/ll/chunk.cuh"
#include "jit_templates/ll/parameters.h"
#include "jit_templates/lsa.cuh"
#include "jit_templates/wait.cuh"
#include "spec.h"

namespace laneway::ll {

// All calls that are not static are collective over the block.
class Exchange {
 public:
  // The block must synchronize before any other call.
  Exchange(const Common& common, Operation operation) : common_(common), peers_(common.peers), operation_(operation) {
    blockFor(kWarps, spec::kRanks, [&](int rank) {
      shared().controls[rank] = hw::peerWindow(peers_, rank);
      shared().inboxes[rank] = hw::windowOn(common.inbox.window, rank);
      if (spec::kMasks) shared().active[rank] = hw::peek(activeWord(rank)) != 0;
      shared().late[rank] = 0;
    });
    if (hw::warp() == kWarps - 1) startCall();
  }

  static bool failedAtEntry() { return shared().failedAtEntry; }
  static uint32_t call() { return shared().call; }
  static bool active(int rank) { return !spec::kMasks || shared().active[rank]; }
  // What the rank's flag said, or -1 if it is masked. Valid after `await`.
  static int32_t* batches() { return shared().batches; }

  // This call's region of `sender` in the inbox of `rank`.
  char* region(int rank, int sender) const { return inbox(rank) + regionOffset(sender); }
  static char* inbox(int rank) { return shared().inboxes[rank]; }
  uint64_t regionOffset(int sender) const { return (call() % 2 * spec::kRanks + sender) * common_.inbox.regionBytes; }

  // Deals the numbers below `jobs` to whichever warp is free. `queue` is 0 or 1, and each is used once.
  template <class Visit>
  static void forEachJob(int queue, int jobs, Visit visit) {
    LANEWAY_ROLLED
    for (int job = hw::warp(); job < jobs; job = nextJob(queue)) visit(job);
  }
  static int nextJob(int queue) {
    return static_cast<int>(hw::shuffle(leadsWarp() ? hw::add(&shared().nextJobs[queue], 1) : 0, 0));
  }

  // Says to each active rank that all which the block has written is there, and passes it `batchFor(rank)`.
  template <class BatchFor>
  void post(BatchFor batchFor) const {
    hw::syncBlock();
    fromLastWarp(spec::kRanks, [&](int rank) {
      const uint32_t words = common_.signature << kBatchBits | (batchFor(rank) & kBatchMask);
      if (active(rank)) hw::postFlag(flag(rank, peers_.rank, hw::block()), flagValue(call(), words));
    });
  }

  // Waits for every active rank. Returns false if the group has failed. With masks a late rank is masked instead, and
  // all blocks must agree on that, so each of them waits for all of its lanes.
  bool await() const {
    constexpr int kLanes = spec::kMasks ? NBLOCKS : 1;
    // With masks, other threads write the batches than `post` read them with.
    if constexpr (spec::kMasks) hw::syncBlock();
    fromLastWarp(spec::kRanks * kLanes, [&](int index) {
      const int sender = index % spec::kRanks;
      if (active(sender)) awaitFlag(sender, spec::kMasks ? index / spec::kRanks : hw::block());
    });
    hw::syncBlock();
    if constexpr (spec::kMasks) {
      blockFor(kWarps, spec::kRanks, [&](int sender) { settle(sender); });
      hw::syncBlock();
    }
    hw::letNextKernelLaunch();
    return shared().failed == 0;
  }

 private:
  static constexpr uint32_t kBatchMask = (1 << kBatchBits) - 1;

  struct Shared {
    char* controls[spec::kRanks];
    char* inboxes[spec::kRanks];
    int32_t batches[spec::kRanks];
    uint32_t late[spec::kRanks];
    int32_t nextJobs[2];
    uint32_t call;
    uint32_t failed;
    bool failedAtEntry;
    bool active[spec::kRanks];
  };
  static_assert(sizeof(Shared) <= kSharedStateBytes);
  static Shared& shared() { return *reinterpret_cast<Shared*>(hw::sharedMemory()); }

  // Like `blockFor`. The first warps have the first jobs, and can prepare them meanwhile.
  template <class Visit>
  static void fromLastWarp(int count, Visit visit) {
    constexpr int kThreads = kWarps * hw::kWarpWidth;
    LANEWAY_ROLLED
    for (int index = kThreads - 1 - threadInBlock(); index < count; index += kThreads) visit(index);
  }

  uint32_t* activeWord(int rank) const { return reinterpret_cast<uint32_t*>(&peers_.state->active[rank]); }
  uint64_t* ownWords(uint64_t offset) const { return reinterpret_cast<uint64_t*>(peers_.localWindow + offset); }
  uint64_t* flag(int rank, int sender, int lane) const {
    auto* flags = reinterpret_cast<uint64_t*>(shared().controls[rank] + common_.control.flags);
    return flags + (call() % 2 * spec::kRanks + sender) * common_.control.lanes + lane;
  }
  static int32_t batchIn(uint64_t value) {
    const uint32_t batch = value & kBatchMask;
    return batch == kBatchMask ? -1 : static_cast<int32_t>(batch);
  }

  // Collective over a warp. A rank joins the newest era that an active rank has announced; see masks.cu.
  void startCall() const {
    uint64_t* clocks = ownWords(common_.control.clocks);
    auto clock = hw::bitCast<Clock>(clocks[hw::block()]);
    const bool failedBefore = hasFailed(peers_);
    if (spec::kMasks && common_.sends) {
      int32_t ahead = 0;
      warpFor(spec::kRanks, [&](int rank) {
        const auto era = static_cast<uint32_t>(hw::loadFlag(ownWords(common_.control.eras) + rank));
        if (hw::peek(activeWord(rank)) != 0) ahead = greater(ahead, static_cast<int32_t>(era - clock.era));
      });
      const uint32_t era = clock.era + warpMax(ahead);
      // Eras start far apart, so that no flag of an earlier one is taken for a new one.
      if (era != clock.era) clock = {era * 0x9E3779B1, era};
    }
    hw::syncWarp();
    if (!leadsWarp()) return;
    clock.call += common_.sends ? 1 : 0;
    LANEWAY_ROLLED
    for (int lane = hw::block(); lane < common_.control.lanes; lane += NBLOCKS)
      clocks[lane] = hw::bitCast<uint64_t>(clock);
    shared().call = clock.call;
    shared().failedAtEntry = failedBefore;
    shared().failed = 0;
    shared().nextJobs[0] = shared().nextJobs[1] = kWarps;
  }

  void awaitFlag(int sender, int lane) const {
    uint64_t value = 0;
    WaitMeter meter(peers_, sender, lane);
    const bool came = awaitWhileAlive(sender, [&] {
      value = hw::loadFlag(flag(peers_.rank, sender, lane));
      return meter(value >> 32 == call()) || (spec::kMasks && hw::peek(&shared().late[sender]) != 0);
    });
    if (value >> 32 == call() && static_cast<uint32_t>(value) >> kBatchBits == common_.signature) {
      if (lane == hw::block()) shared().batches[sender] = batchIn(value);
    } else if constexpr (spec::kMasks) {
      hw::setBits(&shared().late[sender], 1);
    } else {
      report(peers_, {came ? IncidentKind::kMismatch : IncidentKind::kTimeout, operation_, sender, lane, call(), 0, 0});
      hw::setBits(&shared().failed, 1);
    }
  }

  // A rank that died in the last call may have signalled this rank but not the sender, which is then late through no
  // fault of its own. So a waiting rank sends pulses, and the deadline moves while they come from the call before.
  template <class Ready>
  bool awaitWhileAlive(int sender, Ready ready) const {
    constexpr int kPulsesPerTimeout = 4;
    uint64_t lastPulse = 0;
    LANEWAY_ROLLED
    for (int quiet = 0; quiet < kPulsesPerTimeout; ++quiet) {
      if (pollFor(peers_, peers_.timeoutNs / kPulsesPerTimeout, ready)) return true;
      if (hasFailed(peers_)) return false;
      const uint64_t pulse = exchangePulses(sender);
      if (pulse != lastPulse && pulse >> 32 == call() - 1) quiet = -1;
      lastPulse = pulse;
    }
    return false;
  }

  uint64_t exchangePulses(int sender) const {
    const uint64_t own = flagValue(call(), static_cast<uint32_t>(hw::nanoseconds() >> 10));
    LANEWAY_ROLLED
    for (int rank = 0; rank < spec::kRanks; ++rank) {
      auto* pulses = reinterpret_cast<uint64_t*>(shared().controls[rank] + common_.control.pulses);
      if (active(rank)) hw::postCredit(pulses + peers_.rank, own);
    }
    return hw::loadFlag(ownWords(common_.control.pulses) + sender);
  }

  // The first block to get here decides for all whether the sender counts in this call. It says so only if it has seen
  // all of the sender's flags, so the data of every lane is there.
  void settle(int sender) const {
    uint64_t* word = ownWords(common_.control.verdicts) + sender;
    const bool late = !active(sender) || shared().late[sender] != 0;
    uint64_t verdict = hw::loadFlag(word);
    if (verdict >> 32 != call()) {
      const uint64_t own = flagValue(call(), late ? 0 : 1);
      const uint64_t before = hw::compareExchange(word, verdict, own);
      if (before == verdict && late && active(sender)) maskRank(peers_, operation_, sender, call());
      verdict = before == verdict ? own : before;
    }
    if (verdict % 2 == 0) {
      shared().batches[sender] = -1;
    } else if (late) {
      shared().batches[sender] = batchIn(hw::loadFlag(flag(peers_.rank, sender, hw::block())));
    }
  }

  const Common& common_;
  const Peers& peers_;
  Operation operation_;
};

// This warp's list in shared memory, with room for an item for each column.
template <class Item>
Item* warpList(int topk) {
  static_assert(sizeof(Item) <= sizeof(Term));
  return reinterpret_cast<Item*>(hw::sharedMemory() + kSharedStateBytes + hw::warp() * topk * sizeof(Term));
}

// Collective over the warp. Lists, in column order, the items that `find(column, item)` finds, and returns their
// number.
template <class Item, class Find>
int listColumns(Item* list, int topk, Find find) {
  int listed = 0;
  LANEWAY_ROLLED
  for (int first = 0; first < topk; first += hw::kWarpWidth) {
    Item item{};
    const bool found = first + hw::thread() < topk && find(first + hw::thread(), item);
    const uint32_t finders = hw::ballot(found);
    if (found) list[listed + placeAmong(finders)] = item;
    listed += hw::countBits(finders);
  }
  hw::syncWarp();
  return listed;
}

// Deals out the pieces of this lane's tokens of every home, as `visit(home, chunk, token, piece)`. Each rank starts at
// the home after its own, so that no link is hot.
template <class Visit>
void forEachPiece(int queue, int rank, int pieces, bool mayShare, Visit visit) {
  int longest = 0;
  warpFor(spec::kRanks,
          [&](int home) { longest = greater(longest, chunkOf(Exchange::batches()[home], mayShare).tokens); });
  longest = static_cast<int>(warpMax(longest));
  Exchange::forEachJob(queue, longest * pieces * spec::kRanks, [&](uint32_t job) {
    const int home = static_cast<int>((job + rank + 1) % spec::kRanks);
    const int index = static_cast<int>(job / spec::kRanks / pieces);
    const Chunk chunk = chunkOf(Exchange::batches()[home], mayShare);
    if (index < chunk.tokens) visit(home, chunk, chunk.first + index, job / spec::kRanks - index * pieces);
  });
}

inline int32_t* rowsOf(const RowMap& map, int home, int token) {
  return map.rows + (static_cast<int64_t>(home) * map.maxTokens + token) * map.topk;
}

inline float weightAt(Weights weights, int64_t index) {
  if (!weights.narrow) return static_cast<const float*>(weights.data)[index];
  return hw::bitCast<float>(uint32_t{static_cast<const uint16_t*>(weights.data)[index]} << 16);
}

}  // namespace laneway::ll
