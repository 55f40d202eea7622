// Routing: every home publishes its picks and manifests, and every rank turns those that name it into its row map.
#include "jit_templates/ht/counters.cuh"
#include "jit_templates/ht/quotas.cuh"

namespace laneway::ht {
namespace {

uint32_t* scratch() { return reinterpret_cast<uint32_t*>(Lane::room()); }

// Where this lane's run of each home starts under each of this rank's keys.
class Starts {
 public:
  // Collective over the lane.
  Starts(const RouteCall& call, const Bank& bank)
      : map_(call.map),
        keys_(keysPerRank(call.map)),
        runStarts_(reinterpret_cast<int32_t*>(scratch())),
        totals_(runStarts_ + keyCount(call.map)),
        zoneStarts_(totals_ + keyCount(call.map)) {
    Lane::deal(keyCount(map_) + (kAcrossTeams ? 0 : spec::kRanks), [&](int index) { sumRuns(call, bank, index); });
    Lane::sync();
    Lane::deal(keys_, [&](int key) { sumHomes(call, key); });
    Lane::sync();
    if (!map_.expertMajor && call.more.expertEnds.data == nullptr) return;
    if (Lane::warp() == 0) placeZones();
    Lane::sync();
  }

  int32_t flatRow(int home, const Pick& pick) const {
    return runStarts_[home * keys_ + map_.localExperts] + static_cast<int32_t>(pick.earlierOfRank);
  }
  int32_t zoneRow(int home, int expert, const Pick& pick) const {
    return zoneStarts_[expert] + runStarts_[home * keys_ + expert] + static_cast<int32_t>(pick.earlierOfExpert);
  }
  Zone zone(int expert) const { return {map_.expertMajor ? zoneStarts_[expert] : 0, totals_[expert]}; }
  int32_t endOf(int expert) const { return zoneStarts_[expert] + totals_[expert]; }
  int32_t totalRows() const { return (map_.expertMajor ? zoneStarts_ : totals_)[map_.localExperts]; }

 private:
  // The indices run over each home's keys for this rank, and then over this home's key for each rank.
  void sumRuns(const RouteCall& call, const Bank& bank, int index) const {
    const int self = ownSeat(call.peers);
    const int receiver = index - keyCount(map_);
    const int home = receiver < 0 ? call.byKeysPerRank.divide(index) : self;
    const int key = receiver < 0 ? index - home * keys_ : map_.localExperts;
    int32_t before = 0;
    int32_t total = 0;
    LANEWAY_UNROLL
    for (int lane = 0; lane < Lane::kCount; ++lane) {
      const auto count =
          static_cast<int32_t>(hw::loadPeer(bank.manifest(home, lane, receiver < 0 ? self : receiver) + key));
      before += lane < Lane::number() ? count : 0;
      total += count;
    }
    if (receiver >= 0) {
      routing().sentBefore[receiver] = before;
      return;
    }
    runStarts_[index] = before;
    totals_[index] = total;
  }

  // Leaves the total over all homes in the first row of `totals_`. Rows are in the order of ranks, not of seats.
  void sumHomes(const RouteCall& call, int key) const {
    const bool writes = key == map_.localExperts && Lane::number() == 0;
    int32_t before = 0;
    for (int rank = 0; rank < spec::kRanks; ++rank) {
      const int home = seatOf(call.peers, rank);
      if (writes) map_.firstRows[home] = before;
      runStarts_[home * keys_ + key] += before;
      before += totals_[home * keys_ + key];
      if (writes && call.more.rankEnds != nullptr) call.more.rankEnds[rank] = before;
    }
    totals_[key] = before;
  }

  // Collective over a warp.
  void placeZones() const {
    int32_t start = 0;
    LANEWAY_ROLLED
    for (int first = 0; first < map_.localExperts; first += hw::kWarpWidth) {
      const int expert = first + hw::thread();
      const int32_t rows = expert < map_.localExperts ? paddedRows(map_, totals_[expert]) : 0;
      const int32_t end = start + sumThroughThread(rows);
      if (expert < map_.localExperts) zoneStarts_[expert] = end - rows;
      start = hw::shuffle(end, hw::kWarpWidth - 1);
    }
    if (leadsWarp()) zoneStarts_[map_.localExperts] = start;
  }

