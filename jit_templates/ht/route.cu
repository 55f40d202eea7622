// Routing: every home publishes its picks and manifests, and every rank turns those that name it into its row map.
#include "jit_templates/ht/counters.cuh"
#include "jit_templates/ht/route_bank.cuh"

namespace laneway::ht {
namespace {

uint32_t* scratch() { return reinterpret_cast<uint32_t*>(hw::sharedMemory() + kSharedStateBytes); }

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
    blockFor(kMaxWarps, keyCount(map_) + (kAcrossTeams ? 0 : spec::kRanks),
             [&](int index) { sumChunks(bank, index, ownSeat(call.peers)); });
    hw::syncBlock();
    blockFor(kMaxWarps, keys_, [&](int key) { sumHomes(call.peers, key); });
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
  void sumChunks(const Bank& bank, int index, int self) const {
    const int receiver = index - keyCount(map_);
    const int home = receiver < 0 ? index / keys_ : self;
    const int key = receiver < 0 ? index % keys_ : map_.localExperts;
    int32_t before = 0;
    int32_t total = 0;
    LANEWAY_UNROLL
    for (int block = 0; block < NBLOCKS; ++block) {
      const auto count =
          static_cast<int32_t>(hw::loadPeer(bank.manifest(home, block, receiver < 0 ? self : receiver) + key));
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

  // Leaves the total over all homes in the first row of `totals_`. Rows are in the order of ranks, not of seats.
  void sumHomes(const Peers& peers, int key) const {
    int32_t before = 0;
    for (int rank = 0; rank < spec::kRanks; ++rank) {
      const int home = seatOf(peers, rank);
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

// Deals `kHomes` homes over the warps. `visit(number, first, stride)` takes the items of one in runs of a warp's width,
// from `first` and at a distance of `stride`.
template <int kHomes, class Visit>
void dealHomes(Visit visit) {
  constexpr int kWarpsPerHome = greater(kMaxWarps / kHomes, 1);
  LANEWAY_ROLLED
  for (int share = hw::warp(); share < kHomes * kWarpsPerHome; share += kMaxWarps)
    visit(share % kHomes, share / kHomes * hw::kWarpWidth, kWarpsPerHome * hw::kWarpWidth);
}

// Any block may set the bits of any token, but only once all blocks have passed their flags.
void clearHomes(const RowMap& map) {
  const Chunk chunk = chunkOf(map.maxTokens);
  blockFor(kMaxWarps, chunk.tokens * kHomeWords,
           [&](int word) { hw::storeEntry(homesOf(map, chunk.first) + word, 0U); });
}

// The homes on this rail have an entry for every token, since this rank stages or sums them all.
void clearRail(const RouteCall& call) {
  dealHomes<kTeams>([&](int team, int first, int stride) {
    const int home = railSeat(call.peers, team);
    const Chunk chunk = chunkOf(shared().batches[home]);
    LANEWAY_ROLLED
    for (int token = first + hw::thread(); token < chunk.tokens; token += stride) {
      setArrival(call.map, home, chunk.first + token, kNoArrival);
      if (relaysFor(call.peers, home)) termsWord(call.map, team, chunk.first + token) = 0;
    }
  });
}

// Notes where one of this rank's own tokens goes, so that it can be written or read there.
void enterVisit(const RowMap& map, int token, const Pick& pick) {
  const uint32_t rank = static_cast<uint32_t>(pick.key) / keysPerRank(map);
  visitOf(map, token, pick.term) = {rank, static_cast<uint32_t>(shared().sentBefore[rank] + pick.rankPlace)};
}

// Enters one pick into the row map. `index` counts the home's columns from its first token.
void enterPick(const RouteCall& call, const Starts& starts, int home, int index, const Pick& pick) {
  const RowMap& map = call.map;
  const int expert = static_cast<int>(pick.key) - ownSeat(call.peers) * keysPerRank(map);
  const bool inTeam = !kAcrossTeams || within(pick.key - ownTeam(call.peers) * keysPerTeam(map), keysPerTeam(map));
  int32_t column = inTeam ? kTeammate : kOtherTeam;
  if (pick.key == kNoKey) column = kNowhere;
  if (inTeam && pick.leads != 0 && pick.lastTerm != 0 && relaysFor(call.peers, home))
    termsWord(map, teamOf(home), index / map.topk) = pick.term + 1;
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
      const int bit = bitOfHome(home, ownSeat(call.peers));
      hw::setBits(homesOf(map, index / map.topk) + bit / kBitsPerWord, 1U << bit % kBitsPerWord);
    }
    const bool lost = map.expertMajor ? column >= (dropped ? 0 : map.capacity) : dropped && pick.leads != 0;
    if (lost) hw::tally(&call.peers.state->droppedRows, 1);
  }
  hw::storeEntry(columnsOf(map, home, 0) + index, column);
  if (!kAcrossTeams && !map.expertMajor && home == ownSeat(call.peers) && pick.leads != 0)
    enterVisit(map, index / map.topk, pick);
}

// Collective over the warp. Enters its share of the picks of those tokens of a home that `tokens` has, counted from
// `firstToken`.
void enterPicks(const RouteCall& call, const Bank& bank, const Starts& starts, int home, int firstToken,
                const WarpBitmap& tokens, int first, int stride) {
  // Each load crosses a link, so several are in flight at once.
  constexpr int kBatch = 4;
  const int topk = call.map.topk;
  const int end = tokens.count() * topk;
  LANEWAY_ROLLED
  for (; first < end; first += kBatch * stride) {
    int indices[kBatch];
    uint64_t picks[kBatch] = {};
    LANEWAY_UNROLL
    for (int next = 0; next < kBatch; ++next) {
      const int item = first + next * stride + hw::thread();
      const int token = firstToken + tokens.find(lesser(item, end - 1) / topk);
      indices[next] = item < end ? token * topk + item % topk : -1;
      if (item < end) picks[next] = hw::loadPeer(bank.picks(home) + indices[next]);
    }
    LANEWAY_UNROLL
    for (int next = 0; next < kBatch; ++next) {
      if (indices[next] >= 0) enterPick(call, starts, home, indices[next], hw::bitCast<Pick>(picks[next]));
    }
  }
}

// Collective over the block. Enters the tokens of its chunk of each home that come here, and all of those on this rail.
void enterHomes(const RouteCall& call, const Bank& bank, const Starts& starts) {
  const int self = ownSeat(call.peers);
  const auto enter = [&](int home, int first, int stride, auto tokensIn) {
    const Chunk chunk = chunkOf(shared().batches[home]);
    LANEWAY_ROLLED
    for (int word = 0; word * kBitsPerWord < chunk.tokens; word += hw::kWarpWidth) {
      const uint32_t all = bitsBelow(chunk.tokens, word + hw::thread());
      const WarpBitmap tokens(all == 0 ? 0 : all & tokensIn(word + hw::thread()));
      enterPicks(call, bank, starts, home, chunk.first + word * kBitsPerWord, tokens, first, stride);
    }
  };
  dealHomes<spec::kRanks>([&](int number, int first, int stride) {
    const int home = (number + self) % spec::kRanks;
    const uint32_t* visitors = bank.manifest(home, hw::block(), self) + keysPerRank(call.map);
    if (placeOf(home) != placeOf(self))
      enter(home, first, stride, [&](int word) { return hw::loadPeer(visitors + word); });
  });
  dealHomes<kTeams>([&](int team, int first, int stride) {
    enter(railSeat(call.peers, team), first, stride, [](int /*word*/) { return ~0U; });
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
    *map.header = {map.stamp, shared().call + call.peers.groupId, longestBatch, starts.totalRows()};
  }
  // Each thread reads back only what it wrote.
  writeCounters(kMaxWarps, map, call.counters);
}

// Collective over the block. Returns false if the group has failed.
bool buildRowMap(const RouteCall& call) {
  const Bank bank(call);
  const int self = ownSeat(call.peers);
  clearHomes(call.map);
  ChunkOrder(call, shared().call, scratch(), &shared().failedAlone)
      .write(bank.picks(self), bank.manifest(self, hw::block(), 0));
  if (shared().failedAlone != 0 || !bank.exchangeFlags()) return false;
  clearRail(call);
  const Starts starts(call, bank);
  enterHomes(call, bank, starts);
  if (hw::block() != NBLOCKS - 1) return true;
  writeSummary(call, starts);
  const int32_t rows = starts.totalRows();
  if (!call.trapOnOverflow || rows <= call.map.capacity) return true;
  const Incident overflow{IncidentKind::kOverflow, Operation::kRoute, -1, 0, shared().call, rows, call.map.capacity};
  if (threadInBlock() == 0 && failGroup(call.peers, overflow)) hw::trap();
  return false;
}

}  // namespace

LANEWAY_KERNEL(route, kMaxWarps, RouteCall) {
  const Peers& peers = call.peers;
  blockFor(kMaxWarps, spec::kTeamSize, [&](int place) { shared().windows[place] = hw::peerWindow(peers, place); });
  if (hw::warp() == kMaxWarps - 1 && leadsWarp()) {
    shared().failed = beginCountedCall(peers, Operation::kRoute, call.layout.calls, shared().call) ? 0 : 1;
    shared().failedAlone = 0;
  }
  hw::syncBlock();
  const bool succeeded = shared().failed == 0 && buildRowMap(call);
  hw::syncBlock();
  if (hw::warp() == 0) endCall(peers, succeeded, [&] { zeroCounters(call.map, call.counters); });
}

}  // namespace laneway::ht
