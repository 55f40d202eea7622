#include "tools/message_model.h"

namespace laneway {
namespace {

// A batch on a rail ends with a signal. On EFA it has a total and a receipt instead, and each put has the signal.
Messages onRails(const GroupConfig& config, double puts, double batches, double words) {
  if (ordersPuts(config.gin)) return {.all = puts + batches + words, .atomics = batches};
  return {.all = puts + 2 * batches + words, .atomics = puts};
}

// The lanes that get a part when a count is cut into runs.
int lanesWithRuns(int count, int lanes) { return count == 0 ? 0 : divideUp(count, divideUp(count, lanes)); }

// Each lane sends its picks, its manifests and a flag, and for quotas its experts' loads before them.
Messages route(const Case& chosen, const ht::Plan& plan) {
  const GroupConfig& config = plan.config;
  const int lanes = plan.routeLanes;
  const bool loads = chosen.shape.splitsByBatch();
  const int puts = lanesWithRuns(chosen.tokens, lanes) + lanes + (loads ? lanesWithRuns(config.experts, lanes) : 0);
  const double teams = config.teams() - 1;
  return onRails(config, teams * puts, teams * lanes * (loads ? 2 : 1), teams * (lanes + (config.tables ? 1 : 0)));
}

// Each lane sends a greeting, and each chunk gets a credit.
Messages throughRings(const Case& chosen, const GroupConfig& config, const ht::PipePlan& pipe, int lanes, double rows) {
  double chunks = 0;
  for (int lane = 0; lane < lanes; ++lane)
    chunks += divideUp(divideUp(chosen.tokens - lane, lanes) * pipe.tiling.tiles, pipe.networkRing.depth / ht::kChunks);
  const double teams = config.teams() - 1;
  Messages messages = onRails(config, rows * pipe.tiling.tiles, teams * chunks, teams * (lanes + chunks));
  messages.rows = rows;
  return messages;
}

// Each peer also gets a total and a flag, and a signal unless each put has one.
Messages inOpenBatches(const GroupConfig& config, double rows, int peers, int putsForEach) {
  const double puts = rows + peers * putsForEach;
  if (ordersPuts(config.gin)) return {puts + 3 * peers, 1.0 * peers, rows};
  return {puts + 2 * peers, puts, rows};
}

}  // namespace

PerStep<Messages> modelMessages(const Case& chosen, const GroupConfig& config, const Traffic& traffic) {
  if (!config.acrossTeams()) return {};
  const Crossings& crossings = traffic.crossings;
  if (config.lowLatency) {
    constexpr int kPicksAndCounts = 2;
    const int peers = config.ranks - config.teamSize;
    return {Messages{},
            chosen.sendOnly || chosen.masks
                ? inOpenBatches(config, crossings.ranks, peers, kPicksAndCounts)
                : inOpenBatches(config, crossings.teams, config.teams() - 1, kPicksAndCounts),
            inOpenBatches(config, chosen.shape.expertMajor ? crossings.columns : crossings.ranks, peers, 0)};
  }
  const ht::Plan plan(config);
  const ht::CallShape dispatched{dispatchedRows(chosen.shape), chosen.shape.topk, Entry::kDispatch};
  return {route(chosen, plan),
          throughRings(chosen, config, ht::planDispatch(plan, dispatched).pipe, config.sms.dispatch, crossings.teams),
          throughRings(chosen, config, ht::planCombine(plan, combinedShape(chosen)).pipe, config.sms.combine,
                       crossings.teams)};
}

}  // namespace laneway
