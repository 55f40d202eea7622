#include "tools/traffic_model.h"

#include <algorithm>

#include <set>

#include "engine/ll/buffer_plan.h"
#include "tools/workload/placement.h"

namespace laneway {
namespace {

// Where one rank's batch goes, as the mean over the ranks.
struct Visits {
  double teams = 0;      // (token, other team)
  double offRail = 0;    // (token, rank) that is neither the home nor its relay
  double teammates = 0;  // (token, rank) in the home's team, without the home
  double remote = 0;     // (token, rank) in other teams
  // The same for (token, column), and all of those.
  double offRailRows = 0;
  double teammateRows = 0;
  double remoteRows = 0;
  double rows = 0;
};

// A sum at home takes a row for each column, also for one that repeats an expert.
void addToken(Visits& visits, const Shape& shape, int teamSize, int home, std::span<const int64_t> slots) {
  std::set<int> ranks{home};
  std::set<int> teams{home / teamSize};
  for (const int64_t slot : slots) {
    const int rank = shape.rankOf(slot);
    if (rank < 0) continue;
    const bool near = rank / teamSize == home / teamSize;
    const bool offRail = rank % teamSize != home % teamSize;
    ++visits.rows;
    if (rank != home) ++(near ? visits.teammateRows : visits.remoteRows);
    if (offRail) ++visits.offRailRows;
    if (teams.insert(rank / teamSize).second) ++visits.teams;
    if (!ranks.insert(rank).second) continue;
    ++(near ? visits.teammates : visits.remote);
    if (offRail) ++visits.offRail;
  }
}

Visits countVisits(const Workload& routed, int teamSize) {
  const Shape& shape = routed.shape();
  const std::vector<std::vector<int64_t>> slots = slotsOf(routed);
  Visits visits;
  int homes = 0;
  for (; homes < shape.ranks && !slots[homes].empty(); ++homes) {
    for (size_t first = 0; first < slots[homes].size(); first += shape.topk)
      addToken(visits, shape, teamSize, homes, std::span(slots[homes]).subspan(first, shape.topk));
  }
  for (double* count : {&visits.teams, &visits.offRail, &visits.teammates, &visits.remote, &visits.offRailRows,
                        &visits.teammateRows, &visits.remoteRows, &visits.rows}) {
    *count /= homes;
  }
  return visits;
}

double pickBytes(const Case& chosen) { return 1.0 * sizeof(uint64_t) * chosen.tokens * chosen.shape.topk; }

// An invariant sum sends every row to the relay and on to the home, in tiles behind the numbers of their columns.
LinkBytes highThroughputCombine(const Case& chosen, const ht::Plan& plan, const Visits& visits) {
  const auto row = static_cast<double>(chosen.shape.rowBytes());
  if (!chosen.shape.sumsAtHome()) return {visits.offRail * row, visits.teams * row, visits.teams * row};
  const ht::PipePlan pipe = ht::planCombine(plan, combinedShape(chosen)).pipe;
  const double tile =
      visits.teams * ht::columnNumbersBytes(chosen.shape.topk) + visits.remoteRows * pipe.ring.recordBytes;
  return {visits.offRailRows * row, pipe.tiling.tiles * tile, visits.remoteRows * row};
}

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
  // For quotas, every rank's count of each expert goes to every team. Inside one such words are flags.
  const double loads = chosen.shape.splitsByBatch() ? 1.0 * sizeof(uint64_t) * config.experts : 0;
  const LinkBytes route{.nvlink = (config.ranks - config.teams()) * words * sizeof(uint32_t) +
                                  visits.offRail * pickBytes(chosen) / chosen.tokens,
                        .network = (config.teams() - 1) * (pickBytes(chosen) + manifests * sizeof(uint32_t) + loads)};
  const RowSizes rows = dispatchedRows(chosen.shape);
  const ht::Tiling tiling = ht::planDispatch(plan, {rows, chosen.shape.topk, Entry::kDispatch}).pipe.tiling;
  const double record = 1.0 * tiling.tiles * tiling.weightsOffset + tiling.weightBytes;
  return {route,
          {visits.offRail * record, visits.teams * record, visits.teams * (rows.bytes + rows.scaleBytes)},
          highThroughputCombine(chosen, plan, visits)};
}

double withTags(uint32_t bytes) { return 1.0 * divideUp(bytes, kVectorBytes) * ll::kTagBlockBytes / ll::kHeadsInBlock; }

LinkBytes lowLatencyDispatch(const Case& chosen, const GroupConfig& config, const Visits& visits) {
  const RowSizes rows = dispatchedRows(chosen.shape);
  const ll::DispatchPlan plan = ll::planDispatch(config, handleShapeOf(chosen), rows);
  const double row = rows.bytes + rows.scaleBytes;
  const double record = plan.scales.recordOffset + rows.scaleBytes;
  const int words =
      ll::countWords(chosen.shape.expertMajor ? config.localExperts() : 1, chosen.shape.packed, config.tables);
  if (!chosen.sendOnly && !chosen.window && chosen.tokens <= plan.taggedTokens) {
    const double numbers = 1.0 * kVectorBytes * (chosen.tokens * chosen.shape.topk + words);
    return {(config.teamSize - 1) * numbers + visits.teammates * (withTags(rows.bytes) + 4.0 * rows.scaleBytes)};
  }
  const double counts = 1.0 * sizeof(int32_t) * words;
  const unsigned lanes = config.sms.dispatch;
  const double shares = config.acrossTeams() ? 1 : 1 << ll::shareBitsFor(chosen.tokens, config.sms.dispatch);
  const double toTeammates = (config.teamSize - 1) * (shares * pickBytes(chosen) + lanes * counts);
  if (chosen.sendOnly || chosen.masks) {
    return {toTeammates + visits.teammates * row,
            visits.remote * record + (config.ranks - config.teamSize) * (pickBytes(chosen) + counts),
            visits.remote * row};
  }
  // A relay's teammates read the picks for each tile, and the counts in each lane. One reads a table's digest.
  const double digest = config.tables ? sizeof(int32_t) : 0;
  const double fromRelays = (config.teams() - 1) * (config.teamSize - 1) *
                            (plan.tokens.tiles * pickBytes(chosen) + lanes * (counts - digest) + digest);
  return {toTeammates + fromRelays + visits.offRail * row,
          visits.teams * record + (config.teams() - 1) * (pickBytes(chosen) + config.teamSize * counts),
          visits.teams * row};
}

LinkBytes lowLatencyCombine(const Case& chosen, const GroupConfig& config, const Visits& visits) {
  const Shape& shape = chosen.shape;
  const auto bytes = static_cast<uint32_t>(shape.rowBytes());
  const HandleShape handle = handleShapeOf(chosen);
  const ll::CombinePlan plan = ll::planCombine(config, handle, {}, bytes, FormatId::kPlain);
  const bool tagged = !chosen.sendOnly && chosen.tokens <= ll::taggedTokensOf(config, handle, plan, FormatId::kPlain);
  const double row = tagged ? withTags(bytes) : bytes;
  const double network = row * (shape.expertMajor ? visits.remoteRows : visits.remote);
  return {row * (shape.expertMajor ? visits.teammateRows : visits.teammates), network, network};
}

}  // namespace

