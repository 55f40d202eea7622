// The pushers of a combine. They store this rank's term for each token into the ring at its home. A term is the token's
// one row here, the sum of its rows, or zeros if they were dropped.
#pragma once

#include "jit_templates/ht/pieces.cuh"
#include "jit_templates/ht/sums.cuh"
#include "jit_templates/ht/walk.cuh"

namespace laneway::ht {

// What a sharer of a job finds in its first column. It is loaded one turn ahead.
inline int32_t firstColumn(const CombineCall& call, const Walk& walk, const Bundle& bundle) {
  const int column = walk.sharerOf(bundle).thread;
  if (!call.map.expertMajor || bundle.jobs == 0 || column >= call.map.topk) return kNowhere;
  return hw::loadEntry(columnsOf(call.map, bundle.job.home, walk.tileOf(bundle.job).token) + column);
}

// Collective over the warp. Lists the rows of each job's token in its tray, in column order and each with a weight of
// 1, and returns their number.
inline int listRows(const CombineCall& call, const Tray& tray, Sharer sharer, const Job& job, int token,
                    int32_t first) {
  const RowMap& map = call.map;
  return sharer.collect(tray.rows(), map.localExperts, map.expertMajor ? map.topk : 1,
                        [&](int column, WeightedRow& listed) {
                          listed = {map.expertMajor ? first : job.arrival().row, 1};
                          if (column >= sharer.threads)
                            listed.row = hw::loadEntry(columnsOf(map, job.home, token) + column);
                          return within(listed.row, call.rows) && !job.arrival().dropped;
                        });
}

// A span of a job's term, as each of its sharers knows it. One that is not `wanted` has no bytes.
struct Term {
  Term(const CombineCall& call, const Job& job, Span span, int rows, bool wanted = true)
      : pieces(wanted ? Pieces::of(call.trays, rows, span.bytes) : Pieces{}),
        offset(span.offset),
        copies(pieces.rows == 1 && !job.arrival().several) {}

  // Collective over the warp. The weights are fetched while the first pieces are on their way.
  void beginRound(const CombineCall& call, Copy& copy, const Tray& tray, Sharer sharer, uint32_t round) const {
    loadPieces(copy, tray, pieces, sharer, round, hw::Use::kOnce, [&](WeightedRow listed) {
      return Origin{tileIn(call.input, call.tiling, listed.row, {offset, 0}), {}};
    });
    if (round != 0 || call.weighing != Weighing::kApply || copies) return;
    sharer.deal(pieces.rows, [&](int row) { tray.rows()[row].weight = call.inputWeights[tray.rows()[row].row]; });
  }

  Pieces pieces;
  uint32_t offset;
  bool copies;  // the term is a row as it lies in the input, and its weight is applied at its home
};

// Where a job's term goes.
struct Target {
  Target(const CombineCall& call, const Job& job)
      : record(recordOf(call, call.ring, job.home, job.step,
                        lesser<uint32_t>(job.arrival().term, call.ring.recordsPerStep - 1))),
        hop(hopTo(call.peers, placeOf(job.home))) {}

