// A direct combine, which has no ring: every worker loads its tokens' rows from the peers' windows and sums them.
#pragma once

#include "jit_templates/ht/heralds.cuh"
#include "jit_templates/ht/pieces.cuh"
#include "jit_templates/ht/returns.cuh"

namespace laneway::ht {

// The rows in all windows that hold one of this rank's tokens, in rank order. Each `row` is a Visit.
inline int listVisits(const CombineCall& call, const Tray& tray, int token) {
  const int terms = termsOf(call.map, 0, token);
  return warpCollect(tray.rows(), call.map.mostTerms, [&](int index, WeightedRow& row) {
    const Visit visit = visitOf(call.map, token, index);
    if (index >= terms) return false;
    row = {hw::bitCast<int32_t>(visit), weightOfTerm(call, 0, token, index)};
    return offeredRow(call.tiling, visit) != nullptr;
  });
}

// The work of one warp, once the greetings have been heard.
template <class Element>
void pullSums(const CombineCall& call) {
  const int worker = Lane::warp();
  const SumPlan& plan = call.sums;
  if (worker >= plan.directWorkers) return readUpTo(kFinished);
  Copy copy = warpsCopy();
  const Tiling& tiling = plan.directTiling;
  const Tray tray(tiling, plan.directTrays, Lane::room() + worker * plan.directTrays.bytes);
  const uint32_t steps = stepsFor(tiling, call.tokens);
  for (uint32_t step = worker; step < steps; step += plan.directWorkers) {
    const Tile tile = tileAt(tiling, step);
    const Pieces pieces = Pieces::of(plan.directTrays, listVisits(call, tray, tile.token), tile.bytes);
    for (uint32_t round = 0; pieces.bytesIn(round) != 0; ++round) {
      // There is no ring to keep in L2, and loads that give way to what is left of one took 4% longer.
      loadPieces(copy, tray, pieces, Sharer::among(1), round, hw::Use::kAgain, [&](WeightedRow listed) {
        const auto visit = hw::bitCast<Visit>(listed.row);
        return Origin{offeredRow(tiling, visit) + tile.offset, hopTo(call.peers, placeVisited(visit))};
      });
      copy.endLoads();
      char* to = tileIn(call.output, tiling, tile.token, tile) + pieces.offsetIn(round);
      sumPieces<Element>(tray, pieces, round, [&](uint32_t offset, const hw::Vector& sum) {
        hw::storeVector(to + offset, sum, hw::Use::kOnce);
      });
    }
  }
  readUpTo(kFinished);
}

}  // namespace laneway::ht
