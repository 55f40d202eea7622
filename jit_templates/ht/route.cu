// Routing: every home publishes its picks and counts, and every rank turns those that name it into its row map.
//
// Calls alternate between two banks. A bank is free again two calls later, because every block signals and awaits
// every block of every rank in each call.
#include "jit_templates/ht/counters.cuh"
#include "jit_templates/ht/picks.cuh"
#include "jit_templates/ht/wait.cuh"

namespace laneway::ht {
namespace {

struct Shared {
  char* windows[spec::kRanks];
  int32_t batches[spec::kRanks];
  int32_t sentBefore[spec::kRanks];  // this rank's tokens for each rank in the chunks before this block's
  uint32_t call;
  uint32_t failed;
};
static_assert(sizeof(Shared) <= kSharedStateBytes);

Shared& shared() { return *reinterpret_cast<Shared*>(hw::sharedMemory()); }
uint32_t* scratch() { return reinterpret_cast<uint32_t*>(hw::sharedMemory() + kSharedStateBytes); }

// This call's bank in a window.
class Bank {
 public:
  explicit Bank(const RouteCall& call) : call_(call), bank_(static_cast<int>(shared().call % 2)) {}

  uint64_t* flag(int rank, int home, int block) const {
    return at<uint64_t>(rank, call_.layout.flags) + (bank_ * spec::kRanks + home) * NBLOCKS + block;
  }
  int32_t* counts(int home, int block) const {
    return at<int32_t>(home, call_.layout.counts) + (bank_ * NBLOCKS + block) * keyCount(call_.map);
  }
  uint64_t* picks(int home) const { return at<uint64_t>(home, call_.layout.picks) + bank_ * call_.layout.picksPerBank; }

 private:
  template <class Word>
  static Word* at(int rank, uint64_t offset) {
    return reinterpret_cast<Word*>(shared().windows[rank] + offset);
  }

  const RouteCall& call_;
  int bank_;
};

LANEWAY_APART void reportTimeout(const RouteCall& call) {
  const Bank bank(call);
  const uint32_t number = shared().call;
  const int peer = suspect(call.peers, [&](int home, int block) {
    return lesser<int64_t>(progressIn(number, hw::loadFlag(bank.flag(call.peers.rank, home, block))), 0);
  });
  report(call.peers, {IncidentKind::kTimeout, Operation::kRoute, peer, hw::block(), number, 0, 0});
}

// Tells every rank that this block's picks are ready and waits for all of theirs. The flag carries the batch's shape.
bool exchangeFlags(const RouteCall& call, const Bank& bank) {
  constexpr uint32_t kTopkUnit = 2 * kMaxTokens;
  const Peers& peers = call.peers;
  const uint32_t number = shared().call;
  const uint64_t own = flagValue(number, call.map.topk * kTopkUnit + call.tokens);
  blockFor(kMaxWarps, spec::kRanks, [&](int rank) { hw::postFlag(bank.flag(rank, peers.rank, hw::block()), own); });
  blockFor(kMaxWarps, spec::kRanks * NBLOCKS, [&](int index) {
    const int home = index / NBLOCKS;
    const int block = index % NBLOCKS;
    int64_t shape = 0;
    WaitMeter meter(peers, home, block);
    const bool came = await(peers, [&] {
      return meter((shape = progressIn(number, hw::loadFlag(bank.flag(peers.rank, home, block)))) >= 0);
    });
    if (!came) reportTimeout(call);
    const int64_t topk = shape / kTopkUnit;
    if (came && topk != call.map.topk) {
      report(peers, {IncidentKind::kMismatch, Operation::kRoute, home, block, number, topk, call.map.topk});
    }
    if (!came || topk != call.map.topk) hw::setBits(&shared().failed, 1);
    if (block == 0) shared().batches[home] = static_cast<int32_t>(shape % kTopkUnit);
  });
  hw::syncBlock();
  return shared().failed == 0;
}

// Where this block's chunk of each home starts under each of this rank's keys.
class Starts {
 public:
  // Collective over the block.
  Starts(const RouteCall& call, const Bank& bank)
      : map_(call.map),
        keys_(keysPerRank(call.map)),
        chunkStarts_(reinterpret_cast<int32_t*>(scratch())),
        totals_(chunkStarts_ + keyCount(call.map)),
        zoneStarts_(totals_ + keyCount(call.map)) {
    blockFor(kMaxWarps, keyCount(map_) + spec::kRanks, [&](int index) { sumChunks(bank, index, call.peers.rank); });
    hw::syncBlock();
    blockFor(kMaxWarps, keys_, [&](int key) { sumHomes(key); });
    hw::syncBlock();
    if (threadInBlock() == 0) placeZones();
    hw::syncBlock();
  }

