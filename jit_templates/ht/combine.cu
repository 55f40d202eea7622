// Combine: pushers store each rank's row for a token into the ring at its home, and reducers there sum the rows.
// The ring of a home in another team is at its relay.
#include "jit_templates/ht/direct.cuh"
#include "jit_templates/ht/pushers.cuh"
#include "jit_templates/ht/signal.cuh"
#include "jit_templates/ht/sums.cuh"

namespace laneway::ht {
namespace {

template <class Format, bool kQuantizes>
void moveRows(const CombineCall& call, const Pipe& pipe) {
  const int warp = hw::warp();
  if (call.weighing != Weighing::kNone) sendReturns(call);
  if (warp >= call.crew.workers()) {
    return pipe.passFlags(/*publishes=*/call.weighing != Weighing::kNone,
                          [&](int team, uint32_t step) { return summedParcel(call, team, step); });
  }
  const bool offers = !kAcrossTeams && !kQuantizes && call.window != nullptr;
  if (offers && !awaitGreetings(call)) return;
  if (offers && lane().direct) {
    pullSums<Format>(call, warp);
    pipe.finish();
  } else if (pipe.role() == Pipe::Role::kConsumer) {
    reduceTokens<Format, kQuantizes>(call, pipe, warp - call.crew.producers);
  } else if constexpr (kQuantizes) {
    pushQuantized(call, pipe, warp);
  } else {
    pushTerms<Format>(call, pipe, warp);
  }
}

// Collective over a warp. Nobody is to train on a failed call unawares.
LANEWAY_APART void clearOutputs(const CombineCall& call) {
  fillWithNan(call.output, int64_t{call.tokens} * call.tiling.rowBytes);
  fillWithNan(call.outputWeights, int64_t{call.tokens} * call.map.topk * int64_t{sizeof(float)});
}

// Collective over a warp. In a direct call the last lane to finish meets its teammates, and after that no peer reads
// this rank's input. A peer that has given up on the meeting may have reused its rows while they were read.
bool finishTogether(const CombineCall& call) {
  if (!lane().direct || !finishesLast(call.peers)) return true;
  return meet(call, spec::kTailSession) && peersPersist(call.peers);
}

template <class Format, bool kQuantizes>
void combine(const CombineCall& call) {
  const Pipe pipe(call, Operation::kCombine);
  if (call.signal.flags != nullptr && lane().failedAtEntry == 0) awaitSignal(call);
  if (lane().failedAtEntry == 0) moveRows<Format, kQuantizes>(call, pipe);
  hw::syncBlock();
  const bool completed = pipe.completed();
  if (call.weighing == Weighing::kReturn) {
    if (completed) writeWeightGradients(call);
    hw::syncBlock();
  }
  if (hw::warp() == 0) endCall(call.peers, completed && finishTogether(call), [&] { clearOutputs(call); });
}

}  // namespace

LANEWAY_KERNEL(combine_bf16, spec::kBf16Warps, CombineCall) { combine<Bf16, false>(call); }
LANEWAY_KERNEL(combine_fp16, spec::kFp16Warps, CombineCall) { combine<Fp16, false>(call); }
LANEWAY_KERNEL(combine_fp32, spec::kFp32Warps, CombineCall) { combine<Fp32, false>(call); }
LANEWAY_KERNEL(combine_quantized, spec::kBf16Warps, CombineCall) { combine<Bf16, true>(call); }

}  // namespace laneway::ht
