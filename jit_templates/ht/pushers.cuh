// The pushers of a combine. They store this rank's term for each token into the ring at its home.
#pragma once

#include "jit_templates/ht/arrivals.cuh"
#include "jit_templates/ht/sums.cuh"
#include "jit_templates/ht/terms.cuh"

namespace laneway::ht {

inline char* recordFor(const CombineCall& call, const Pipe& pipe, const Job& job) {
  return pipe.record(call.ring, job.home, job.step, lesser<uint32_t>(job.arrival.term, call.ring.recordsPerStep - 1));
}

// Fills the slot with what this rank adds to the job's tile: its row, the sum of its rows, or zeros if they were
// dropped. It calls `meanwhile` once, if it can while the row is on its way.
template <class Format, class Meanwhile>
void loadTerm(const CombineCall& call, Slot& slot, const Job& job, Meanwhile meanwhile) {
  const auto inputRow = [&](int32_t row) { return tileIn(call.input, call.tiling, row, Tile{}); };
  const Arrival& arrival = job.arrival;
  const bool single = !arrival.several && !arrival.dropped && within(arrival.row, call.rows);
  if (single) Slot::beginLoad(slot.tile(), inputRow(arrival.row) + job.tile.offset, job.tile.bytes, hw::Use::kOnce);
  meanwhile();
  if (single) return slot.endLoad();
  if (!arrival.several || arrival.dropped) return slot.clear();
  const int rows = listRows(call, slot, job.home, job.tile.token);
  sumTerms<Format>(slot, job.tile, rows, hw::Use::kOnce, [&](Term term) { return inputRow(term.row); });
}

// Turns the slot's tile into an MXFP8 record in its spare room, and returns the record's size.
inline uint32_t quantizeTerm(const Slot& slot, const Tile& tile) {
  const uint32_t elements = tile.bytes / 2;
  quantizeFp8<2>(
      elements, Fp8::kMx, [&](uint32_t offset) { return *reinterpret_cast<const hw::Vector*>(slot.tile() + offset); },
      [&](uint32_t element, const hw::Vector& packed) {
        *reinterpret_cast<hw::Vector*>(slot.spare() + element) = packed;
      },
      // Infinity takes the last exponent and turns the rest of its block to zeros. One more makes those NaN in the sum.
      [&](uint32_t offset, auto scale) {
        slot.spare()[mxScalesOffset(tile) + offset] = static_cast<char>(scale == 254 ? 255 : scale);
      });
  Slot::seal();
  return mxScalesOffset(tile) + divideUp(elements / kElementsPerScaleByte, kVectorBytes) * kVectorBytes;
}

// Sends each token's term home. The term is loaded while the last one crosses its link, and before the wait for room,
// which keeps DRAM out of the ring's cycle.
template <class Format, bool kQuantizes>
void pushTerms(const CombineCall& call, const Pipe& pipe, int pusher) {
  Slot slot(call.tiling);
  Arrivals arrivals(call, {pusher, call.crew.producers, kQuantizes ? Own::kAll : Own::kThoseWithSeveralRows,
                           /*wholeRows=*/false, lagOf(call)});
  for (Job job = arrivals.next(); job.step != kFinished; job = arrivals.next()) {
    loadTerm<Format>(call, slot, job, [&] {
      Slot::drain();
      pipe.reach(job.step);
    });
    const uint32_t bytes = kQuantizes ? quantizeTerm(slot, job.tile) : job.tile.bytes;
    if (!pipe.awaitRoomOn(job.home, call.ring, job.step)) return;
    Slot::store(recordFor(call, pipe, job), kQuantizes ? slot.spare() : slot.tile(), bytes,
                kQuantizes ? hw::Use::kAgain : hw::Use::kKept);
  }
  Slot::drain();
  pipe.finish();
}

// The same for terms that are one narrow row each. A round takes about as long for several of those as for one.
inline void pushBundles(const CombineCall& call, const Pipe& pipe, int pusher) {
  Slot slot(call.tiling);
  Arrivals arrivals(call, {pusher, call.crew.producers, Own::kNone, /*wholeRows=*/false, lagOf(call), call.bundleBits});
  const uint32_t bytes = call.tiling.rowBytes;
  while (const uint32_t holders = arrivals.nextBundle()) {
    const Job job = arrivals.held();
    const bool holds = (holders >> hw::thread() & 1) != 0;
    const bool kept = holds && !job.arrival.dropped && within(job.arrival.row, call.rows);
    if (holds) {
      slot.pushes()[placeAmong(holders)] = {kept ? tileIn(call.input, call.tiling, job.arrival.row, Tile{}) : nullptr,
                                            recordFor(call, pipe, job)};
    }
    const auto forEachPush = [&](auto visit) {
      LANEWAY_ROLLED
      for (int index = 0; index < hw::countBits(holders); ++index)
        visit(slot.pushes()[index], slot.tile() + index * call.ring.recordBytes);
    };
    const uint32_t loaders = hw::ballot(kept);
    if (loaders != holders) slot.clear();
    Slot::beginLoads(hw::countBits(loaders) * bytes, hw::Use::kOnce, [&](auto load) {
      forEachPush([&](Push push, char* inSlot) { load(inSlot, push.row, push.row == nullptr ? 0 : bytes); });
    });
    Slot::drain();
    pipe.reach(hw::warpMin(holds ? job.step : kFinished));
    slot.endLoad();
    if (!pipe.awaitRoomOn(job.home, call.ring, holds ? job.step : 0)) return;
    forEachPush([&](Push push, const char* inSlot) { Slot::store(push.record, inSlot, bytes, hw::Use::kKept); });
  }
  Slot::drain();
  pipe.finish();
}

}  // namespace laneway::ht
