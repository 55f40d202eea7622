// Combine: pushers store each rank's row for a token into the ring at its home, and reducers there sum the rows.
//
// In a direct call there is no ring: every worker loads its tokens' rows from the peers' windows and sums them.
#include "jit_templates/fp8.cuh"
#include "jit_templates/ht/arrivals.cuh"
#include "jit_templates/ht/pipe.cuh"
#include "jit_templates/ht/signal.cuh"
#include "jit_templates/ht/terms.cuh"

namespace laneway::ht {
namespace {

// Fills the slot with what this rank adds to the job's tile: its row, the sum of its rows, or zeros if they were
// dropped.
template <class Format>
void loadTerm(const CombineCall& call, Slot& slot, const Job& job) {
  const auto inputRow = [&](int32_t row) { return tileIn(call.input, call.tiling, row, Tile{}); };
  if (job.arrival.several && !job.arrival.dropped) {
    const int rows = listRows(call, slot, job.home, job.tile.token);
    return sumTerms<Format>(slot, job.tile, rows, hw::Use::kOnce, [&](Term term) { return inputRow(term.row); });
  }
  if (job.arrival.dropped || !within(job.arrival.row, call.rows)) return slot.clear();
  Slot::beginLoad(slot.tile(), inputRow(job.arrival.row) + job.tile.offset, job.tile.bytes, hw::Use::kOnce);
  slot.endLoad();
}

// An MXFP8 record has a byte for each element of the tile, and then the scales.
uint32_t mxScalesOffset(const Tile& tile) { return tile.bytes / 2; }

// Turns the slot's tile into an MXFP8 record in its spare room, and returns the record's size.
uint32_t quantizeTerm(const Slot& slot, const Tile& tile) {
  const uint32_t elements = tile.bytes / 2;
  quantizeFp8<2>(
      elements, Fp8::kMx, [&](uint32_t offset) { return *reinterpret_cast<const hw::Vector*>(slot.tile() + offset); },
      [&](uint32_t element, const hw::Vector& packed) {
        *reinterpret_cast<hw::Vector*>(slot.spare() + element) = packed;
      },
      [&](uint32_t offset, auto scale) { slot.spare()[mxScalesOffset(tile) + offset] = static_cast<char>(scale); });
  Slot::seal();
  return mxScalesOffset(tile) + divideUp(elements / kElementsPerScaleByte, kVectorBytes) * kVectorBytes;
}

// Sends each token's term home. The term is loaded before the wait for room, which keeps DRAM out of the ring's cycle.
template <class Format>
void pushTerms(const CombineCall& call, const Pipe& pipe, int pusher, int pushers, bool quantizes) {
  Slot slot(call.tiling);
  Arrivals arrivals(call, {pusher, pushers, quantizes ? Own::kAll : Own::kThoseWithSeveralRows, /*wholeRows=*/false});
  for (Job job{}; arrivals.next(job);) {
    pipe.reach(job.step);
    loadTerm<Format>(call, slot, job);
    const uint32_t bytes = quantizes ? quantizeTerm(slot, job.tile) : job.tile.bytes;
    if (!pipe.awaitRoomOn(job.home, call.ring, job.step)) return;
    const uint32_t term = lesser<uint32_t>(job.arrival.term, call.ring.recordsPerStep - 1);
    Slot::store(pipe.record(call.ring, job.home, job.step, term), quantizes ? slot.spare() : slot.tile(), bytes,
                hw::Use::kAgain);
    Slot::drain();
  }
  pipe.finish();
}

// What a reducer must know of one of this rank's tokens.
struct Sum {
  uint64_t ownArrival;
  uint32_t terms;
};

Sum sumAt(const CombineCall& call, uint32_t step) {
  const int token = tileAt(call.tiling, step).token;
  if (token >= call.tokens) return {};
  return {arrivalWord(call.map, call.peers.rank, token), call.map.terms[token]};
}

// One warp's part of one step: bytes `begin` to `end` of the tile.
struct Slice {
  Tile tile;
  uint32_t begin;
  uint32_t end;
  const char* records;
  char* output;
  int terms;
};

// Sums a slice in ascending rank order. A single row of this rank's own is read where it lies.
template <class Format, int kTerms>
void reduceSlice(const CombineCall& call, const Slice& slice, Arrival own) {
  const int ownTerm = own.row >= 0 && !own.several ? own.term : -1;
  const bool ownKept = within(own.row, call.rows) && !own.dropped;
  const char* ownRow = tileIn(call.input, call.tiling, ownKept ? own.row : 0, slice.tile);
  // A dropped row of this rank's own is left out, and the terms after it move up.
  const int skipped = ownTerm >= 0 && !ownKept ? 1 : 0;
  const auto termAt = [&](int index) { return index + (index >= ownTerm ? skipped : 0); };
  reduce<Format, kTerms>(
      slice.terms - skipped, slice.begin, slice.end,
      [&](int index, uint32_t offset) {
        const int term = termAt(index);
        return hw::loadVector((term == ownTerm ? ownRow : slice.records + term * call.ring.recordBytes) + offset,
                              hw::Use::kOnce);
      },
      [&](int index) { return weightOfTerm(call, slice.tile.token, termAt(index)); },
      [&](uint32_t offset, const hw::Vector& sum) { hw::storeVector(slice.output + offset, sum, hw::Use::kOnce); });
}

// The same for MXFP8 records, which this rank's own terms have too.
template <int kTerms>
void reduceQuantizedSlice(const CombineCall& call, const Slice& slice) {
  reduce<Bf16, kTerms>(
      slice.terms, slice.begin, slice.end,
      [&](int term, uint32_t offset) {
        const char* record = slice.records + term * call.ring.recordBytes;
        const uint64_t bytes = hw::loadPeer(reinterpret_cast<const uint64_t*>(record + offset / 2));
        const auto* scales = reinterpret_cast<const uint8_t*>(record + mxScalesOffset(slice.tile));
        return hw::Vector{{static_cast<uint32_t>(bytes), static_cast<uint32_t>(bytes >> 32),
                           hw::loadPeer(scales + offset / 2 / kElementsPerScaleByte), 0}};
      },
      [&](int term) { return weightOfTerm(call, slice.tile.token, term); },
      [&](uint32_t offset, const hw::Vector& sum) { hw::storeVector(slice.output + offset, sum, hw::Use::kOnce); },
      [](VectorSum<Bf16>& sum, float weight, const hw::Vector& loaded) {
        sum.add(hw::bitCast<float>(loaded.words[2] << 23) * weight, [&](int element) {
          return hw::widenE4m3(static_cast<uint8_t>(loaded.words[element / 4] >> element % 4 * 8));
        });
      });
}

// The reducers share each tile slice by slice, so that its place in the ring is free again soon.
template <class Format, Crew kCrew>
void reduceTokens(const CombineCall& call, const Pipe& pipe, uint32_t reducer, bool quantizes) {
  // As many as the registers hold: 80 a thread up to 24 warps, and 64 beyond.
  constexpr int kTerms = kCrew.warps() <= 24 ? 3 : 2;
  const uint32_t steps = stepsFor(call.tiling, call.tokens);
  const uint32_t slices = divideUp(call.tiling.tileBytes, kSliceBytes);
  Sum ahead = sumAt(call, reducer / slices);
  for (uint32_t index = reducer; index / slices < steps; index += kCrew.consumers) {
    const uint32_t step = index / slices;
    const Sum sum = ahead;
    pipe.reach(step);
    ahead = sumAt(call, (index + kCrew.consumers) / slices);
    if (!pipe.awaitProduced(step)) return;
    const Tile tile = tileAt(call.tiling, step);
    const Slice slice{.tile = tile,
                      .begin = index % slices * kSliceBytes,
                      .end = lesser((index % slices + 1) * kSliceBytes, tile.bytes),
                      .records = pipe.record(call.ring, call.peers.rank, step),
                      .output = tileIn(call.output, call.tiling, tile.token, tile),
                      .terms = static_cast<int>(lesser(sum.terms, call.ring.recordsPerStep))};
    quantizes ? reduceQuantizedSlice<kTerms>(call, slice)
              : reduceSlice<Format, kTerms>(call, slice, hw::bitCast<Arrival>(sum.ownArrival));
  }
  pipe.finish();
}

// The work of one warp in a direct call.
template <class Format>
void pullSums(const CombineCall& call, int worker) {
  if (worker >= call.directWorkers) return;
  const Tiling& tiling = call.directTiling;
  Slot slot(tiling);
  const uint32_t steps = stepsFor(tiling, call.tokens);
  for (uint32_t step = worker; step < steps; step += call.directWorkers) {
    const Tile tile = tileAt(tiling, step);
    // There is no ring to keep in L2, and loads that give way to what is left of one took 4% longer.
    sumTerms<Format>(slot, tile, listVisits(call, slot, tile.token), hw::Use::kAgain,
                     [&](Term term) { return offeredRow(tiling, hw::bitCast<Visit>(term.row)); });
    Slot::store(tileIn(call.output, tiling, tile.token, tile), slot.tile(), tile.bytes, hw::Use::kOnce);
  }
}

template <class Format, Crew kCrew>
void moveRows(const CombineCall& call, const Pipe& pipe, bool quantizes) {
  const int warp = hw::warp();
  if (call.weighing != Weighing::kNone) sendReturns(call, kCrew.warps());
  if (warp >= kCrew.workers()) return pipe.passFlags(/*publishes=*/call.weighing != Weighing::kNone);
  if (call.window != nullptr && !awaitGreetings(call)) return;
  if (call.window != nullptr && lane().direct) {
    pullSums<Format>(call, warp);
    pipe.finish();
  } else if (pipe.role() == Pipe::Role::kProducer) {
    pushTerms<Format>(call, pipe, warp, kCrew.producers, quantizes);
  } else {
    reduceTokens<Format, kCrew>(call, pipe, warp - kCrew.producers, quantizes);
  }
}

// Collective over the block. Fills this lane's tokens with NaN, so that nobody trains on a failed call unawares.
LANEWAY_APART void poisonOutput(const CombineCall& call, int warps) {
  LANEWAY_ROLLED
  for (int token = hw::block(); token < call.tokens; token += NBLOCKS) {
    char* row = tileIn(call.output, call.tiling, token, Tile{});
    blockFor(warps, static_cast<int>(call.tiling.rowBytes / kVectorBytes),
             [&](int index) { hw::storeVector(row + index * kVectorBytes, kNotANumber, hw::Use::kOnce); });
  }
}

template <class Format, Crew kCrew>
void combine(const CombineCall& call, bool quantizes) {
  const Pipe pipe(call, kCrew, Operation::kCombine);
  if (call.signal.flags != nullptr && lane().failedAtEntry == 0) awaitSignal(call, kCrew.warps());
  if (lane().failedAtEntry == 0) moveRows<Format, kCrew>(call, pipe, quantizes);
  hw::syncBlock();
  const bool completed = pipe.completed();
  if (call.weighing == Weighing::kReturn) {
    writeWeightGradients(call, kCrew.warps(), !completed);
    hw::syncBlock();
  }
  if (!completed) return poisonOutput(call, kCrew.warps());
  // The last lane to finish meets the peers. After that every ring is empty, so the next call may fill it at once, and
  // no peer reads this rank's input.
  if (hw::warp() == 0 && finishesLast(call.peers)) meet(call, spec::kTailSession);
}

}  // namespace

LANEWAY_KERNEL(combine_bf16, spec::kBf16Crew.warps(), CombineCall) {
  combine<Bf16, spec::kBf16Crew>(call, call.quantizes);
}
LANEWAY_KERNEL(combine_fp16, spec::kFp16Crew.warps(), CombineCall) { combine<Fp16, spec::kFp16Crew>(call, false); }
LANEWAY_KERNEL(combine_fp32, spec::kFp32Crew.warps(), CombineCall) { combine<Fp32, spec::kFp32Crew>(call, false); }

}  // namespace laneway::ht
