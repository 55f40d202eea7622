// The pushers of a combine. They store this rank's term for each token into the ring at its home. A term is the token's
// one row here, the sum of its rows, or zeros if they were dropped.
#pragma once

#include "jit_templates/ht/sums.cuh"
#include "jit_templates/ht/terms.cuh"
#include "jit_templates/ht/walk.cuh"

namespace laneway::ht {

// Lists a token's rows in a slot, in column order and each with a weight of 1, and returns their number.
inline int listRows(const CombineCall& call, const Slot& slot, const Job& job, int token) {
  constexpr int kInFlight = 4;
  const RowMap& map = call.map;
  int rows = 0;
  const auto list = [&](int32_t row) {
    if (within(row, call.rows) && rows < map.localExperts) slot.terms()[rows++] = {row, 1};
  };
  if (job.arrival().dropped) return 0;
  if (!job.arrival().several || !map.expertMajor) {
    list(job.arrival().row);
    return rows;
  }
  const int32_t* columns = columnsOf(map, job.home, token);
  LANEWAY_ROLLED
  for (int first = 0; first < map.topk; first += kInFlight) {
    int32_t found[kInFlight];
    LANEWAY_UNROLL
    for (int next = 0; next < kInFlight; ++next)
      found[next] = first + next < map.topk ? hw::loadEntry(columns + first + next) : kNowhere;
    LANEWAY_UNROLL
    for (const int32_t row : found) list(row);
  }
  return rows;
}

// One thread's job in a bundle. One that is not `wanted` has no bytes.
struct Push {
  Push(const CombineCall& call, const Pipe& pipe, const Slot& slot, const Job& job, const Tile& tile, bool wanted)
      : pieces(wanted ? Pieces::of(call.slots, listRows(call, slot, job, tile.token), tile.bytes) : Pieces{}),
        record(pipe.record(call.ring, job.home, job.step,
                           lesser<uint32_t>(job.arrival().term, call.ring.recordsPerStep - 1))),
        hop(hopTo(call.peers, placeOf(job.home))),
        offset(tile.offset),
        copies(pieces.terms == 1 && !job.arrival().several) {}

  // Collective over the warp. The weights are fetched while the first pieces are on their way.
  void beginRound(const CombineCall& call, Copy& copy, const Slot& slot, uint32_t round) const {
    loadPieces(copy, slot, pieces, round, hw::Use::kOnce,
               [&](Term term) { return Origin{tileIn(call.input, call.tiling, term.row, Tile{}) + offset, {}}; });
    if (round != 0 || call.weighing != Weighing::kApply || copies) return;
    LANEWAY_ROLLED
    for (int term = 0; term < pieces.terms; ++term)
      slot.terms()[term].weight = call.inputWeights[slot.terms()[term].row];
  }

  Pieces pieces;
  char* record;
  Hop hop;
  uint32_t offset;  // of its tile in a row
  bool copies;      // the term is a row as it lies in the input, and its weight is applied at its home
};

// Collective over the warp. Sums one round of each job that is not a copy, straight into its record.
template <class Format>
void sendSums(const CombineCall& call, Copy& copy, int firstSlot, const Push& push, uint32_t round) {
  const uint32_t bytes = push.copies ? 0 : push.pieces.bytesIn(round);
  if (bytes != 0) copy.countStores(bytes, push.hop);
  LANEWAY_ROLLED
  for (uint32_t holders = hw::ballot(bytes != 0); holders != 0; holders &= holders - 1) {
    const int holder = firstAmong(holders);
    const Pieces pieces = push.pieces.of(holder);
    char* to = pointerOf(push.record, holder) + pieces.offsetIn(round);
    sumPieces<Format>(Slot(call, firstSlot + holder), pieces, round, [&](uint32_t offset, const hw::Vector& sum) {
      hw::storeVector(to + offset, sum, hw::Use::kKept);
    });
  }
  // The lists may then be overwritten.
  hw::syncWarp();
}

// Sends each token's term home. Its rows are loaded before the wait for room, which keeps DRAM out of the ring's cycle.
// The reducers read a single row of a home on this rail where it lies.
template <class Format>
void pushTerms(const CombineCall& call, const Pipe& pipe, int pusher) {
  Copy copy = warpsCopy();
  const int firstSlot = pusher * call.slots.bundle;
  const Slot slot(call, firstSlot + hw::thread());
  Walk walk(call, {call.map.expertMajor ? Skipped::kNone : Skipped::kRail, lagOf(call)});
  bool copied = false;
  for (Bundle next = walk.next(); next.jobs != 0;) {
    const Job job = next.job;
    const bool inPlace = !job.arrival().several && placeOf(job.home) == ownPlace(call.peers);
    const Push push(call, pipe, slot, job, walk.tileOf(job), next.holds() && !inPlace);
    // Only a copy holds its slot until it has landed. Sums travel while the next loads do.
    if (copied) copy.drain();
    copied = hw::ballot(push.copies) != 0;
    bool last = false;
    for (uint32_t round = 0; !last; ++round) {
      push.beginRound(call, copy, slot, round);
      if (round == 0) {
        copy.drain();
        pipe.reach(next.firstStep());
      }
      last = warpAll(push.pieces.bytesIn(round + 1) == 0);
      if (last) next = walk.next();
      copy.endLoads();
      if (round == 0 && !pipe.awaitRoomOn(job.home, call.ring, job.step)) return;
      if (round == 0 && push.copies)
        copy.store(push.record, slot.tile(), push.pieces.tileBytes, hw::Use::kKept, push.hop);
      sendSums<Format>(call, copy, firstSlot, push, round);
    }
  }
  copy.drain();
  pipe.finish();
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
inline void pushQuantized(const CombineCall& call, const Pipe& pipe, int pusher) {
  Copy copy = warpsCopy();
  const Slot slot(call, pusher);
  Walk walk(call, {Skipped::kNone, lagOf(call)});
  for (Job job = walk.next().job; job.step != kFinished; job = walk.next().job) {
    const Push push(call, pipe, slot, job, walk.tileOf(job), leadsWarp());
    const Pieces pieces = push.pieces.of(0);
    const bool copies = hw::ballot(push.copies) != 0;
    for (uint32_t round = 0; pieces.bytesIn(round) != 0; ++round) {
      push.beginRound(call, copy, slot, round);
      if (round == 0) {
        copy.drain();
        pipe.reach(job.step);
      }
      copy.endLoads();
      const auto keep = [&](uint32_t at, const hw::Vector& sum) {
        *reinterpret_cast<hw::Vector*>(slot.tile() + at) = sum;
      };
      if (!copies) sumPieces<Bf16>(slot, pieces, round, keep);
      hw::syncWarp();
      quantizePiece(slot, pieces, round);
      Copy::seal();
    }
    if (!pipe.awaitRoomOn(job.home, call.ring, job.step)) return;
    if (leadsWarp()) copy.store(push.record, slot.spare(), mxRecordBytes(pieces.tileBytes), hw::Use::kAgain, push.hop);
  }
  copy.drain();
  pipe.finish();
}

}  // namespace laneway::ht
