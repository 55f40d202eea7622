// The pushers of a combine. They store this rank's term for each token into the ring at its home. A term is the token's
// one row here, the sum of its rows, or zeros if they were dropped.
#pragma once

#include "jit_templates/ht/sums.cuh"
#include "jit_templates/ht/terms.cuh"
#include "jit_templates/ht/walk.cuh"

namespace laneway::ht {

// What a sharer of a job finds in its first column. It is loaded one turn ahead.
inline int32_t firstColumn(const CombineCall& call, const Walk& walk, const Bundle& bundle) {
  const int column = walk.sharerOf(bundle).thread;
  if (!call.map.expertMajor || bundle.jobs == 0 || column >= call.map.topk) return kNowhere;
  return hw::loadEntry(columnsOf(call.map, bundle.job.home, walk.tileOf(bundle.job).token) + column);
}

// Collective over the warp. Lists the rows of each job's token in its slot, in column order and each with a weight of
// 1, and returns their number.
inline int listRows(const CombineCall& call, const Slot& slot, Sharer sharer, const Job& job, int token,
                    int32_t first) {
  const RowMap& map = call.map;
  return sharer.collect(slot.terms(), map.localExperts, map.expertMajor ? map.topk : 1,
                        [&](int column, WeightedRow& term) {
                          term = {map.expertMajor ? first : job.arrival().row, 1};
                          if (column >= sharer.threads)
                            term.row = hw::loadEntry(columnsOf(map, job.home, token) + column);
                          return within(term.row, call.rows) && !job.arrival().dropped;
                        });
}

// A job, as each of its sharers knows it. One that is not `wanted` has no bytes.
struct Push {
  Push(const CombineCall& call, const Job& job, const Tile& tile, int rows, bool wanted)
      : pieces(wanted ? Pieces::of(call.slots, rows, tile.bytes) : Pieces{}),
        record(recordOf(call, call.ring, job.home, job.step,
                        lesser<uint32_t>(job.arrival().term, call.ring.recordsPerStep - 1))),
        hop(hopTo(call.peers, placeOf(job.home))),
        offset(tile.offset),
        copies(pieces.terms == 1 && !job.arrival().several) {}

  // Collective over the warp. The weights are fetched while the first pieces are on their way.
  void beginRound(const CombineCall& call, Copy& copy, const Slot& slot, Sharer sharer, uint32_t round) const {
    loadPieces(copy, slot, pieces, sharer, round, hw::Use::kOnce, [&](WeightedRow term) {
      return Origin{tileIn(call.input, call.tiling, term.row, Tile{}) + offset, {}};
    });
    if (round != 0 || call.weighing != Weighing::kApply || copies) return;
    sharer.deal(pieces.terms, [&](int term) { slot.terms()[term].weight = call.inputWeights[slot.terms()[term].row]; });
  }