  int32_t flatRow(int home, const Pick& pick) const {
    return chunkStarts_[home * keys_ + map_.localExperts] + static_cast<int32_t>(pick.rankPlace);
  }
  int32_t zoneRow(int home, int expert, const Pick& pick) const {
    return zoneStarts_[expert] + chunkStarts_[home * keys_ + expert] + static_cast<int32_t>(pick.expertPlace);
  }
  Zone zone(int expert) const { return {map_.expertMajor ? zoneStarts_[expert] : 0, totals_[expert]}; }
  int32_t totalRows() const { return (map_.expertMajor ? zoneStarts_ : totals_)[map_.localExperts]; }

 private:
  // The indices run over each home's keys for this rank, and then over this home's key for each rank.
  void sumChunks(const Bank& bank, int index, int rank) const {
    const int receiver = index - keyCount(map_);
    const int home = receiver < 0 ? index / keys_ : rank;
    const int key = receiver < 0 ? rank * keys_ + index % keys_ : receiver * keys_ + map_.localExperts;
    int32_t before = 0;
    int32_t total = 0;
    LANEWAY_UNROLL
    for (int block = 0; block < NBLOCKS; ++block) {
      const int32_t count = hw::loadPeer(bank.counts(home, block) + key);
      before += block < hw::block() ? count : 0;
      total += count;
    }
    if (receiver >= 0) {
      shared().sentBefore[receiver] = before;
      return;
    }
    chunkStarts_[index] = before;
    totals_[index] = total;
  }

  // Leaves the total over all homes in the first row of `totals_`.
  void sumHomes(int key) const {
    int32_t before = 0;
    for (int home = 0; home < spec::kRanks; ++home) {
      if (key == map_.localExperts && hw::block() == 0) map_.firstRows[home] = before;
      chunkStarts_[home * keys_ + key] += before;
      before += totals_[home * keys_ + key];
    }
    totals_[key] = before;
  }

  void placeZones() const {
    if (!map_.expertMajor) return;
    int32_t start = 0;
    for (int expert = 0; expert < map_.localExperts; ++expert) {
      zoneStarts_[expert] = start;
      start += paddedRows(map_, totals_[expert]);
    }
    zoneStarts_[map_.localExperts] = start;
  }

