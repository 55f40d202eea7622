// Low-latency dispatch. A home writes each token into a record and signals; the receivers copy it to its final rows.
//
// The record is pushed into the home's region on each receiver: with tags in a small batch, and otherwise behind a
// flag. Only ranks that share a GPU leave it at home to be pulled. In a direct call the home writes the final row itself.
// For another team the record is made at home and then put, to the relay or to each receiver.
#include "jit_templates/ll/batch_order.cuh"
#include "jit_templates/ll/layouts.cuh"
#include "jit_templates/ll/move.cuh"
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

// Collective over the warp. Lists where the token's row of the tile's part must go, if it has no tags.
int listTargets(const DispatchCall& call, const Tile& tile, int token, char** targets) {
  const int self = call.peers.rank;
  const Part& part = tile.part;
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
    const uint64_t row = static_cast<uint64_t>(self) * call.map.maxTokens + pick.earlier;
    bookStores(call, rank, tile.bytes);
    target = part.window != nullptr ? hw::windowOn(part.window, rank) + part.windowOffset + row * part.rowBytes
                                    : recordIn(call, regionOn(call, rank, self), token, part);
    return true;
  });
}

bool isScales(const DispatchCall& call, const Tile& tile) { return &tile.part == &call.scalePart; }

char* taggedRecordOn(const DispatchCall& call, int rank, int home, int token) {
  return taggedRegionOn(call, rank, home) + call.tagged.records + token * call.tagged.recordBytes;
}

// Collective over the warp. Lists the token's tagged records, which are to get that many vectors and single bytes.
int listTaggedRecords(const DispatchCall& call, const BatchOrder& order, int token, uint32_t vectorBytes,
                      uint32_t singleBytes, char** records) {
  const int copies = order.listVisits(token, records, [&](int rank) {
    bookStores(call, rank, vectorBytes / kVectorBytes * (kVectorBytes + 4) + singleBytes * 4);
    return taggedRecordOn(call, rank, call.peers.rank, token);
  });
  paceTagged();
  return copies;
}

// Collective over the warp. Takes a tile from its record into the listed rows. The scales of a row that the kernel has
// quantized are not whole vectors.
template <bool kTagged>
void takeTile(const DispatchCall& call, int home, int token, const Tile& tile, const int32_t* rows, int copies,
              bool byVectors) {
  const Strided& output = tile.part.output;
  if constexpr (kTagged) {
    const char* record = taggedRecordOn(call, call.peers.rank, home, token);
    return byVectors && !isScales(call, tile)
               ? takeSpan(call, home, record, output, tile, rows, copies)
               : takeWords(call, home, record + call.tagged.scales, /*ofVectors=*/false, output, tile, rows, copies);
  }
  if (tile.part.window != nullptr) return;
  const int keeper = call.pushes && (isNear(call, home) || !call.relayed) ? call.peers.rank : home;
  const char* from = recordIn(call, regionOn(call, keeper, home), token, tile.part) + tile.offset;
  Pacer pacer;
  if (spec::kPaced && leadsWarp()) pacer.bookLoad(hopTo(call, keeper), tile.bytes, pacersTime());
  // All receivers read a record soon after each other. Only the many stores of expert-major could evict it meanwhile.
  const hw::Use use = call.map.expertMajor && !call.pushes ? hw::Use::kAgain : hw::Use::kOnce;
  byVectors ? moveIn(from, use, output, tile, rows, copies) : moveInByWords(from, output, tile, rows, copies);
  pacer.await();
}

// The two kinds of rows. Each sends a tile, and receives one into the listed rows. Both are collective over the warp.

template <class Send>
void forOwnTiles(const DispatchCall& call, const Share& share, Send send) {
  const int tiles = tileCount(call);
  forEachJob(Queue::kOwnTokens, share.tokens * tiles,
             [&](int job) { send(share.first + job / tiles, tileAt(call, share, job % tiles)); });
}

