// Combine: pushers store each rank's row for a token into the ring at its home, and reducers there sum the rows.
// The ring of a home in another team is at its relay.
//
// In a direct call there is no ring: every worker loads its tokens' rows from the peers' windows and sums them.
#include "jit_templates/ht/arrivals.cuh"
#include "jit_templates/ht/signal.cuh"
#include "jit_templates/ht/sums.cuh"
#include "jit_templates/ht/terms.cuh"

namespace laneway::ht {
namespace {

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

// Sends each token's term home. The term is loaded while the last one crosses its link, and before the wait for room,
// which keeps DRAM out of the ring's cycle.
template <class Format>
void pushTerms(const CombineCall& call, const Pipe& pipe, int pusher, int pushers, bool quantizes) {
  Slot slot(call.tiling);
  Arrivals arrivals(
      call, {pusher, pushers, quantizes ? Own::kAll : Own::kThoseWithSeveralRows, /*wholeRows=*/false, lagOf(call)});
  for (Job job{}; arrivals.next(job);) {
    loadTerm<Format>(call, slot, job, [&] {
      Slot::drain();
      pipe.reach(job.step);
    });
    const uint32_t bytes = quantizes ? quantizeTerm(slot, job.tile) : job.tile.bytes;
    if (!pipe.awaitRoomOn(job.home, call.ring, job.step)) return;
    const uint32_t term = lesser<uint32_t>(job.arrival.term, call.ring.recordsPerStep - 1);
    Slot::store(pipe.record(call.ring, job.home, job.step, term), quantizes ? slot.spare() : slot.tile(), bytes,
                quantizes ? hw::Use::kAgain : hw::Use::kKept);
  }
  Slot::drain();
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
  if (warp >= kCrew.workers()) {
    return pipe.passFlags(/*publishes=*/call.weighing != Weighing::kNone,
                          [&](int team, uint32_t step) { return summedParcel(call, team, step); });
  }
  const bool offers = !kAcrossTeams && call.window != nullptr;
  if (offers && !awaitGreetings(call)) return;
  if (offers && lane().direct) {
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
  // The last lane to finish meets its teammates. After that no peer reads this rank's input, and all tables of returns
  // are free. Other calls need neither, and save the barrier's 3 us.
  const bool meets = lane().direct || call.weighing != Weighing::kNone;
  if (meets && hw::warp() == 0 && finishesLast(call.peers)) meet(call, spec::kTailSession);
}

}  // namespace

LANEWAY_KERNEL(combine_bf16, spec::kBf16Crew.warps(), CombineCall) {
  combine<Bf16, spec::kBf16Crew>(call, call.quantizes);
}
LANEWAY_KERNEL(combine_fp16, spec::kFp16Crew.warps(), CombineCall) { combine<Fp16, spec::kFp16Crew>(call, false); }
LANEWAY_KERNEL(combine_fp32, spec::kFp32Crew.warps(), CombineCall) { combine<Fp32, spec::kFp32Crew>(call, false); }

}  // namespace laneway::ht
