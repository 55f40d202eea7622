#include "tools/traffic_model.h"

#include <algorithm>

#include <set>

#include "engine/ll/buffer_plan.h"
#include "tools/workload/router.h"

namespace laneway {
namespace {

// Where one rank's batch goes, as the mean over the ranks.
struct Visits {
  double teams = 0;      // (token, other team)
  double offRail = 0;    // (token, rank) that is neither the home nor its relay
  double teammates = 0;  // (token, rank) in the home's team, without the home
  double remote = 0;     // (token, rank) in other teams
  double teammateColumns = 0;
  double remoteColumns = 0;
};

Visits countVisits(const Case& chosen, int teamSize, int homes) {
  const Shape& shape = chosen.shape;
  std::mt19937_64 random(chosen.seed);
  Router router(shape, random);
  Visits visits;
  for (int home = 0; home < homes; ++home) {
    const std::vector<int64_t> ids = router.nextBatch();
    for (size_t token = 0; token < static_cast<size_t>(chosen.tokens); ++token) {
      std::set<int> ranks{home};
      std::set<int> teams{home / teamSize};
      for (const int64_t id : std::span(ids).subspan(token * shape.topk, shape.topk)) {
        const int rank = shape.rankOf(id);
        const bool near = rank / teamSize == home / teamSize;
        if (rank != home) ++(near ? visits.teammateColumns : visits.remoteColumns);
        if (teams.insert(rank / teamSize).second) ++visits.teams;
        if (!ranks.insert(rank).second) continue;
        ++(near ? visits.teammates : visits.remote);
        if (rank % teamSize != home % teamSize) ++visits.offRail;
      }
    }
  }
  for (double* count : {&visits.teams, &visits.offRail, &visits.teammates, &visits.remote, &visits.teammateColumns,
                        &visits.remoteColumns}) {
    *count /= homes;
  }
  return visits;
}

double pickBytes(const Case& chosen) { return 1.0 * sizeof(uint64_t) * chosen.tokens * chosen.shape.topk; }

PerStep<LinkBytes> highThroughput(const Case& chosen, const ht::Plan& plan, const Visits& visits) {
  const GroupConfig& config = plan.config;
  // Every block reads the counts of all blocks, and each of its warps for a home reads the bitmap of its own chunk.
  const int blocks = plan.routeLanes;
  const int chunk = divideUp(chosen.tokens, blocks);
  const int bitmapWords =
      chosen.tokens / chunk * divideUp(chunk, kBitsPerWord) + divideUp(chosen.tokens % chunk, kBitsPerWord);
  const double words =
      1.0 * blocks * blocks * (config.localExperts() + 1) + std::max(kMaxWarps / config.ranks, 1) * bitmapWords;
  const double manifests = 1.0 * blocks * config.teamSize * plan.window.route.manifestWords;
  const LinkBytes route{.nvlink = (config.ranks - config.teams()) * words * sizeof(uint32_t) +
                                  visits.offRail * pickBytes(chosen) / chosen.tokens,
                        .network = (config.teams() - 1) * (pickBytes(chosen) + manifests * sizeof(uint32_t))};
  const RowSizes rows = dispatchedRows(chosen.shape);
  const ht::Tiling tiling = ht::planDispatch(plan, {rows, chosen.shape.topk, Entry::kDispatch}).pipe.tiling;
  const double record = 1.0 * tiling.tiles * tiling.weightsOffset + tiling.weightBytes;
  const auto row = static_cast<double>(chosen.shape.rowBytes());
  return {route,
          {visits.offRail * record, visits.teams * record, visits.teams * (rows.bytes + rows.scaleBytes)},
          {visits.offRail * row, visits.teams * row, visits.teams * row}};
}

LinkBytes lowLatencyDispatch(const Case& chosen, const GroupConfig& config, const Visits& visits) {
  const RowSizes rows = dispatchedRows(chosen.shape);
  const ll::DispatchPlan plan = ll::planDispatch(config, {chosen.shape.expertMajor, chosen.shape.topk, 1}, rows);
  const double row = rows.bytes + rows.scaleBytes;
  const double record = plan.scales.recordOffset + rows.scaleBytes;
  const double counts = 1.0 * sizeof(int32_t) * (chosen.shape.expertMajor ? config.localExperts() : 1);
  const unsigned lanes = config.sms.dispatch;
  const double shares = config.acrossTeams() ? 1 : 1 << ll::shareBitsFor(chosen.tokens, config.sms.dispatch);
  const double toTeammates = (config.teamSize - 1) * (shares * pickBytes(chosen) + lanes * counts);
  if (chosen.sendOnly || chosen.masks) {
    return {toTeammates + visits.teammates * row,
            visits.remote * record + (config.ranks - config.teamSize) * (pickBytes(chosen) + counts),
            visits.remote * row};
  }
  // A relay's teammates read the picks for each tile, and the counts in each lane.
  const double fromRelays =
      (config.teams() - 1) * (config.teamSize - 1) * (plan.tokens.tiles * pickBytes(chosen) + lanes * counts);
  return {toTeammates + fromRelays + visits.offRail * row,
          visits.teams * record + (config.teams() - 1) * (pickBytes(chosen) + config.teamSize * counts),
          visits.teams * row};
}

LinkBytes lowLatencyCombine(const Shape& shape, const Visits& visits) {
  const auto row = static_cast<double>(shape.rowBytes());
  const double network = row * (shape.expertMajor ? visits.remoteColumns : visits.remote);
  return {row * (shape.expertMajor ? visits.teammateColumns : visits.teammates), network, network};
}

}  // namespace

RowSizes dispatchedRows(const Shape& shape) {
  if (!shape.quantizes()) return {static_cast<uint32_t>(shape.rowBytes())};
  return RowSizes::quantized(static_cast<FormatId>(shape.dispatchedAs()), shape.hidden);
}

Traffic modelTraffic(const Case& chosen, const GroupConfig& config) {
  // Enough for three digits, in a fraction of a second.
  constexpr int64_t kMostIds = 1 << 21;
  const Shape& shape = chosen.shape;
  const auto homes = static_cast<int>(std::clamp<int64_t>(kMostIds / shape.tokens / shape.topk, 1, shape.ranks));
  const Visits visits = countVisits(chosen, config.teamSize, homes);
  const double arrivals = visits.teammates + visits.remote;
  if (!shape.lowLatency) return {highThroughput(chosen, ht::Plan(config), visits), arrivals, homes};
  return {{LinkBytes{}, lowLatencyDispatch(chosen, config, visits), lowLatencyCombine(shape, visits)}, arrivals, homes};
}

}  // namespace laneway
