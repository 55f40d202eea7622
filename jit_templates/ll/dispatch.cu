// Low-latency dispatch. A home writes each token into a record and signals; the receivers copy it to its final rows.
//
// The record stays at home and is pulled, unless the call must cross the links at once or survive a lost rank: then it
// is pushed into the home's region on each receiver. In a direct call the home writes the final row itself.
// For another team the record is made at home and then put, to the relay or, if it is pushed, to each receiver.
#include "jit_templates/ll/move.cuh"
#include "jit_templates/ll/picks.cuh"
#include "jit_templates/rows/fp8.cuh"

namespace laneway::ll {
namespace {

// This lane's share of a piece.
struct Piece : Span {
  const Part& part;
};

// The pieces of the tokens come first, then those of the scales.
Piece pieceAt(const DispatchCall& call, const Chunk& chunk, uint32_t index) {
  const bool scales = index >= call.tokenPart.pieces;
  const Part& part = scales ? call.scalePart : call.tokenPart;
  return {chunk.shareOf(index - (scales ? call.tokenPart.pieces : 0), part.pieceBytes, part.rowBytes), part};
}

// The scales that the library works out for a piece. They travel with it, since only its lane knows when they are
// there.
Piece fp8ScalesOf(const DispatchCall& call, const Span& tokens) {
  return {{tokens.offset / kElementsPerScaleByte, tokens.bytes / kElementsPerScaleByte}, call.scalePart};
}

int pieceCount(const DispatchCall& call) { return static_cast<int>(call.tokenPart.pieces + call.scalePart.pieces); }

char* recordIn(const DispatchCall& call, char* region, int token, const Part& part) {
  return region + call.records + static_cast<uint64_t>(token) * call.recordBytes + part.recordOffset;
}

bool isDirect(const DispatchCall& call) {
  return !kAcrossTeams && !spec::kMasks && (call.tokenPart.window != nullptr || call.scalePart.window != nullptr);
}

bool needsReceivers(const DispatchCall& call, const Part& part) { return call.pushes || part.window != nullptr; }

// The picks of one of this rank's own tokens.
const char* ownPicks(const DispatchCall& call, const Exchange& exchange, int token) {
  const int self = call.common.peers.rank;
  return exchange.region(self, self) + picksOffset(call, chunkOf(call.tokens), token);
}

// Whether no earlier column goes to an active rank for which `alike` holds.
template <class Alike>
bool comesFirst(const DispatchCall& call, const char* picks, int column, Alike alike) {
  bool first = true;
  LANEWAY_ROLLED
  for (int earlier = 0; earlier < column; ++earlier) {
    const Pick pick = loadPick(picks, earlier);
    const int rank = rankOf(call, pick.expert);
    first = first && !(pick.leads != 0 && Exchange::active(rank) && alike(rank));
  }
  return first;
}

// Collective over the warp. Lists where the token's row of this part must go.
int listTargets(const DispatchCall& call, const Exchange& exchange, const Part& part, int token, char** targets) {
  const int self = call.common.peers.rank;
  const bool staysHome = !needsReceivers(call, part);
  return warpCollect(targets, staysHome ? 1 : call.map.topk, [&](int column, char*& target) {
    target = recordIn(call, exchange.region(self, self), token, part);
    if (staysHome) return true;
    const char* picks = ownPicks(call, exchange, token);
    const Pick pick = loadPick(picks, column);
    const int rank = rankOf(call, pick.expert);
    if (pick.leads == 0 || !Exchange::active(rank)) return false;
    const auto usesHome = [&](int receiver) { return receiver == self || !exchange.near(receiver); };
    if (kAcrossTeams && usesHome(rank)) return comesFirst(call, picks, column, usesHome);
    const uint64_t row = static_cast<uint64_t>(self) * call.map.maxTokens + pick.rankPlace;
    target = part.window != nullptr ? hw::windowOn(part.window, rank) + part.windowOffset + row * part.rowBytes
                                    : recordIn(call, exchange.region(rank, self), token, part);
    return true;
  });
}

void sendQuantized(const DispatchCall& call, const Exchange& exchange, int token, const Piece& piece) {
  char** targets = warpList<char*>(call.map.topk);
  char** scaleTargets = targets + call.map.topk;
  const int copies = listTargets(call, exchange, call.tokenPart, token, targets);
  const int scaleCopies = listTargets(call, exchange, call.scalePart, token, scaleTargets);
  const char* input = piece.part.input + 2 * (static_cast<uint64_t>(token) * piece.part.rowBytes + piece.offset);
  quantizeFp8(
      piece.bytes, call.fp8, [&](uint32_t offset) { return hw::loadVector(input + offset, hw::Use::kOnce); },
      [&](uint32_t element, const hw::Vector& packed) {
        LANEWAY_ROLLED
        for (int copy = 0; copy < copies; ++copy)
          hw::storeVector(targets[copy] + piece.offset + element, packed, hw::Use::kAgain);
      },
      [&]<class Scale>(uint32_t offset, Scale scale) {
        LANEWAY_ROLLED
        for (int copy = 0; copy < scaleCopies; ++copy) {
          hw::storePeer(reinterpret_cast<Scale*>(scaleTargets[copy] + piece.offset / kElementsPerScaleByte + offset),
                        scale);
        }
      });
}

void sendCopied(const DispatchCall& call, const Exchange& exchange, int token, const Piece& piece) {
  const Part& part = piece.part;
  char** targets = warpList<char*>(call.map.topk);
  const int copies = listTargets(call, exchange, part, token, targets);
  move(
      part.input + static_cast<uint64_t>(token) * part.rowBytes + piece.offset, hw::Use::kOnce, piece.bytes,
      part.inputAligned && (part.window == nullptr || part.outputAligned), copies,
      [&](int copy) { return targets[copy] + piece.offset; }, hw::Use::kAgain);
}

// Starts the loads that would otherwise follow each other: the ids, and this lane's first weights and tokens.
void prefetchInputs(const DispatchCall& call, Chunk chunk) {
  const int column = threadInBlock();
  constexpr int kSectorBytes = 32;
  blockFor(kWarps, divideUp(call.tokens * call.map.topk * (call.wideIds ? 8 : 4), kSectorBytes),
           [&](int sector) { hw::prefetchLine(static_cast<const char*>(call.ids) + sector * kSectorBytes); });
  if (column < chunk.tokens * call.map.topk && !call.map.expertMajor) {
    const int index = chunk.first * call.map.topk + column;
    hw::prefetchLine(static_cast<const char*>(call.inputWeights.data) + index * (call.inputWeights.narrow ? 2 : 4));
  }
  const uint32_t bytes = call.tokenPart.rowBytes * (call.fp8 == Fp8::kOff ? 1 : 2);
  if (!leadsWarp() || hw::warp() >= chunk.tokens || chunk.share() != 0 || !call.tokenPart.inputAligned) return;
  hw::prefetch(call.tokenPart.input + static_cast<uint64_t>(chunk.first + hw::warp()) * bytes,
               lesser(bytes, 4 * kLargestPiece), hw::Use::kAgain);
}

// Collective over the block. Puts this lane's records to the other teams.
void putRecords(const DispatchCall& call, const Exchange& exchange, const Chunk& chunk) {
  const Peers& peers = call.common.peers;
  hw::syncBlock();
  blockFor(kWarps, chunk.tokens * call.map.topk, [&](int index) {
    const int token = chunk.first + index / call.map.topk;
    const char* picks = ownPicks(call, exchange, token);
    const Pick pick = loadPick(picks, index % call.map.topk);
    int rank = rankOf(call, pick.expert);
    if (pick.leads == 0 || exchange.near(rank) || !Exchange::active(rank)) return;
    if (call.common.relayed) {
      const int team = teamOf(seatOf(peers, rank));
      const auto inTeam = [&](int other) { return teamOf(seatOf(peers, other)) == team; };
      if (!comesFirst(call, picks, index % call.map.topk, inTeam)) return;
      rank = rankAt(peers, railSeat(peers, team));
    }
    const uint64_t record =
        exchange.regionOffset(peers.rank) + call.records + static_cast<uint64_t>(token) * call.recordBytes;
    exchange.postTo(rank).put(record, record, call.scalePart.recordOffset + call.scalePart.rowBytes);
  });
}

// Collective over the block. Returns false if the group has failed.
template <bool kQuantizes>
bool send(const DispatchCall& call, const Exchange& exchange, const BatchOrder& order) {
  if (isDirect(call)) exchange.greet();
  order.count();
  if (Exchange::failed()) return false;
  order.sendPicks();
  // The first warps have pieces to send, and the last ones picks.
  if (hw::warp() == kWarps / 2) order.sendCounts();
  if (needsReceivers(call, call.tokenPart) || needsReceivers(call, call.scalePart)) hw::syncBlock();
  if (isDirect(call)) {
    exchange.awaitGreetings();
    if (Exchange::failed()) return false;
  }
  const Chunk chunk = chunkOf(call.tokens);
  const int pieces = pieceCount(call);
  Exchange::forEachJob(0, chunk.tokens * pieces, [&](int job) {
    const int token = chunk.first + job / pieces;
    if constexpr (kQuantizes) return sendQuantized(call, exchange, token, pieceAt(call, chunk, job % pieces));
    sendCopied(call, exchange, token, pieceAt(call, chunk, job % pieces));
  });
  if constexpr (kAcrossTeams) putRecords(call, exchange, chunk);
  exchange.post([&](int /*rank*/) { return call.tokens; }, [&] { order.sendAcross(); });
  return true;
}

int32_t countFrom(const DispatchCall& call, const Exchange& exchange, int home, int key) {
  if (Exchange::batches()[home] <= 0) return 0;
  return hw::loadPeer(countsIn(call, exchange.regionFrom(home), exchange.near(home)) + key);
}

// Collective over the block. Leaves in the scratch the first expert-major row of each home and expert.
void placeHomes(const DispatchCall& call, const Exchange& exchange) {
  const int keys = call.localExperts;
  int32_t* numbers = scratch(call);
  blockFor(kWarps, keyCount(call),
           [&](int index) { numbers[index] = countFrom(call, exchange, index / keys, index % keys); });
  hw::syncBlock();
  blockFor(kWarps, keys, [&](int expert) {
    int32_t rows = 0;
    for (int home = 0; home < spec::kRanks; ++home) {
      const int32_t count = numbers[home * keys + expert];
      numbers[home * keys + expert] = expert * spec::kRanks * call.map.maxTokens + rows;
      rows += count;
    }
    if (hw::block() == NBLOCKS - 1) call.counters[expert] = rows;
  });
  hw::syncBlock();
}

int32_t localExpertOf(const DispatchCall& call, const Pick& pick) {
  const int expert = static_cast<int>(pick.expert) - (call.common.peers.rank - call.attentionRanks) * call.localExperts;
  return within(expert, call.localExperts) ? expert : -1;
}

// The row that the pick has to itself here, or -1.
int32_t rowOf(const DispatchCall& call, int home, const Pick& pick) {
  const int32_t expert = localExpertOf(call, pick);
  if (expert < 0) return -1;
  if (!call.map.expertMajor)
    return pick.leads != 0 ? home * call.map.maxTokens + static_cast<int32_t>(pick.rankPlace) : -1;
  const auto place = static_cast<int32_t>(pick.value);
  return place < 0 ? -1 : scratch(call)[home * call.localExperts + expert] + place;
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
  rowsOf(call.map, home, token)[column] = sealed(call.map, Exchange::call(), row);
  if (expert >= 0) hw::tally(call.common.peers.state->expertTokens() + expert, 1);
}

template <bool kQuantizes>
void receivePiece(const DispatchCall& call, const Exchange& exchange, int home, const Chunk& chunk, int token,
                  uint32_t index) {
  const int self = call.common.peers.rank;
  const bool describes = index == 0 && chunk.share() == 0;
  const char* picks = exchange.regionFrom(home) + picksOffset(call, chunk, token);
  int32_t* rows = warpList<int32_t>(call.map.topk);
  Pick* kept = warpList<Pick>(call.map.topk) + call.map.topk;
  const int copies = warpCollect(rows, call.map.topk, [&](int column, int32_t& row) {
    const Pick pick = kept[column] = loadPick(picks, column);
    row = rowOf(call, home, pick);
    if (describes) notePick(call, home, token, picks, column, pick);
    return row >= 0;
  });
  if (copies == 0) return;
  const Piece own = pieceAt(call, chunk, index);
  // All receivers read a record soon after each other. Only the many stores of expert-major could evict it meanwhile.
  const hw::Use recordUse = call.map.expertMajor ? hw::Use::kAgain : hw::Use::kOnce;
  LANEWAY_ROLLED
  for (int pass = 0; pass < (kQuantizes ? 2 : 1); ++pass) {
    const Piece piece = pass == 0 ? own : fp8ScalesOf(call, own);
    const Part& part = piece.part;
    if (part.window != nullptr) continue;
    move(
        recordIn(call, exchange.region(call.pushes ? self : home, home), token, part) + piece.offset, recordUse,
        piece.bytes, part.outputAligned, copies,
        [&](int copy) { return part.output + static_cast<uint64_t>(rows[copy]) * part.rowBytes + piece.offset; },
        hw::Use::kOnce);
  }
  if (!describes || call.map.expertMajor) return;
  warpFor(call.map.topk, [&](int column) { describeRow(call, rows[0], column, kept[column]); });
}

// Counts the rank-major rows, and gives this lane's share of the unused ones no experts.
void closeBlocks(const DispatchCall& call, const Exchange& exchange) {
  const int ids = call.map.maxTokens * call.map.topk;
  LANEWAY_ROLLED
  for (int home = kWarps - 1 - hw::warp(); home < spec::kRanks; home += kWarps) {
    const int32_t rows = hw::shuffle(leadsWarp() ? countFrom(call, exchange, home, 0) : 0, 0);
    if (call.counters != nullptr && hw::block() == NBLOCKS - 1 && leadsWarp()) call.counters[home] = rows;
    const int first = rows * call.map.topk + hw::block() * hw::kWarpWidth + hw::thread();
    LANEWAY_ROLLED
    for (int at = first; at < ids; at += NBLOCKS * hw::kWarpWidth)
      call.outputIds[static_cast<int64_t>(home) * ids + at] = -1;
  }
}

template <bool kQuantizes>
void receive(const DispatchCall& call, const Exchange& exchange) {
  const int self = call.common.peers.rank;
  if (hw::block() == NBLOCKS - 1) {
    blockFor(kWarps, spec::kRanks,
             [&](int home) { call.map.batches[home] = sealed(call.map, Exchange::call(), Exchange::batches()[home]); });
    if (threadInBlock() == 0) *call.map.header = {call.map.stamp, Exchange::call(), call.tokens};
  }
  if (self < call.attentionRanks) return;
  if (call.map.expertMajor) placeHomes(call, exchange);
  forEachPiece(1, self, pieceCount(call), /*mayShare=*/true,
               [&](int home, const Chunk& chunk, int token, uint32_t piece) {
                 receivePiece<kQuantizes>(call, exchange, home, chunk, token, piece);
               });
  if (!call.map.expertMajor) closeBlocks(call, exchange);
}

// Collective over a warp. A failed call has received no rows.
LANEWAY_APART void clearOutputs(const DispatchCall& call) {
  fillWords(call.counters, call.map.expertMajor ? call.localExperts : spec::kRanks, 0);
  fillWords(call.outputIds, int64_t{spec::kRanks} * call.map.maxTokens * call.map.topk, -1);
}

// A digest of the windows of a direct call. The host has put the offsets in them into the signature.
uint32_t windowsDigest(const DispatchCall& call) {
  const auto keyOf = [&](const Part& part) {
    return part.window == nullptr ? 0 : hw::windowKey(call.common.peers, part.window);
  };
  constexpr uint64_t kMultiplier = 0x9E3779B97F4A7C15;
  return isDirect(call) ? (keyOf(call.tokenPart) * kMultiplier + keyOf(call.scalePart)) * kMultiplier >> 40 : 0;
}

template <bool kQuantizes>
void moveRows(const DispatchCall& call) {
  if (call.common.sends) prefetchInputs(call, chunkOf(call.tokens));
  const Exchange exchange(call.common, Operation::kDispatch, windowsDigest(call), /*writer=*/isDirect(call));
  const BatchOrder order(call, exchange);
  hw::syncBlock();
  const bool sent = !Exchange::failedAtEntry() && (!call.common.sends || send<kQuantizes>(call, exchange, order));
  if (sent && call.common.receives && exchange.await()) receive<kQuantizes>(call, exchange);
  exchange.end([&] { clearOutputs(call); });
}

}  // namespace

// Quantizing needs every register, so it has an entry of its own.
LANEWAY_KERNEL(dispatch, kWarps, DispatchCall) { moveRows<false>(call); }
LANEWAY_KERNEL(dispatch_computing, kWarps, DispatchCall) { moveRows<true>(call); }

}  // namespace laneway::ll
