// A dispatch by experts, which a kernel of the caller's can follow. Each home makes its batch readable, and each rank
// then pulls the tokens in the order of its experts. A token is still pulled once, and stored to all of its rows.
//
// The batch is staged in the memory of the rings, which is free once every peer has greeted, and again once all have
// ended the call. One that does not fit takes several rounds. In a direct call the peers read the tiles from the input,
// and only scales and weights are staged.
#pragma once

#include "jit_templates/ht/counters.cuh"
#include "jit_templates/ht/expert_order.cuh"
#include "jit_templates/ht/heralds.cuh"
#include "jit_templates/ht/row_kinds.cuh"
#include "jit_templates/ht/signal.cuh"

namespace laneway::ht {

// The run of a lane's tokens that all homes stage at once, and where it lies. The pullers have no registers to spare
// for it, so it is kept in shared memory.
struct Round {
  const DispatchCall& call;
  Run& run = pipe().round;

  static const Staging& stagingOf(const DispatchCall& call) {
    return pipe().direct ? call.byExperts.inPlace : call.byExperts.staged;
  }
  char* areaOn(int seat) const {
    return pipe().windows[seat] + call.byExperts.area.offset + Lane::number() * call.byExperts.area.laneBytes;
  }
  uint32_t* order() const { return reinterpret_cast<uint32_t*>(areaOn(ownSeat(call.peers))); }
  uint32_t firstStep() const { return run.first * call.tiling.tiles; }
  char* record(int home, uint32_t step) const {
    const Staging& staging = stagingOf(call);
    return areaOn(home) + staging.recordsOffset + uint64_t{step - firstStep()} * staging.recordBytes;
  }
  // The end of this rank's own steps.
  uint32_t ownEnd() const { return lesser(run.first + run.tokens, laneTokens(call.tokens)) * call.tiling.tiles; }
};

inline Tray firstTrayByExperts(const DispatchCall& call) {
  const Trays& trays = call.byExperts.trays;
  return {call.tiling, trays, Lane::room() + Lane::warp() * trays.bundle * trays.bytes};
}

// Collective over a worker.
inline void stageRecords(const DispatchCall& call, Copy& copy, const Round& round) {
  const Tray tray = firstTrayByExperts(call);
  for (uint32_t step = round.firstStep() + Lane::warp(); step < round.ownEnd(); step += call.byExperts.workers) {
    const Tile tile = tileAt(call.tiling, step);
    makeRecord<Quantized>(call, copy, tray, tile);
    copy.store(onceForWarp({round.record(ownSeat(call.peers), step), tray.tile(), recordBytesOf(call.tiling, tile)}),
               hw::Use::kAgain);
  }
  copy.drain();
}

// Collective over the lane, in a direct call.
inline void stageScalesAndWeights(const DispatchCall& call, const Round& round) {
  const Tiling& tiling = call.tiling;
  const int self = ownSeat(call.peers);
  const int topk = call.map.topk;
  const int tokens = lesser(round.run.tokens, laneTokens(call.tokens) - round.run.first);
  Lane::deal(tiling.weightBytes == 0 ? 0 : tokens * topk, [&](int index) {
    const uint32_t step = (round.run.first + index / topk) * tiling.tiles;
    auto* weights = reinterpret_cast<float*>(round.record(self, step) + (tiling.weightsOffset - tiling.tileBytes));
    weights[index % topk] = call.inputWeights[tileAt(tiling, step).token * topk + index % topk];
  });
  if (tiling.scaleRowBytes != 0) {
    for (uint32_t step = round.firstStep() + Lane::warp(); step < round.ownEnd(); step += call.crew.warps()) {
      const Tile tile = tileAt(tiling, step);
      gather(call.inputScales, tile.token, scalesOf(tiling, tile), storingAt(round.record(self, step)));
    }
  }
}

// Collective over the warp. Claims the next tokens of the order, as the jobs of their first tiles.
inline Bundle claimTokens(const DispatchCall& call, const Round& round, int bundleJobs) {
  const int jobs = pipe().roundJobs;
  const int first = claimFrom(&pipe().claimedBundles) * bundleJobs;
  if (first >= jobs) return {};
  const uint32_t entry = round.order()[lesser(first + Sharer::among(bundleJobs).job, jobs - 1)];
  const int home = static_cast<int>(entry % spec::kRanks);
  const uint32_t step = (round.run.first + lesser<int>(entry / spec::kRanks, round.run.tokens - 1)) * call.tiling.tiles;
  return {lesser(bundleJobs, jobs - first),
          {step, home, arrivalEntry(call.map, home, tileAt(call.tiling, step).token)}};
}

// Collective over the warp. Starts to load the record of each job into its tray. Its other readers come much
// later, so it is not to take L2 from the caller's kernel.
inline void beginPulling(const DispatchCall& call, Copy& copy, const Round& round, const Job& job,
                         const Delivery& own) {
  const Tiling& tiling = call.tiling;
  const Tile& tile = own.tile;
  const Offer& input = pipe().offers[job.home];
  const uint32_t unstaged = pipe().direct ? tiling.tileBytes : 0;
  const uint32_t stagedBytes = own.sharer.leads() ? recordBytesOf(tiling, tile) - unstaged : 0;
  const uint32_t inputBytes = own.sharer.leads() && pipe().direct && tile.token < input.rows ? tile.bytes : 0;
  const Hop hop = hopTo(call.peers, job.home);
  copy.beginLoads(stagedBytes + inputBytes);
  if (pipe().direct)
    copy.load({own.tray.tile(), tileIn(input.first, tiling, tile.token, tile), inputBytes, hop}, hw::Use::kOnce);
  copy.load({own.tray.tile() + unstaged, round.record(job.home, job.step), stagedBytes, hop}, hw::Use::kOnce);
}

// Collective over a worker. Counting a row takes a fence, so a token's rows are counted while the next is on its way.
inline void pullInOrder(const DispatchCall& call, Copy& copy, const Round& round) {
  const int bundleJobs = lesser(call.byExperts.trays.bundle, hw::kWarpWidth);
  const Sharer dealt = Sharer::among(bundleJobs);
  const Tray first = firstTrayByExperts(call);
  const Tray tray = first.of(dealt.job);
  const LandedRows landed(call);
  Arrival stored = kNoArrival;
  const auto countStored = [&] {
    dealRows(call, tray.columns(), stored, dealt, [&](int32_t row) { landed.count(row); });
    stored = kNoArrival;
    hw::syncWarp();
  };
  for (Bundle next = claimTokens(call, round, bundleJobs); next.jobs != 0;) {
    Bundle bundle = next;
    const Sharer sharer{dealt.job, dealt.job < bundle.jobs ? dealt.thread : dealt.threads, dealt.threads};
    for (uint32_t index = 0; index < call.tiling.tiles; ++index, ++bundle.job.step) {
      const Delivery own{tray, tileAt(call.tiling, bundle.job.step), bundle.job.arrival(), sharer};
      copy.drain();
      copy.reclaim();
      beginPulling(call, copy, round, bundle.job, own);
      countStored();
      fetchColumns(call, tray, bundle.job.home, own.tile, sharer);
      if (index == 0) next = claimTokens(call, round, bundleJobs);
      copy.endLoads();
      call.weighsRows ? Gradients::deliverBundle(call, copy, first, bundle)
                      : deliver</*kAnyLayout=*/true>(call, copy, own);
    }
    if (sharer.hasPart()) stored = bundle.job.arrival();
  }
  copy.drain();
  hw::syncWarp();
  countStored();
}

// Collective over one worker. The padding comes first, since early flags wait for it.
inline void settleUnusedRows(const DispatchCall& call) {
  const LandedRows landed(call);
  LANEWAY_ROLLED
  for (int part = 0; part < (call.zeroesTail ? 2 : 1); ++part) {
    const UnusedRows rows(call, /*padding=*/part == 0, /*tail=*/part == 1);
    if (call.zeroesPadding) zeroRows</*kAnyLayout=*/true>(call, firstTrayByExperts(call), rows, 0, 1);
    hw::syncWarp();
    rows.deal(hw::thread(), hw::kWarpWidth, [&](int32_t row) { landed.count(row); });
  }
}

// These two are collective over the lane. Its last warp, which is no worker, passes the flags.
inline bool passesFlags(const DispatchCall& call) { return Lane::warp() == call.crew.warps() - 1; }
inline void postRound(const DispatchCall& call, Side side, uint32_t position) {
  Lane::sync();
  if (passesFlags(call)) postPosition(call, side, position, /*publishes=*/true);
}
// Returns false if the group has failed. A peer that has given up may have reused its input while it was read.
inline bool awaitRound(const DispatchCall& call, Side side, uint32_t position) {
  uint32_t& heard = pipe().heard[side][ownSeat(call.peers)];
  if (passesFlags(call)) {
    bool came = true;
    warpFor(spec::kTeamSize, [&](int seat) {
      came = came && awaitPeers(call, [&] { return progressOf(call, side, Lane::number(), seat) >= position; });
    });
    if (warpAll(came) && (side == kProduced || peersPersist(call.peers)) && leadsWarp()) heard = position;
  }
  Lane::sync();
  return heard == position;
}

// Collective over the lane. Takes the run from `first`, and returns its end, or kFinished if it is the last. The first
// run is the short one, since most flags come only in the last.
inline uint32_t beginRound(const DispatchCall& call, int first) {
  const int left = laneTokens(longestBatch(call.map)) - first;
  const int tokens = left <= 0 ? 0 : (left - 1) % Round::stagingOf(call).tokens + 1;
  if (Lane::thread() == 0) {
    pipe().round = {first, tokens};
    pipe().claimedBundles = 0;
  }
  Lane::sync();
  return tokens < left ? first + tokens : kFinished;
}

// Collective over the lane, after the greetings.
inline void dispatchByExperts(const DispatchCall& call) {
  hw::letNextKernelLaunch();
  if (Lane::isLast()) writeCounters(call.map, call.counters);
  Copy copy = warpsCopy();
  const bool works = Lane::warp() < call.byExperts.workers;
  const Round round{call};
  for (uint32_t staged = 0; staged != kFinished;) {
    staged = beginRound(call, static_cast<int>(staged));
    if (pipe().direct) {
      stageScalesAndWeights(call, round);
    } else if (works) {
      stageRecords(call, copy, round);
    }
    postRound(call, kProduced, staged);
    const int jobs = sortByExperts(call, round.run, round.order());
    if (Lane::thread() == 0) pipe().roundJobs = jobs;
    if (!awaitRound(call, kProduced, staged)) return;
    if (round.run.first == 0 && Lane::warp() == call.byExperts.workers - 1) settleUnusedRows(call);
    if (works) pullInOrder(call, copy, round);
    postRound(call, kConsumed, staged);
    if (!awaitRound(call, kConsumed, staged)) return;
  }
  readUpTo(kFinished);
}

}  // namespace laneway::ht