  const RowMap& map_;
  int keys_;
  int32_t* chunkStarts_;  // [home][key]
  int32_t* totals_;       // [home][key]
  int32_t* zoneStarts_;   // [expert], then the end
};

// Deals the homes over the warps. `visit(home, first, stride)` takes every `stride`-th item of the home from `first`.
template <class Visit>
void forEachHome(int rank, Visit visit) {
  constexpr int kWarpsPerHome = greater(kMaxWarps / spec::kRanks, 1);
  LANEWAY_ROLLED
  for (int share = hw::warp(); share < spec::kRanks * kWarpsPerHome; share += kMaxWarps) {
    visit((share + rank) % spec::kRanks, share / spec::kRanks * hw::kWarpWidth + hw::thread(),
          kWarpsPerHome * hw::kWarpWidth);
  }
}

void clearArrivals(const RouteCall& call) {
  forEachHome(call.peers.rank, [&](int home, int first, int stride) {
    const Chunk chunk = chunkOf(shared().batches[home]);
    LANEWAY_ROLLED
    for (int token = first; token < chunk.tokens; token += stride) {
      setArrival(call.map, home, chunk.first + token, kNoArrival);
    }
  });
}

// Notes where this rank's own tokens go, so that they can be written or read there.
void enterVisits(const RouteCall& call, const Bank& bank) {
  const RowMap& map = call.map;
  const Chunk chunk = chunkOf(call.tokens);
  blockFor(kMaxWarps, chunk.tokens * map.topk, [&](int index) {
    const auto pick = hw::bitCast<Pick>(hw::loadPeer(bank.picks(call.peers.rank) + chunk.first * map.topk + index));
    if (pick.leads == 0) return;
    const uint32_t rank = static_cast<uint32_t>(pick.key) / keysPerRank(map);
    visitOf(map, chunk.first + index / map.topk, pick.term) = {
        rank, static_cast<uint32_t>(shared().sentBefore[rank] + pick.rankPlace)};
  });
}

// Enters one pick into the row map. `index` counts the home's columns from its first token.
void enterPick(const RouteCall& call, const Starts& starts, int home, int index, const Pick& pick) {
  const RowMap& map = call.map;
  const int expert = static_cast<int>(pick.key) - call.peers.rank * keysPerRank(map);
  int32_t column = pick.key == kNoKey ? kNowhere : kElsewhere;
  if (within(expert, map.localExperts)) {
    const int32_t flatRow = starts.flatRow(home, pick);
    const bool dropped = flatRow >= map.capacity;
    column = map.expertMajor ? starts.zoneRow(home, expert, pick) : expert;
    if (pick.repeats != 0) column = repeatOf(static_cast<int>(pick.expertPlace));
    if (pick.leads != 0) {
      setArrival(map, home, index / map.topk,
                 {.row = map.expertMajor ? column : flatRow,
                  .term = static_cast<uint8_t>(pick.term),
                  .several = map.expertMajor && pick.several != 0,
                  .dropped = dropped});
    }
    const bool lost = map.expertMajor ? column >= (dropped ? 0 : map.capacity) : dropped && pick.leads != 0;
    if (lost) hw::tally(&call.peers.state->droppedRows, 1);
  }
  columnsOf(map, home, 0)[index] = column;
}

void enterPicks(const RouteCall& call, const Bank& bank, const Starts& starts) {
  // Each load crosses a link, so several are in flight at once.
  constexpr int kBatch = 8;
  forEachHome(call.peers.rank, [&](int home, int first, int stride) {
    const Chunk chunk = chunkOf(shared().batches[home]);
    const int end = (chunk.first + chunk.tokens) * call.map.topk;
    LANEWAY_ROLLED
    for (int index = chunk.first * call.map.topk + first; index < end; index += kBatch * stride) {
      uint64_t picks[kBatch] = {};
      LANEWAY_UNROLL
      for (int next = 0; next < kBatch; ++next) {
        if (index + next * stride < end) picks[next] = hw::loadPeer(bank.picks(home) + index + next * stride);
      }
      LANEWAY_UNROLL
      for (int next = 0; next < kBatch; ++next) {
        if (index + next * stride < end) {
          enterPick(call, starts, home, index + next * stride, hw::bitCast<Pick>(picks[next]));
        }
      }
    }
  });
}

// Collective over the block.
void writeSummary(const RouteCall& call, const Starts& starts) {
  const RowMap& map = call.map;
  blockFor(kMaxWarps, spec::kRanks, [&](int home) { map.batches[home] = shared().batches[home]; });
  blockFor(kMaxWarps, map.localExperts, [&](int expert) {
    map.zones[expert] = starts.zone(expert);
    hw::tally(call.peers.state->expertTokens() + expert, starts.zone(expert).count);
  });
  if (threadInBlock() == 0) {
    int32_t longestBatch = 0;
    for (const int32_t batch : shared().batches) longestBatch = greater(longestBatch, batch);
    *map.header = {map.stamp, shared().call, longestBatch, starts.totalRows()};
  }
  // Each thread reads back only what it wrote.
  writeCounters(kMaxWarps, map, call.counters);
}

// A trap may take the process down, so the host first gets a moment to say why.
LANEWAY_APART void trapOnOverflow(const RouteCall& call, int32_t rows) {
  constexpr uint64_t kMomentNs = 1'000'000'000;
  report(call.peers, {IncidentKind::kOverflow, Operation::kRoute, -1, 0, shared().call, rows, call.map.capacity});
  const uint64_t* logged = &call.peers.records[static_cast<int>(IncidentKind::kOverflow)].logged;
  const uint64_t start = hw::nanoseconds();
  while (hw::loadFlag(logged) == 0 && hw::nanoseconds() - start < kMomentNs) hw::pause();
  hw::trap();
}

}  // namespace

LANEWAY_KERNEL(route, kMaxWarps, RouteCall) {
  const Peers& peers = call.peers;
  blockFor(kMaxWarps, spec::kRanks, [&](int rank) { shared().windows[rank] = hw::peerWindow(peers, rank); });
  if (hw::warp() == kMaxWarps - 1 && leadsWarp()) {
    shared().failed = hasFailed(peers) ? 1 : 0;
    shared().call = ++reinterpret_cast<uint32_t*>(peers.localWindow + call.layout.calls)[hw::block()];
  }
  hw::syncBlock();
  if (shared().failed != 0) return;

  const Bank bank(call);
  ChunkOrder(call, shared().call, scratch()).write(bank.picks(peers.rank), bank.counts(peers.rank, hw::block()));
  if (!exchangeFlags(call, bank)) return;
  clearArrivals(call);
  const Starts starts(call, bank);
  enterPicks(call, bank, starts);
  if (!call.map.expertMajor) enterVisits(call, bank);
  if (hw::block() != NBLOCKS - 1) return;
  writeSummary(call, starts);
  if (call.trapOnOverflow && starts.totalRows() > call.map.capacity && threadInBlock() == 0) {
    trapOnOverflow(call, starts.totalRows());
  }
}

}  // namespace laneway::ht