  const RowMap& map_;
  int keys_;
  int32_t* runStarts_;   // [home][key]
  int32_t* totals_;      // [home][key]
  int32_t* zoneStarts_;  // [expert], then the end
};

// One warp's part of a home: runs of a warp's width of its items, from `first` and at a distance of `stride`.
struct Share {
  int home;
  bool onRail;
  int first;
  int stride;
};

// Every token of a home on this rail is entered, and in a large team few of any other, so those homes have more warps.
constexpr int kSharesPerHome = greater(kMaxWarps / spec::kRanks, 1);
constexpr int kSharesOnRail = greater(kSharesPerHome, lesser(spec::kTeamSize / 2, 4));
constexpr int kRailShares = kTeams * kSharesOnRail;
constexpr int kOffRailHomes = spec::kRanks - kTeams;
constexpr int kShares = kRailShares + kOffRailHomes * kSharesPerHome;

// The shares of the rail come first. The other homes start after this rank, so that none is hot.
Share shareAt(const Peers& peers, int index) {
  if (kOffRailHomes == 0 || index < kRailShares)
    return {railSeat(peers, index % kTeams), true, index / kTeams * hw::kWarpWidth, kSharesOnRail * hw::kWarpWidth};
  const int number = (index - kRailShares) / kSharesPerHome;
  const int place = (ownPlace(peers) + 1 + number / kTeams) % spec::kTeamSize;
  return {seatAt(number % kTeams, place), false, (index - kRailShares) % kSharesPerHome * hw::kWarpWidth,
          kSharesPerHome * hw::kWarpWidth};
}

// Any lane may set the bits of any token, but only once all lanes have passed their flags.
void clearHomes(const RowMap& map) {
  const Run run = Lane::runOf(map.maxTokens);
  Lane::deal(run.tokens * kHomeWords, [&](int word) { hw::storeEntry(homesOf(map, run.first) + word, 0U); });
}

// The homes on this rail have an entry for every token, since this rank stages or sums them all.
void clearRail(const RouteCall& call) {
  LANEWAY_ROLLED
  for (int index = Lane::warp(); index < kRailShares; index += kMaxWarps) {
    const Share share = shareAt(call.peers, index);
    const Run run = Lane::runOf(routing().batches[share.home]);
    LANEWAY_ROLLED
    for (int token = share.first + hw::thread(); token < run.tokens; token += share.stride) {
      setArrival(call.map, share.home, run.first + token, kNoArrival);
      if (relaysFor(call.peers, share.home)) termsWord(call.map, teamOf(share.home), run.first + token) = 0;
    }
  }
}

// Notes where one of this rank's own tokens goes, so that it can be written or read there.
void enterVisit(const RouteCall& call, int token, const Pick& pick) {
  const uint32_t rank = call.byKeysPerRank.divide(static_cast<uint32_t>(pick.key));
  visitOf(call.map, token, pick.term) = {rank, static_cast<uint32_t>(routing().sentBefore[rank] + pick.earlierOfRank)};
}

// Enters one pick into the row map. `index` counts the home's columns from its first token.
void enterPick(const RouteCall& call, const Starts& starts, int home, int index, const Pick& pick) {
  const RowMap& map = call.map;
  const int token = call.byTopk.divide(index);
  const int expert = static_cast<int>(pick.key) - ownSeat(call.peers) * keysPerRank(map);
  const bool inTeam = !kAcrossTeams || within(pick.key - ownTeam(call.peers) * keysPerTeam(map), keysPerTeam(map));
  int32_t column = inTeam ? kTeammate : kOtherTeam;
  if (pick.key == kNoKey) column = kNowhere;
  const bool own = home == ownSeat(call.peers);
  if (inTeam && pick.lastTerm != 0 && (relaysFor(call.peers, home) || (own && hasTermPerColumn(map))))
    termsWord(map, teamOf(home), token) = pick.term + 1;
  if (kAcrossTeams && own && hasTermPerColumn(map)) {
    const int team = teamOf(call.byKeysPerRank.divide(static_cast<int>(pick.key)));
    map.origins[index] = pick.key == kNoKey ? -1 : team * kMaxTopk + static_cast<int>(pick.term);
  }
  if (within(expert, map.localExperts)) {
    const int32_t flatRow = starts.flatRow(home, pick);
    const bool dropped = flatRow >= map.capacity;
    column = map.expertMajor ? starts.zoneRow(home, expert, pick) : expert;
    if (pick.repeats != 0) column = repeatOf(static_cast<int>(pick.earlierOfExpert));
    if (pick.leads != 0) {
      setArrival(map, home, token,
                 {.row = map.expertMajor ? column : flatRow,
                  .term = static_cast<uint8_t>(pick.term),
                  .several = map.expertMajor && pick.several != 0,
                  .dropped = dropped});
      const int bit = bitOfHome(home, ownSeat(call.peers));
      hw::setBits(homesOf(map, token) + bit / kBitsPerWord, 1U << bit % kBitsPerWord);
    }
    const bool lost = map.expertMajor ? column >= (dropped ? 0 : map.capacity) : dropped && pick.leads != 0;
    if (lost) hw::tally(&call.peers.state->droppedRows, 1);
  }
  hw::storeEntry(columnsOf(map, home, 0) + index, column);
  if (!kAcrossTeams && !map.expertMajor && own && pick.leads != 0) enterVisit(call, token, pick);
}

// Collective over the warp. Enters its share of the picks of those tokens that `tokens` has, counted from `firstToken`.
void enterPicks(const RouteCall& call, const Bank& bank, const Starts& starts, const Share& share, int firstToken,
                const WarpBitmap& tokens) {
  // Each load crosses a link, so several are in flight at once.
  constexpr int kBatch = 4;
  const int topk = call.map.topk;
  const int end = tokens.count() * topk;
  LANEWAY_ROLLED
  for (int first = share.first; first < end; first += kBatch * share.stride) {
    int indices[kBatch];
    uint64_t picks[kBatch] = {};
    LANEWAY_UNROLL
    for (int next = 0; next < kBatch; ++next) {
      indices[next] = -1;
      if (first + next * share.stride >= end) continue;
      const int item = first + next * share.stride + hw::thread();
      const int earlier = call.byTopk.divide(lesser(item, end - 1));
      const int token = firstToken + (share.onRail ? earlier : tokens.find(earlier));
      if (item >= end) continue;
      indices[next] = (token - earlier) * topk + item;
      picks[next] = hw::loadPeer(bank.picks(share.home) + indices[next]);
    }
    LANEWAY_UNROLL
    for (int next = 0; next < kBatch; ++next) {
      if (indices[next] >= 0) enterPick(call, starts, share.home, indices[next], hw::bitCast<Pick>(picks[next]));
    }
  }
}

// One word of the bitmap of the tokens to enter from this lane's run of a home: those that come here, or all.
uint32_t visitorsOf(const RouteCall& call, const Bank& bank, const Share& share, int word) {
  if (word * kBitsPerWord >= Lane::runOf(routing().batches[share.home]).tokens) return 0;
  if (share.onRail) return ~0U;
  return hw::loadPeer(bank.manifest(share.home, Lane::number(), ownSeat(call.peers)) + keysPerRank(call.map) + word);
}

// Collective over the lane. `firstVisitors` is this thread's first word of them.
void enterHomes(const RouteCall& call, const Bank& bank, const Starts& starts, uint32_t firstVisitors) {
  LANEWAY_ROLLED
  for (int index = Lane::warp(); index < kShares; index += kMaxWarps) {
    const Share share = shareAt(call.peers, index);
    const Run run = Lane::runOf(routing().batches[share.home]);
    LANEWAY_ROLLED
    for (int word = 0; word * kBitsPerWord < run.tokens; word += hw::kWarpWidth) {
      const bool first = index == Lane::warp() && word == 0;
      const uint32_t visitors = first ? firstVisitors : visitorsOf(call, bank, share, word + hw::thread());
      enterPicks(call, bank, starts, share, run.first + word * kBitsPerWord,
                 WarpBitmap(visitors & bitsBelow(run.tokens, word + hw::thread())));
    }
  }
}

int homeOfLongestBatch() {
  int longest = 0;
  for (int home = 1; home < spec::kRanks; ++home)
    longest = routing().batches[home] > routing().batches[longest] ? home : longest;
  return longest;
}

// Collective over the lane. Leaves no routing, since the row map cannot hold a batch. Returns false if the caller has
// not asked to be told, which fails the group.
LANEWAY_APART bool declineLongBatch(const RouteCall& call) {
  if (!Lane::isLast()) return true;
  const int home = homeOfLongestBatch();
  const int32_t batch = routing().batches[home];
  if (Lane::thread() == 0) call.map.header->stamp = ~call.map.stamp;
  if (call.more.longestBatch != nullptr) {
    if (Lane::warp() == 0) zeroCounters(call, batch);
    return true;
  }
  if (Lane::thread() == 0) {
    failGroup(call.peers, {IncidentKind::kLongBatch, Operation::kRoute, rankAt(call.peers, home), 0, routing().call,
                           batch, call.map.maxTokens});
  }
  return false;
}

// Collective over the lane.
void writeSummary(const RouteCall& call, const Starts& starts) {
  const RowMap& map = call.map;
  Lane::deal(spec::kRanks, [&](int home) { map.batches[home] = routing().batches[home]; });
  Lane::deal(map.localExperts, [&](int expert) {
    map.zones[expert] = starts.zone(expert);
    hw::tally(call.peers.state->expertTokens() + expert, starts.zone(expert).count);
    if (call.more.expertEnds.data != nullptr) writeCounter(call.more.expertEnds, expert, starts.endOf(expert));
  });
  if (Lane::thread() == 0) {
    const int32_t longestBatch = routing().batches[homeOfLongestBatch()];
    if (call.more.longestBatch != nullptr) *call.more.longestBatch = longestBatch;
    *map.header = {map.stamp, routing().call + call.peers.groupId, longestBatch, starts.totalRows()};
  }
  // Each thread reads back only what it wrote.
  writeCounters(map, call.counters);
}

// Collective over the lane. Returns false if the group has failed.
bool buildRowMap(const RouteCall& call) {
  const Bank bank(call);
  const int self = ownSeat(call.peers);
  clearHomes(call.map);
  if constexpr (spec::kTables) placeRun(call, reinterpret_cast<int32_t*>(scratch()));
  RunOrder(call, routing().call, scratch(), &routing().failedEarly)
      .write(bank.picks(self), bank.manifest(self, Lane::number(), 0));
  if (spec::kTables && !splitsByBatch(call)) compareTables(call);
  if (routing().failedEarly != 0 || !bank.exchangeFlags()) return false;
  if (routing().hasLongBatch != 0) return declineLongBatch(call);
  clearRail(call);
  // This load crosses a link together with those of the counts.
  const uint32_t visitors = visitorsOf(call, bank, shareAt(call.peers, Lane::warp() % kShares), hw::thread());
  const Starts starts(call, bank);
  enterHomes(call, bank, starts, visitors);
  if (!Lane::isLast()) return true;
  writeSummary(call, starts);
  const int32_t rows = starts.totalRows();
  if (!call.trapOnOverflow || rows <= call.map.capacity) return true;
  const Incident overflow{IncidentKind::kOverflow, Operation::kRoute, -1, 0, routing().call, rows, call.map.capacity};
  if (Lane::thread() == 0 && failGroup(call.peers, overflow)) hw::trap();
  return false;
}

}  // namespace

LANEWAY_KERNEL(route, kMaxWarps, RouteCall) {
  const Peers& peers = call.peers;
  prefetchIds(call);
  if constexpr (spec::kTables) prefetchTable(call.table, call.placement);
  Lane::deal(spec::kTeamSize, [&](int place) { routing().windows[place] = hw::peerWindow(peers, place); });
  if (Lane::warp() == kMaxWarps - 1 && leadsWarp()) {
    routing().failed = beginCountedCall(peers, Operation::kRoute, call.layout.calls, routing().call) ? 0 : 1;
    routing().failedEarly = routing().hasLongBatch = 0;
  }
  Lane::sync();
  const bool succeeded = routing().failed == 0 && buildRowMap(call);
  Lane::sync();
  if (Lane::warp() == 0) endCall(peers, succeeded, [&] { zeroCounters(call, 0); });
}

}  // namespace laneway::ht
