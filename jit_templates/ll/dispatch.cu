// Low-latency dispatch. A home writes each token into a record and signals; the receivers copy it to its final rows.
//
// The record is pushed into the home's region on each receiver: with tags in a small batch, and otherwise behind a
// flag. Only ranks that share a GPU leave it at home to be pulled. In a direct call the home writes the final row
// itself. For another team the record is made at home and then put, to the relay or to each receiver.
#include "jit_templates/ll/layouts.cuh"
#include "jit_templates/ll/move.cuh"
#include "jit_templates/ll/tagged_rows.cuh"
#include "jit_templates/rows/quantized.cuh"

namespace laneway::ll {
namespace {

// This lane's share of a tile.
struct Tile : Span {
  const Part& part;
};

Tile tileAt(const DispatchCall& call, const Share& share, uint32_t index) {
  const bool scales = index >= call.tokenPart.tiles;
  const Part& part = scales ? call.scalePart : call.tokenPart;
  return {share.partOf(index - (scales ? call.tokenPart.tiles : 0), part.tileBytes, part.rowBytes), part};
}

char* recordIn(const DispatchCall& call, char* region, int token, const Part& part) {
  return region + call.records + static_cast<uint64_t>(token) * call.recordBytes + part.recordOffset;
}

bool isDirect(const DispatchCall& call) {
  return !kAcrossTeams && !spec::kMasks && (call.tokenPart.window != nullptr || call.scalePart.window != nullptr);
}

// Whether a row's targets follow from this rank's own picks, which the lane must then wait for.
bool needsPicks(const DispatchCall& call) { return isDirect(call) || (kAcrossTeams && call.pushes); }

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
int listTargets(const DispatchCall& call, const BatchOrder& order, const Tile& tile, int token, char** targets) {
  const int self = call.peers.rank;
  const Part& part = tile.part;
  if (call.pushes && !needsPicks(call)) {
    return order.listVisits(token, targets, [&](int rank) {
      bookStores(call, rank, tile.bytes);
      return recordIn(call, regionOn(call, rank, self), token, part);
    });
  }
  const bool staysHome = !call.pushes && part.window == nullptr;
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

// Collective over the warp. Takes a tile from its record into the listed rows. The scales of a row that the kernel has
// quantized are not whole vectors.
template <bool kTagged>
void takeTile(const DispatchCall& call, int home, int token, const Tile& tile, const int32_t* rows, int copies,
              bool byVectors) {
  const Strided& output = tile.part.output;
  if constexpr (kTagged) {
    const char* record = exchange().controls[call.peers.rank] + taggedRecordAt(call, home, token);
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

template <class Send>
void forOwnTiles(const DispatchCall& call, const Share& share, Send send) {
  forEachJob(Queue::kOwnTokens, share.tokens * static_cast<int>(call.tiles.count), [&](uint32_t job) {
    const uint32_t index = call.tiles.byCount.divide(job);
    send(share.first + static_cast<int>(index), tileAt(call, share, job - index * call.tiles.count));
  });
}

// The two kinds of rows. Each is made before the call's number is known, sends the lane's share, and receives a tile
// into the listed rows. All of that is collective over the warp.

struct Copied {
  Copied(const DispatchCall& call, const BatchOrder& order) : tagged(call, order) {}
  TaggedRows tagged;

  void send(const DispatchCall& call, const BatchOrder& order) {
    if (isTagged(call.tokens)) return tagged.send();
    char** targets = warpList<char*>(call.map.topk);
    forOwnTiles(call, order.share(), [&](int token, const Tile& tile) {
      hw::syncWarp();
      moveOut(
          tile.part.input, token, tile, listTargets(call, order, tile, token, targets),
          [&](int copy) { return targets[copy] + tile.offset; }, hw::Use::kAgain);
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
  Quantized(const DispatchCall& /*call*/, const BatchOrder& /*order*/) {}

  static Tile scalesOf(const DispatchCall& call, Span values) {
    const auto before = [&](uint32_t byte) {
      return byte == call.tokenPart.rowBytes ? call.scalePart.rowBytes : call.byValuesPerScale.divide(byte);
    };
    return {{before(values.offset), before(values.offset + values.bytes) - before(values.offset)}, call.scalePart};
  }
  static void send(const DispatchCall& call, const BatchOrder& order) {
    forOwnTiles(call, order.share(), [&](int token, const Tile& tile) { sendTile(call, order, token, tile); });
  }
  // Values have tags only in the formats whose units are whole vectors.
  static void sendTile(const DispatchCall& call, const BatchOrder& order, int token, const Tile& tile) {
    const Tile scales = scalesOf(call, tile);
    const bool tagged = isTagged(call.tokens);
    char** targets = warpList<char*>(call.map.topk);
    char** scaleTargets = targets + call.map.topk;
    const auto taggedRecordOn = [&](int rank) {
      bookStores(call, rank, bytesWithTags(tile.bytes, scales.bytes));
      return exchange().controls[rank] + taggedRecordAt(call, call.peers.rank, token);
    };
    hw::syncWarp();
    const int copies =
        tagged ? order.listVisits(token, targets, taggedRecordOn) : listTargets(call, order, tile, token, targets);
    const int scaleCopies = tagged ? copies : listTargets(call, order, scales, token, scaleTargets);
    if (tagged) paceTagged();
    const auto storeValues = [&]<class Unit>(uint32_t offset, const Unit& unit) {
      if constexpr (sizeof(Unit) == kVectorBytes) {
        const auto post = [&](int copy) {
          postVector(Place::ofByte(targets[copy], tile.offset + offset), hw::bitCast<hw::Vector>(unit));
        };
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

// Starts the loads of this lane's first tokens, which would otherwise follow those of the ids.
void prefetchTokens(const DispatchCall& call, const Share& share) {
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

// Collective over the lane, once it has opened the exchange. Returns false if the group has failed.
template <class Rows>
bool send(const DispatchCall& call, BatchOrder& order) {
  prefetchTokens(call, order.share());
  order.readTable();
  Rows rows(call, order);
  order.count();
  Lane::sync();
  if (exchange().failedAtEntry || !order.settle()) return false;
  const bool tagged = isTagged(call.tokens);
  const auto batchFor = [&](int /*rank*/) { return call.tokens; };
  if (isDirect(call)) greet(call);
  if (tagged && Lane::warp() == kWarps - 1) announce(call, batchFor);
  order.sendPicks();
  if (Lane::warp() == kWarps - 3) order.sendCounts();
  if (needsPicks(call)) Lane::sync();
  if (isDirect(call)) {
    awaitGreetings(call);
    if (isSpoiled()) return false;
  }
  rows.send(call, order);
  if constexpr (kAcrossTeams) putRecords(call, order.share());
  if (!tagged) postFlags(call, batchFor, [&] { order.sendAcross(); });
  return true;
}

// A token's last tile is its shortest, so that one also describes its rows.
template <class Rows, bool kTagged>
void receiveTile(const DispatchCall& call, int home, const Share& share, int token, uint32_t index) {
  int32_t* rows = warpList<int32_t>(call.map.topk);
  Pick* kept = warpList<Pick>(call.map.topk) + call.map.topk;
  const Tile tile = tileAt(call, share, index);
  const int copies = warpCollect(rows, call.map.topk, [&](int column, int32_t& row) {
    row = rowOf(call, home, kept[column] = pickFrom<kTagged>(call, home, share, token, column));
    return row >= 0;
  });
  if (copies != 0) Rows::template receive<kTagged>(call, home, token, tile, rows, copies);
  if (index + 1 != call.tiles.count || share.index() + 1 != 1U << share.shareBits) return;
  warpFor(call.map.topk, [&](int column) {
    notePick(call, home, token, column, kept[column], rowOf(call, home, kept[column]));
    if (copies != 0 && !call.map.expertMajor) describeRow(call, rows[0], column, kept[column]);
  });
}

template <class Rows, bool kTagged>
void receiveTiles(const DispatchCall& call, const Longest& longest) {
  forEachTile<kTagged>(call.peers.rank, longest, call.tiles, /*mayShare=*/true,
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
  if (call.map.expertMajor && isLost()) return;
  const Longest longest;
  receiveTiles<Rows, true>(call, longest);
  receiveTiles<Rows, false>(call, longest);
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
  if constexpr (spec::kTables) prefetchTable(call.table, call.placement);
  clearExchange();
  BatchOrder order(call);
  Lane::sync();
  openExchange(call, windowsDigest(call));
  if (isDirect(call) && Lane::warp() == kWarps - 2 && leadsWarp()) beginWriting(call.peers);
  if (!call.sends) Lane::sync();
  const bool sent = call.sends ? send<Rows>(call, order) : !exchange().failedAtEntry;
  if (sent && call.receives && awaitFlags(call)) receive<Rows>(call);
  closeExchange(call, /*writer=*/isDirect(call), [&] { clearOutputs(call); });
}

}  // namespace

// Quantizing needs every register, so it has an entry of its own.
LANEWAY_KERNEL(dispatch, kWarps, DispatchCall) { moveRows<Copied>(call); }
LANEWAY_KERNEL(dispatch_quantized, kWarps, DispatchCall) { moveRows<Quantized>(call); }

}  // namespace laneway::ll