  Pieces pieces;
  char* record;
  Hop hop;
  uint32_t offset;  // of its tile in a row
  bool copies;      // the term is a row as it lies in the input, and its weight is applied at its home
};

// Collective over the warp. Sums one round of each job that is not a copy, straight into its record.
template <class Format>
void sendSums(const CombineCall& call, Copy& copy, const Slot& first, const Push& push, bool holds, uint32_t round) {
  const uint32_t bytes = holds && !push.copies ? push.pieces.bytesIn(round) : 0;
  if (bytes != 0) copy.countStores(bytes, push.hop);
  LANEWAY_ROLLED
  for (uint32_t holders = hw::ballot(bytes != 0); holders != 0; holders &= holders - 1) {
    const int holder = firstAmong(holders);
    const Pieces pieces = push.pieces.of(holder);
    char* to = pointerOf(push.record, holder) + pieces.offsetIn(round);
    const auto store = [&](uint32_t offset, const hw::Vector& sum) {
      hw::storeVector(to + offset, sum, hw::Use::kKept);
    };
    pieces.terms == 2 ? sumPair<Format>(first.of(holder), pieces, round, call.weighing == Weighing::kApply, store)
                      : sumPieces<Format>(first.of(holder), pieces, round, store);
  }
  // The lists may then be overwritten.
  hw::syncWarp();
}

// Sends each token's term home. Its rows are loaded before the wait for room, which keeps DRAM out of the ring's cycle.
// The reducers read a single row of a home on this rail where it lies.
template <class Format>
void pushTerms(const CombineCall& call) {
  Copy copy = warpsCopy();
  const Slot first(call, Lane::warp() * call.slots.bundle);
  Walk walk(call, {call.slots.bundle, call.map.expertMajor ? Skipped::kNone : Skipped::kRail, lagOf(call)});
  Bundle next = walk.next();
  int32_t column = firstColumn(call, walk, next);
  bool copied = false;
  while (next.jobs != 0) {
    const Job job = next.job;
    const Sharer sharer = walk.sharerOf(next);
    const Slot slot = first.of(sharer.job);
    const Tile tile = walk.tileOf(job);
    const bool inPlace = !job.arrival().several && placeOf(job.home) == ownPlace(call.peers);
    const Push push(call, job, tile, listRows(call, slot, sharer, job, tile.token, column),
                    !inPlace && sharer.hasPart());
    // Only a copy holds its slot until it has landed. Sums travel while the next loads do.
    if (copied) copy.drain();
    copied = push.copies && sharer.leads();
    bool last = false;
    for (uint32_t round = 0; !last; ++round) {
      push.beginRound(call, copy, slot, sharer, round);
      if (round == 0) {
        copy.drain();
        writtenUpTo(next.firstStep());
      }
      last = warpAll(push.pieces.bytesIn(round + 1) == 0);
      if (last) {
        next = walk.next();
        column = firstColumn(call, walk, next);
      }
      copy.endLoads();
      if (round == 0 && !awaitRoomOn(call, job.home, job.step)) return;
      if (round == 0 && copied) copy.store(push.record, slot.tile(), push.pieces.tileBytes, hw::Use::kKept, push.hop);
      sendSums<Format>(call, copy, first, push, sharer.leads(), round);
    }
  }
  copy.drain();
  writtenUpTo(kFinished);
}

// Collective over the warp. Adds a piece at the start of the slot to the MXFP8 record in its spare room.
inline void quantizePiece(const Slot& slot, const Pieces& pieces, uint32_t round) {
  const uint32_t offset = pieces.offsetIn(round);
  char* values = slot.spare() + offset / 2;
  char* scales = slot.spare() + mxScalesOffset(pieces.tileBytes) + offset / 2 / kElementsPerScaleByte;
  quantizeFp8<2>(
      pieces.bytesIn(round) / 2, Fp8::kMx,
      [&](uint32_t at) { return *reinterpret_cast<const hw::Vector*>(slot.tile() + at); },
      [&](uint32_t element, const hw::Vector& packed) { *reinterpret_cast<hw::Vector*>(values + element) = packed; },
      // Infinity takes the last exponent and turns the rest of its block to zeros. One more makes those NaN in the sum.
      [&](uint32_t at, auto scale) { scales[at] = static_cast<char>(scale == 254 ? 255 : scale); });
}

// The same as `pushTerms` for MXFP8 records, one at a time. This rank's own terms take the ring too.
inline void pushQuantized(const CombineCall& call) {
  Copy copy = warpsCopy();
  const Slot slot(call, Lane::warp());
  Walk walk(call, {1, Skipped::kNone, lagOf(call)});
  for (Bundle bundle = walk.next(); bundle.jobs != 0; bundle = walk.next()) {
    const Job& job = bundle.job;
    const Tile tile = walk.tileOf(job);
    const int rows = listRows(call, slot, Sharer::among(1), job, tile.token, firstColumn(call, walk, bundle));
    const Push push(call, job, tile, rows, /*wanted=*/true);
    const Pieces& pieces = push.pieces;
    for (uint32_t round = 0; pieces.bytesIn(round) != 0; ++round) {
      push.beginRound(call, copy, slot, Sharer::among(1), round);
      if (round == 0) {
        copy.drain();
        writtenUpTo(job.step);
      }
      copy.endLoads();
      const auto keep = [&](uint32_t at, const hw::Vector& sum) {
        *reinterpret_cast<hw::Vector*>(slot.tile() + at) = sum;
      };
      if (!push.copies) sumPieces<Bf16>(slot, pieces, round, keep);
      hw::syncWarp();
      quantizePiece(slot, pieces, round);
      Copy::seal();
    }
    if (!awaitRoomOn(call, job.home, job.step)) return;
    if (leadsWarp()) copy.store(push.record, slot.spare(), mxRecordBytes(pieces.tileBytes), hw::Use::kAgain, push.hop);
  }
  copy.drain();
  writtenUpTo(kFinished);
}

}  // namespace laneway::ht