struct Copied {
  static void sendShare(const DispatchCall& call, const BatchOrder& order, const Share& share) {
    if (isTagged(call.tokens)) {
      forOwnTiles(call, share, [&](int token, const Tile& tile) { send<true>(call, order, token, tile); });
    } else {
      forOwnTiles(call, share, [&](int token, const Tile& tile) { send<false>(call, order, token, tile); });
    }
  }
  template <bool kTagged>
  static void send(const DispatchCall& call, const BatchOrder& order, int token, const Tile& tile) {
    char** targets = warpList<char*>(call.map.topk);
    const Strided& input = tile.part.input;
    if constexpr (!kTagged) {
      return moveOut(
          input, token, tile, listTargets(call, tile, token, targets),
          [&](int copy) { return targets[copy] + tile.offset; }, hw::Use::kAgain);
    }
    const bool scales = isScales(call, tile);
    const int copies = listTaggedRecords(call, order, token, scales ? 0 : tile.bytes, scales ? tile.bytes : 0, targets);
    if (!scales) return postSpan(input, token, tile, copies, [&](int copy) { return targets[copy]; });
    Sharer::alone().deal(copies, [&](int copy) {
      postWords(input, token, tile, targets[copy] + call.tagged.scales, /*asVectors=*/false);
    });
  }
  template <bool kTagged>
  static void receive(const DispatchCall& call, int home, int token, const Tile& tile, const int32_t* rows,
                      int copies) {
    takeTile<kTagged>(call, home, token, tile, rows, copies, /*byVectors=*/true);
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
  static void sendShare(const DispatchCall& call, const BatchOrder& order, const Share& share) {
    forOwnTiles(call, share, [&](int token, const Tile& tile) { send(call, order, token, tile); });
  }
  // Values have tags only in the formats whose units are whole vectors.
  static void send(const DispatchCall& call, const BatchOrder& order, int token, const Tile& tile) {
    const Tile scales = scalesOf(call, tile);
    const bool tagged = isTagged(call.tokens);
    char** targets = warpList<char*>(call.map.topk);
    char** scaleTargets = targets + call.map.topk;
    const int copies = tagged ? listTaggedRecords(call, order, token, tile.bytes, scales.bytes, targets)
                              : listTargets(call, tile, token, targets);
    const int scaleCopies = tagged ? copies : listTargets(call, scales, token, scaleTargets);
    const auto storeValues = [&]<class Unit>(uint32_t offset, const Unit& unit) {
      if constexpr (sizeof(Unit) == kVectorBytes) {
        const auto post = [&](int copy) { postVector(Place::ofByte(targets[copy], tile.offset + offset), hw::bitCast<hw::Vector>(unit)); };
        if (tagged) return Sharer::alone().deal(copies, post);
      }
      storingAt(copies, [&](int copy) { return targets[copy] + tile.offset; })(offset, unit);
    };
    const auto storeScale = [&](uint32_t offset, auto scale) {
      const auto post = [&](int copy) { postBytes(targets[copy] + call.tagged.scales, scales.offset + offset, scale); };
      if (tagged) return Sharer::alone().deal(copies, post);
      storingAt(scaleCopies, [&](int copy) { return scaleTargets[copy] + scales.offset; })(offset, scale);
    };
    quantizeSpan(call.quantization, tile.part.input.denseRow(token), tile, storeValues, storeScale);
  }
  template <bool kTagged>
  static void receive(const DispatchCall& call, int home, int token, const Tile& tile, const int32_t* rows,
                      int copies) {
    takeTile<kTagged>(call, home, token, tile, rows, copies, /*byVectors=*/true);
    takeTile<kTagged>(call, home, token, scalesOf(call, tile), rows, copies, /*byVectors=*/false);
  }
};

// Starts the loads that would otherwise follow each other: the ids, and this lane's first weights and tokens.
void prefetchInputs(const DispatchCall& call, Share share) {
  const int column = Lane::thread();
  constexpr int kIdsPerSector = 4;
  Lane::deal(divideUp(call.tokens * call.map.topk, kIdsPerSector),
             [&](int sector) { hw::prefetchLine(call.ids.address(sector * kIdsPerSector)); });
  if (column < share.tokens * call.map.topk && call.inputWeights.data != nullptr) {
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
  const bool tagged = isTagged(call.tokens);
  // The first warps have tiles to send, and the last ones picks.
  const bool isClerk = Lane::warp() == kWarps / 2;
  if (isDirect(call)) greet(call);
  // A paced warp would hold up the others at the barrier.
  if (tagged && isClerk && !spec::kPaced) announceBatch(call, call.tokens);
  order.count();
  if (isSpoiled()) return false;
  order.sendPicks();
  if (tagged && isClerk && spec::kPaced) {
    paceTagged();
    announceBatch(call, call.tokens);
  }
  if (isClerk) order.sendCounts();
  if (!tagged && (needsReceivers(call, call.tokenPart) || needsReceivers(call, call.scalePart))) Lane::sync();
  if (isDirect(call)) {
    awaitGreetings(call);
    if (isSpoiled()) return false;
  }
  const Share share = shareOf(call.tokens);
  Rows::sendShare(call, order, share);
  if constexpr (kAcrossTeams) putRecords(call, share);
  if (!tagged) postFlags(call, [&](int /*rank*/) { return call.tokens; }, [&] { order.sendAcross(); });
  return true;
}

template <class Rows, bool kTagged>
void receiveTile(const DispatchCall& call, int home, const Share& share, int token, uint32_t index) {
  const bool describes = index == 0 && share.index() == 0;
  int32_t* rows = warpList<int32_t>(call.map.topk);
  Pick* kept = warpList<Pick>(call.map.topk) + call.map.topk;
  const int copies = warpCollect(rows, call.map.topk, [&](int column, int32_t& row) {
    const Pick pick = kept[column] = pickFrom<kTagged>(call, home, share, token, column);
    row = rowOf(call, home, pick);
    if (describes) notePick(call, home, token, column, pick, row);
    return row >= 0;
  });
  if (copies == 0) return;
  Rows::template receive<kTagged>(call, home, token, tileAt(call, share, index), rows, copies);
  if (!describes || call.map.expertMajor) return;
  warpFor(call.map.topk, [&](int column) { describeRow(call, rows[0], column, kept[column]); });
}

template <class Rows, bool kTagged>
void receiveTiles(const DispatchCall& call) {
  forEachTile<kTagged>(call.peers.rank, tileCount(call), /*mayShare=*/true,
                       [&](int home, const Share& share, int token, uint32_t tile) {
                         receiveTile<Rows, kTagged>(call, home, share, token, tile);
                       });
}

// Collective over one lane. The rows of a home with another table are in the wrong slots, but within bounds.
void compareTables(const DispatchCall& call) {
  const int word = countWords(call) - 1;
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
  receiveTiles<Rows, true>(call);
  receiveTiles<Rows, false>(call);
  if (!call.map.expertMajor) closeBlocks(call);
  if (call.map.packed && Lane::isLast()) countSources(call);
  // It may spoil the call, so it follows the last barrier that warps reach only while that is sound.
  if (spec::kTables && Lane::isLast()) compareTables(call);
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