  char* record;
  Hop hop;
};

// Collective over the warp. Sums one round of each job that is not a copy, straight into its record.
template <class Element>
void sendSums(const CombineCall& call, Copy& copy, const Tray& first, const Term& term, const Target& target,
              bool holds, uint32_t round) {
  const uint32_t bytes = holds && !term.copies ? term.pieces.bytesIn(round) : 0;
  if (bytes != 0) copy.countStores(bytes, target.hop);
  LANEWAY_ROLLED
  for (uint32_t holders = hw::ballot(bytes != 0); holders != 0; holders &= holders - 1) {
    const int holder = firstAmong(holders);
    const Pieces pieces = term.pieces.of(holder);
    char* to = pointerOf(target.record, holder) + pieces.offsetIn(round);
    const auto store = [&](uint32_t offset, const hw::Vector& sum) {
      hw::storeVector(to + offset, sum, hw::Use::kKept);
    };
    pieces.rows == 2 ? sumPair<Element>(first.of(holder), pieces, round, call.weighing == Weighing::kApply, store)
                     : sumPieces<Element>(first.of(holder), pieces, round, store);
  }
  // The lists may then be overwritten.
  hw::syncWarp();
}

// Sends each token's term home. Its rows are loaded before the wait for room, which keeps DRAM out of the ring's cycle.
// The reducers read a single row of a home on this rail where it lies.
template <class Element>
void pushTerms(const CombineCall& call) {
  Copy copy = warpsCopy();
  const Tray first(call, Lane::warp() * call.trays.bundle);
  Walk walk(call, {call.trays.bundle, call.map.expertMajor ? Skipped::kNone : Skipped::kRail, lagOf(call)});
  Bundle next = walk.next();
  int32_t column = firstColumn(call, walk, next);
  while (next.jobs != 0) {
    const Job job = next.job;
    const Sharer sharer = walk.sharerOf(next);
    const Tray tray = first.of(sharer.job);
    const Tile tile = walk.tileOf(job);
    const bool inPlace = !job.arrival().several && placeOf(job.home) == ownPlace(call.peers);
    const Target target(call, job);
    const Term term(call, job, tile, listRows(call, tray, sharer, job, tile.token, column),
                    !inPlace && sharer.hasPart());
    // Only a copy holds its tray until it has landed. Sums travel while the next loads do.
    copy.drainCopies();
    bool last = false;
    for (uint32_t round = 0; !last; ++round) {
      term.beginRound(call, copy, tray, sharer, round);
      if (round == 0) {
        copy.drain();
        writtenUpTo(next.firstStep());
      }
      last = warpAll(term.pieces.bytesIn(round + 1) == 0);
      if (last) {
        next = walk.next();
        column = firstColumn(call, walk, next);
      }
      copy.endLoads();
      if (round == 0 && !awaitRoomOn(call, job.home, job.step)) return;
      const Transfer whole{target.record, tray.tile(), term.pieces.tileBytes, target.hop};
      if (round == 0) copy.store(whole.onlyIf(term.copies && sharer.leads()), hw::Use::kKept);
      sendSums<Element>(call, copy, first, term, target, sharer.leads(), round);
    }
  }
  copy.drain();
  writtenUpTo(kFinished);
}

// Collective over the warp. Brings a piece of a term to the start of the tray. The last record has then landed, and the
// pusher has reached `step`. The tray must be sealed before the next piece.
inline Span bringPiece(const CombineCall& call, Copy& copy, const Tray& tray, const Term& term, uint32_t step,
                       uint32_t round) {
  term.beginRound(call, copy, tray, Sharer::among(1), round);
  if (round == 0) {
    copy.drain();
    writtenUpTo(step);
  }
  copy.endLoads();
  if (!term.copies) sumPieces<Bf16>(tray, term.pieces, round, storingAt(tray.tile()));
  hw::syncWarp();
  return {term.pieces.offsetIn(round), term.pieces.bytesIn(round)};
}

// Collective over the warp. Makes a tile's record in the tray's spare room.
template <class Quantizer>
void quantizeTerm(const CombineCall& call, Copy& copy, const Tray& tray, const Job& job, const Term& term) {
  const uint32_t tileBytes = term.pieces.tileBytes;
  // As many as the registers hold.
  constexpr int kPasses = Quantizer::format().bits / 4;
  float rowScale = 1;
  bool held = false;  // the tray has all of the term
  if constexpr (Quantizer::format().hasRowScale) {
    const Term row(call, job, {0, call.tiling.rowBytes}, term.pieces.rows);
    float largest = 0;
    for (uint32_t round = 0; row.pieces.bytesIn(round) != 0; ++round) {
      const Span piece = bringPiece(call, copy, tray, row, job.step, round);
      largest = greater(largest, Quantizer::largestFinite(piece.bytes / 2, loadingAt(tray.tile())));
      Copy::seal();
    }
    rowScale = Quantizer::rowScaleFor(largest);
    held = call.tiling.tiles == 1 && row.pieces.bytesIn(1) == 0;
  }
  for (uint32_t round = 0; term.pieces.bytesIn(round) != 0; ++round) {
    const Span piece = held ? Span{0, tileBytes} : bringPiece(call, copy, tray, term, job.step, round);
    Quantizer::template encodeRecord<kPasses>(tileBytes, piece, rowScale, loadingAt(tray.tile()),
                                              storingAt(tray.spare()));
    Copy::seal();
  }
}

// Collective over the warp. Sends the first `rows` of the tray's list as one quantized record, or returns false if the
// group has failed.
inline bool pushRecord(const CombineCall& call, Copy& copy, const Tray& tray, const Job& job, const Tile& tile,
                       int rows) {
  const Term term(call, job, tile, rows);
  uint32_t bytes = 0;
  withQuantizer</*kCombining=*/true>(call.format, [&]<class Chosen>(Chosen) {
    quantizeTerm<Chosen>(call, copy, tray, job, term);
    bytes = Chosen::format().recordBytes(tile.bytes / 2);
  });
  if (!awaitRoomOn(call, job.home, job.step)) return false;
  const Target target(call, job);
  copy.store(onceForWarp({target.record, tray.spare(), bytes, target.hop}), hw::Use::kAgain);
  return true;
}

// The same as `pushTerms` for quantized records, one at a time. This rank's own terms take the ring too.
inline void pushQuantized(const CombineCall& call) {
  Copy copy = warpsCopy();
  const Tray tray(call, Lane::warp());
  Walk walk(call, {1, Skipped::kNone, lagOf(call)});
  for (Bundle bundle = walk.next(); bundle.jobs != 0; bundle = walk.next()) {
    const Job& job = bundle.job;
    const Tile tile = walk.tileOf(job);
    const int rows = listRows(call, tray, Sharer::among(1), job, tile.token, firstColumn(call, walk, bundle));
    if (!pushRecord(call, copy, tray, job, tile, rows)) return;
  }
  copy.drain();
  writtenUpTo(kFinished);
}

}  // namespace laneway::ht
