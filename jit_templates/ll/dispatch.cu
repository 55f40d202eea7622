// Low-latency dispatch. A home writes each token into a record and signals; the receivers copy it to its final rows.
//
// The record stays at home and is pulled, unless the call must cross the links at once or survive a lost rank: then it
// is pushed into the home's region on each receiver. In a direct call the home writes the final row itself.
// For another team the record is made at home and then put, to the relay or, if it is pushed, to each receiver.
#include "jit_templates/ll/move.cuh"
#include "jit_templates/ll/picks.cuh"
#include "jit_templates/rows/quantized.cuh"

namespace laneway::ll {
namespace {

// This lane's share of a tile.
struct Tile : Span {
  const Part& part;
};

// The tiles of the tokens come first, then those of the scales.
Tile tileAt(const DispatchCall& call, const Share& share, uint32_t index) {
  const bool scales = index >= call.tokenPart.tiles;
  const Part& part = scales ? call.scalePart : call.tokenPart;
  return {share.partOf(index - (scales ? call.tokenPart.tiles : 0), part.tileBytes, part.rowBytes), part};
}

int tileCount(const DispatchCall& call) { return static_cast<int>(call.tokenPart.tiles + call.scalePart.tiles); }

char* recordIn(const DispatchCall& call, char* region, int token, const Part& part) {
  return region + call.records + static_cast<uint64_t>(token) * call.recordBytes + part.recordOffset;
}

bool isDirect(const DispatchCall& call) {
  return !kAcrossTeams && !spec::kMasks && (call.tokenPart.window != nullptr || call.scalePart.window != nullptr);
}

bool needsReceivers(const DispatchCall& call, const Part& part) { return call.pushes || part.window != nullptr; }

// The picks of one of this rank's own tokens.
const char* ownPicks(const DispatchCall& call, int token) {
  const int self = call.peers.rank;
  return regionOn(call, self, self) + picksOffset(call, shareOf(call.tokens), token);
}

// Whether no earlier column goes to an active rank for which `alike` holds.
template <class Alike>
bool comesFirst(const DispatchCall& call, const char* picks, int column, Alike alike) {
  bool first = true;
  LANEWAY_ROLLED
  for (int earlier = 0; earlier < column; ++earlier) {
    const Pick pick = loadPick(picks, earlier);
    const int rank = call.placement.rankOf(pick.slot);
    first = first && !(pick.leads != 0 && isActive(rank) && alike(rank));
  }
  return first;
}

// Collective over the warp. Lists where the token's row of this part must go.
int listTargets(const DispatchCall& call, const Part& part, int token, char** targets) {
  const int self = call.peers.rank;
  const bool staysHome = !needsReceivers(call, part);
  return warpCollect(targets, staysHome ? 1 : call.map.topk, [&](int column, char*& target) {
    target = recordIn(call, regionOn(call, self, self), token, part);
    if (staysHome) return true;
    const char* picks = ownPicks(call, token);
    const Pick pick = loadPick(picks, column);
    const int rank = call.placement.rankOf(pick.slot);
    if (pick.leads == 0 || !isActive(rank)) return false;
    const auto usesHome = [&](int receiver) { return receiver == self || !isNear(call, receiver); };
    if (kAcrossTeams && usesHome(rank)) return comesFirst(call, picks, column, usesHome);
    const uint64_t row = static_cast<uint64_t>(self) * call.map.maxTokens + pick.earlierOfRank;
    target = part.window != nullptr ? hw::windowOn(part.window, rank) + part.windowOffset + row * part.rowBytes
                                    : recordIn(call, regionOn(call, rank, self), token, part);
    return true;
  });
}

// Where a tile lies once the flags have come.
const char* recordFrom(const DispatchCall& call, int home, int token, const Tile& tile) {
  return recordIn(call, regionOn(call, call.pushes ? call.peers.rank : home, home), token, tile.part) + tile.offset;
}

// The two kinds of rows. Each sends a tile, and receives one into the listed rows. Both are collective over the warp.

struct Copied {
  static void send(const DispatchCall& call, int token, const Tile& tile) {
    char** targets = warpList<char*>(call.map.topk);
    const int copies = listTargets(call, tile.part, token, targets);
    moveOut(
        tile.part.input, token, tile, copies, [&](int copy) { return targets[copy] + tile.offset; }, hw::Use::kAgain);
  }
  static void receive(const DispatchCall& call, int home, int token, const Tile& tile, const int32_t* rows,
                      int copies) {
    // All receivers read a record soon after each other. Only the many stores of expert-major could evict it meanwhile.
    const hw::Use use = call.map.expertMajor ? hw::Use::kAgain : hw::Use::kOnce;
    if (tile.part.window == nullptr)
      moveIn(recordFrom(call, home, token, tile), use, tile.part.output, tile, rows, copies);
  }
};

// A tile's scales travel with it, since only its lane knows when they are there.
struct Quantized {
  static Tile scalesOf(const DispatchCall& call, Span values) {
    const auto before = [&](uint32_t byte) {
      return byte == call.tokenPart.rowBytes ? call.scalePart.rowBytes : call.byValuesPerScale.divide(byte);
    };
    return {{before(values.offset), before(values.offset + values.bytes) - before(values.offset)}, call.scalePart};
  }
  static void send(const DispatchCall& call, int token, const Tile& tile) {
    const auto storing = [&](const Tile& part, char** targets) {
      return storingAt(listTargets(call, part.part, token, targets),
                       [targets, offset = part.offset](int copy) { return targets[copy] + offset; });
    };
    char** targets = warpList<char*>(call.map.topk);
    const auto storeValues = storing(tile, targets);
    const auto storeScale = storing(scalesOf(call, tile), targets + call.map.topk);
    quantizeSpan(call.quantization, tile.part.input.denseRow(token), tile, storeValues, storeScale);
  }
  static void receive(const DispatchCall& call, int home, int token, const Tile& tile, const int32_t* rows,
                      int copies) {
    Copied::receive(call, home, token, tile, rows, copies);
    const Tile scales = scalesOf(call, tile);
    if (scales.part.window == nullptr)
      moveInByWords(recordFrom(call, home, token, scales), scales.part.output, scales, rows, copies);
  }
};

// Starts the loads that would otherwise follow each other: the ids, and this lane's first weights and tokens.
void prefetchInputs(const DispatchCall& call, Share share) {
  const int column = Lane::thread();
  constexpr int kIdsPerSector = 4;
  Lane::deal(divideUp(call.tokens * call.map.topk, kIdsPerSector),
             [&](int sector) { hw::prefetchLine(call.ids.address(sector * kIdsPerSector)); });
  if (column < share.tokens * call.map.topk && !call.map.expertMajor) {
    const int index = share.first * call.map.topk + column;
    hw::prefetchLine(static_cast<const char*>(call.inputWeights.data) + index * (call.inputWeights.narrow ? 2 : 4));
  }
  if constexpr (spec::kTables) prefetchTable(call.table, call.placement);
  const Strided& input = call.tokenPart.input;
  if (!leadsWarp() || Lane::warp() >= share.tokens || share.index() != 0 || !input.movesByVectors()) return;
  hw::prefetch(input.denseRow(share.first + Lane::warp()), lesser(input.rowBytes, 4 * kLargestTile), hw::Use::kAgain);
}

// Collective over the lane. Puts this lane's records to the other teams.
void putRecords(const DispatchCall& call, const Share& share) {
  const Peers& peers = call.peers;
  Lane::sync();
  Lane::deal(share.tokens * call.map.topk, [&](int index) {
    const int token = share.first + index / call.map.topk;
    const char* picks = ownPicks(call, token);
    const Pick pick = loadPick(picks, index % call.map.topk);
    int rank = call.placement.rankOf(pick.slot);
    if (pick.leads == 0 || isNear(call, rank) || !isActive(rank)) return;
    if (call.relayed) {
      const int team = teamOf(seatOf(peers, rank));
      const auto inTeam = [&](int other) { return teamOf(seatOf(peers, other)) == team; };
      if (!comesFirst(call, picks, index % call.map.topk, inTeam)) return;
      rank = rankAt(peers, railSeat(peers, team));
    }
    const uint64_t record =
        regionOffset(call, peers.rank) + call.records + static_cast<uint64_t>(token) * call.recordBytes;
    batchTo(call, rank).put(call.inbox.window, {record, record, call.scalePart.recordOffset + call.scalePart.rowBytes});
  });
}

// Collective over the lane. Returns false if the group has failed.
template <class Rows>
bool send(const DispatchCall& call, const BatchOrder& order) {
  if (isDirect(call)) greet(call);
  order.count();
  if (isSpoiled()) return false;
  order.sendPicks();
  // The first warps have tiles to send, and the last ones picks.
  if (Lane::warp() == kWarps / 2) order.sendCounts();
  if (needsReceivers(call, call.tokenPart) || needsReceivers(call, call.scalePart)) Lane::sync();
  if (isDirect(call)) {
    awaitGreetings(call);
    if (isSpoiled()) return false;
  }
  const Share share = shareOf(call.tokens);
  const int tiles = tileCount(call);
  forEachJob(0, share.tokens * tiles,
             [&](int job) { Rows::send(call, share.first + job / tiles, tileAt(call, share, job % tiles)); });
  if constexpr (kAcrossTeams) putRecords(call, share);
  postFlags(call, [&](int /*rank*/) { return call.tokens; }, [&] { order.sendAcross(); });
  return true;
}

int32_t countFrom(const DispatchCall& call, int home, int key) {
  if (exchange().batches[home] <= 0) return 0;
  return hw::loadPeer(countsIn(call, regionFrom(call, home), isNear(call, home)) + key);
}

// Collective over the lane. Leaves in the scratch the first expert-major row of each home and expert.
void placeHomes(const DispatchCall& call) {
  const int keys = call.placement.localExperts;
  int32_t* numbers = scratch(call);
  Lane::deal(keyCount(call), [&](int index) { numbers[index] = countFrom(call, index / keys, index % keys); });
  Lane::sync();
  Lane::deal(keys, [&](int expert) {
    int32_t rows = 0;
    for (int home = 0; home < spec::kRanks; ++home) {
      const int32_t count = numbers[home * keys + expert];
      numbers[home * keys + expert] = expert * spec::kRanks * call.map.maxTokens + rows;
      rows += count;
    }
    if (Lane::isLast() && expert < call.counterEntries) call.counters[expert] = rows;
  });
  Lane::sync();
}

int32_t localExpertOf(const DispatchCall& call, const Pick& pick) {
  const int expert = call.placement.numberOn(call.peers.rank, pick.slot);
  return within(expert, call.placement.localExperts) ? expert : -1;
}

// The row that the pick has to itself here, or -1.
int32_t rowOf(const DispatchCall& call, int home, const Pick& pick) {
  const int32_t expert = localExpertOf(call, pick);
  if (expert < 0) return -1;
  if (!call.map.expertMajor)
    return pick.leads != 0 ? home * call.map.maxTokens + static_cast<int32_t>(pick.earlierOfRank) : -1;
  const auto place = static_cast<int32_t>(pick.value);
  return place < 0 ? -1 : scratch(call)[home * call.placement.localExperts + expert] + place;
}

void describeRow(const DispatchCall& call, int32_t row, int column, const Pick& pick) {
  const int64_t index = int64_t{row} * call.map.topk + column;
  const int32_t expert = localExpertOf(call, pick);
  call.outputIds[index] = expert < 0 ? -1 : call.firstExpertId + expert;
  if (call.outputWeights.narrow) {
    static_cast<uint16_t*>(call.outputWeights.data)[index] = static_cast<uint16_t>(pick.value >> 16);
  } else {
    static_cast<uint32_t*>(call.outputWeights.data)[index] = pick.value;
  }
}

// Enters a column in the row map and the statistics.
void notePick(const DispatchCall& call, int home, int token, const char* picks, int column, const Pick& pick) {
  const int32_t expert = localExpertOf(call, pick);
  const int shared = expert >= 0 && call.map.expertMajor ? ~static_cast<int32_t>(pick.value) : -1;
  const int32_t row = rowOf(call, home, shared >= 0 ? loadPick(picks, shared) : pick);
  rowsOf(call.map, home, token)[column] = sealed(call.map, exchange().call, row);
  if (expert >= 0) hw::tally(call.peers.state->expertTokens() + expert, 1);
}

template <class Rows>
void receiveTile(const DispatchCall& call, int home, const Share& share, int token, uint32_t index) {
  const bool describes = index == 0 && share.index() == 0;
  const char* picks = regionFrom(call, home) + picksOffset(call, share, token);
  int32_t* rows = warpList<int32_t>(call.map.topk);
  Pick* kept = warpList<Pick>(call.map.topk) + call.map.topk;
  const int copies = warpCollect(rows, call.map.topk, [&](int column, int32_t& row) {
    const Pick pick = kept[column] = loadPick(picks, column);
    row = rowOf(call, home, pick);
    if (describes) notePick(call, home, token, picks, column, pick);
    return row >= 0;
  });
  if (copies == 0) return;
  Rows::receive(call, home, token, tileAt(call, share, index), rows, copies);
  if (!describes || call.map.expertMajor) return;
  warpFor(call.map.topk, [&](int column) { describeRow(call, rows[0], column, kept[column]); });
}

// Counts the rank-major rows, and gives this lane's share of the unused ones no experts.
void closeBlocks(const DispatchCall& call) {
  const int ids = call.map.maxTokens * call.map.topk;
  LANEWAY_ROLLED
  for (int home = kWarps - 1 - Lane::warp(); home < spec::kRanks; home += kWarps) {
    const int32_t rows = hw::shuffle(leadsWarp() ? countFrom(call, home, 0) : 0, 0);
    if (call.counters != nullptr && Lane::isLast() && leadsWarp()) call.counters[home] = rows;
    const int first = rows * call.map.topk + Lane::number() * hw::kWarpWidth + hw::thread();
    LANEWAY_ROLLED
    for (int at = first; at < ids; at += Lane::kCount * hw::kWarpWidth)
      call.outputIds[static_cast<int64_t>(home) * ids + at] = -1;
  }
}

// Collective over one lane. The rows of a home with another table are in the wrong slots, but within bounds.
void compareTables(const DispatchCall& call) {
  const int word = keysPerRank(call);
  Lane::dealFromLast(spec::kRanks, [&](int home) {
    const int32_t own = hw::loadPeer(countsIn(call, regionFrom(call, call.peers.rank)) + word);
    if (exchange().batches[home] > 0 && countFrom(call, home, word) != own)
      failCall(call, IncidentKind::kBadTable, home);
  });
}

template <class Rows>
void receive(const DispatchCall& call) {
  const int self = call.peers.rank;
  if (Lane::isLast()) {
    Lane::deal(spec::kRanks,
               [&](int home) { call.map.batches[home] = sealed(call.map, exchange().call, exchange().batches[home]); });
    if (Lane::thread() == 0) *call.map.header = {call.map.stamp, exchange().call, call.tokens};
  }
  if (!call.placement.hasExperts(self)) return;
  if (call.map.expertMajor) placeHomes(call);
  forEachTile(1, self, tileCount(call), /*mayShare=*/true, [&](int home, const Share& share, int token, uint32_t tile) {
    receiveTile<Rows>(call, home, share, token, tile);
  });
  if (!call.map.expertMajor) closeBlocks(call);
  // It may spoil the call, so it follows the last barrier that warps reach only while that is sound.
  if (spec::kTables && Lane::isLast()) compareTables(call);
}

// Collective over a warp. A failed call has received no rows.
LANEWAY_APART void clearOutputs(const DispatchCall& call) {
  fillWords(call.counters, call.counterEntries, 0);
  fillWords(call.outputIds, int64_t{spec::kRanks} * call.map.maxTokens * call.map.topk, -1);
}

// A digest of the windows of a direct call. The host has put the offsets in them into the signature.
uint32_t windowsDigest(const DispatchCall& call) {
  const auto keyOf = [&](const Part& part) {
    return part.window == nullptr ? 0 : hw::windowKey(call.peers, part.window);
  };
  constexpr uint64_t kMultiplier = 0x9E3779B97F4A7C15;
  return isDirect(call) ? (keyOf(call.tokenPart) * kMultiplier + keyOf(call.scalePart)) * kMultiplier >> 40 : 0;
}

template <class Rows>
void moveRows(const DispatchCall& call) {
  if (call.sends) prefetchInputs(call, shareOf(call.tokens));
  openExchange(call, windowsDigest(call));
  if (isDirect(call) && Lane::warp() == kWarps - 2 && leadsWarp()) beginWriting(call.peers);
  const BatchOrder order(call);
  Lane::sync();
  const bool sent = !exchange().failedAtEntry && (!call.sends || send<Rows>(call, order));
  if (sent && call.receives && awaitFlags(call)) receive<Rows>(call);
  closeExchange(call, /*writer=*/isDirect(call), [&] { clearOutputs(call); });
}

}  // namespace

// Quantizing needs every register, so it has an entry of its own.
LANEWAY_KERNEL(dispatch, kWarps, DispatchCall) { moveRows<Copied>(call); }
LANEWAY_KERNEL(dispatch_quantized, kWarps, DispatchCall) { moveRows<Quantized>(call); }

}  // namespace laneway::ll
