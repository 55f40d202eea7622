// Combine: pushers store each rank's row for a token into the ring at its home, and reducers there sum the rows.
// The ring of a home in another team is at its relay.
#include "jit_templates/ht/by_columns.cuh"
#include "jit_templates/ht/direct.cuh"
#include "jit_templates/ht/each_row.cuh"
#include "jit_templates/ht/signal.cuh"
#include "jit_templates/ht/sums.cuh"

namespace laneway::ht {
namespace {

void postCredits(const CombineCall& call) {
  if (enterIf(warpAll(awaitPeers(call, [&] { return ringsAreFree(call); })))) postProgress<kConsumed>(call);
}

void listen(const CombineCall& call) {
  greet(call, /*publishes=*/call.weighing != Weighing::kNone);
  if (!hearGreetings(call, /*writer=*/false)) return;
  if (!kAcrossTeams && call.signal.flags != nullptr) hw::letNextKernelLaunch();
  hearPeers(call, [&] { forOtherTeams(call.peers, [&](int team) { tendChannel(call, TeamSums{call}, team); }); });
}

template <class Push, class Reduce>
void playRole(const CombineCall& call, Push push, Reduce reduce) {
  switch (call.crew.roleOf(Lane::warp())) {
    case Role::kProducer: return push();
    case Role::kConsumer: return reduce();
    case Role::kProducersHerald: return postProgress<kProduced>(call);
    case Role::kConsumersHerald: return postCredits(call);
    case Role::kListener: return listen(call);
    case Role::kGateway:
      if constexpr (kAcrossTeams) sendChunks(call, TeamSums{call});
  }
}

template <class Element>
void movePlain(const CombineCall& call) {
  if (!kAcrossTeams && call.window != nullptr && Lane::warp() < call.crew.workers()) {
    if (!awaitGreetings(call)) return;
    if (pipe().direct) return pullSums<Element>(call);
  }
  const auto reduceSlice = [](const Slice& slice, Addend* list) { slice.reducePlain<Element>(list); };
  const auto push = [&] {
    if constexpr (spec::kInvariant) {
      pushRows(call);
    } else {
      pushTerms<Element>(call);
    }
  };
  playRole(call, push, [&] { reduceTokens(call, reduceSlice); });
}

void moveQuantized(const CombineCall& call) {
  const auto reduceSlice = [&](const Slice& slice, Addend* list) {
    withQuantizer</*kCombining=*/true>(call.format, [&]<class Chosen>(Chosen) { slice.reduceQuantized<Chosen>(list); });
  };
  playRole(
      call, [&] { spec::kInvariant ? pushQuantizedRows(call) : pushQuantized(call); },
      [&] { reduceTokens(call, reduceSlice); });
}

void moveByColumns(const CombineCall& call) {
  playRole(call, [&] { pushByColumns(call); }, [&] { reduceByColumns(call); });
}

// Collective over a warp. Nobody is to train on a failed call unawares.
LANEWAY_APART void clearOutputs(const CombineCall& call) {
  fillWithNan(call.output, int64_t{call.tokens} * call.tiling.rowBytes);
  fillWithNan(call.outputWeights, int64_t{call.tokens} * call.map.topk * int64_t{sizeof(float)});
}

// Collective over a warp. In a direct call the last lane to finish meets its teammates, and after that no peer reads
// this rank's input. A peer that has given up on the meeting may have reused its rows while they were read.
bool finishTogether(const CombineCall& call) {
  if (!pipe().direct || !finishesLast(&call.peers.state->finishedReaders)) return true;
  return meet(call, spec::kTailSession) && peersPersist(call.peers);
}

// It reads nothing of the caller's but the row map before the first `awaitedParts` flags are set.
template <void (*kMoveRows)(const CombineCall&)>
void combine(const CombineCall& call, int awaitedParts) {
  openPipe(call, Operation::kCombine);
  if (awaitedParts != 0 && pipe().failedAtEntry == 0) awaitSignal(call, awaitedParts);
  if (pipe().failedAtEntry == 0) {
    if (call.weighing != Weighing::kNone) sendReturns(call);
    kMoveRows(call);
  }
  Lane::sync();
  const bool completed = hasCompleted(call);
  if (call.weighing == Weighing::kReturn) {
    if (completed) writeWeightGradients(call);
    Lane::sync();
  }
  if (Lane::warp() == 0) endCall(call.peers, completed && finishTogether(call), [&] { clearOutputs(call); });
}

// Only across teams does a signal come here.
template <class Element>
void combinePlain(const CombineCall& call) {
  combine<movePlain<Element>>(call, kAcrossTeams ? call.signal.parts : 0);
}

}  // namespace

LANEWAY_KERNEL(combine_bf16, spec::kBf16Warps, CombineCall) { combinePlain<Bf16>(call); }
LANEWAY_KERNEL(combine_fp16, spec::kFp16Warps, CombineCall) { combinePlain<Fp16>(call); }
LANEWAY_KERNEL(combine_fp32, spec::kFp32Warps, CombineCall) { combinePlain<Fp32>(call); }
LANEWAY_KERNEL(combine_quantized, spec::kBf16Warps, CombineCall) { combine<moveQuantized>(call, 0); }
LANEWAY_EARLY_KERNEL(combine_by_columns, spec::kByColumnsWarps, CombineCall) {
  if (kAcrossTeams) return;
  if (call.crew.roleOf(Lane::warp()) == Role::kListener && leadsWarp()) {
    awaitEarlierCalls(call.peers);
    countSteps(call);
  }
  combine<moveByColumns>(call, 1);
}

}  // namespace laneway::ht