RowSizes dispatchedRows(const Shape& shape) {
  if (!shape.quantizes()) return {static_cast<uint32_t>(shape.rowBytes())};
  return RowSizes::quantized(static_cast<FormatId>(shape.dispatchedAs()), shape.hidden);
}

HandleShape handleShapeOf(const Case& chosen) {
  return {chosen.shape.expertMajor, chosen.shape.topk, chosen.shape.alignment, chosen.shape.packed};
}

ht::CallShape combinedShape(const Case& chosen) {
  return {.rows = {static_cast<uint32_t>(chosen.shape.rowBytes())},
          .topk = chosen.shape.topk,
          .entry = Entry::kCombineBf16,
          .tokens = chosen.tokens,
          .expertMajor = chosen.shape.expertMajor};
}

Traffic modelTraffic(const Case& chosen, const GroupConfig& config, const Workload& routed) {
  const Visits visits = countVisits(routed, config.teamSize);
  return {.bytes = chosen.shape.lowLatency ? PerStep<LinkBytes>{LinkBytes{}, lowLatencyDispatch(chosen, config, visits),
                                                                lowLatencyCombine(chosen, config, visits)}
                                           : highThroughput(chosen, ht::Plan(config), visits),
          .crossings = {visits.teams, visits.remote, visits.remoteRows},
          .remoteArrivals = visits.teammates + visits.remote,
          .rows = visits.rows,
          .remoteRows = visits.teammateRows + visits.remoteRows};
}

}  // namespace laneway
