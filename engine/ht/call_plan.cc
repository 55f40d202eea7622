#include "engine/ht/call_plan.h"

#include <algorithm>
#include <cmath>

#include "engine/core/offsets.h"

namespace laneway::ht {
namespace {

constexpr int kLongestBundle = 16;
constexpr uint32_t kLongestDirectBundle = 6;

template <class Item>
uint32_t listBytesFor(uint32_t items) {
  return roundUp(static_cast<uint32_t>(items * sizeof(Item)), kLineBytes);
}

// Cuts a row and its scales into equal tiles whose records fit into `room`.
Tiling cutRows(RowSizes rows, uint32_t weightBytes, uint32_t room) {
  Tiling tiling{};
  tiling.rowBytes = rows.bytes;
  tiling.scaleRowBytes = rows.scaleBytes;
  tiling.weightBytes = weightBytes;
  const uint32_t fitting = std::min(kLargestTile, roundDown(room - weightBytes, kLineBytes));
  const uint32_t bytes = roundUp(rows.bytes, kVectorBytes) + roundUp(rows.scaleBytes, kVectorBytes);
  // Rounding up both parts of a cut row takes room.
  const uint32_t largest = rows.scaleBytes == 0 || bytes <= fitting ? fitting : fitting - 2 * kLineBytes;
  tiling.tiles = divideUp(bytes, largest);
  tiling.byTiles = Divisor::of(tiling.tiles);
  const auto share = [&](uint32_t all, uint32_t unit) {
    return std::min(roundUp(all, kVectorBytes), roundUp(divideUp(all, tiling.tiles), unit));
  };
  tiling.tileBytes = share(rows.bytes, kLineBytes);
  const RowFormat format = formatOf(rows.format);
  tiling.scaleTileBytes =
      rows.quantizes() ? format.scaleBytes(format.valuesIn(tiling.tileBytes)) : share(rows.scaleBytes, kVectorBytes);
  tiling.weightsOffset = tiling.tileBytes + roundUp(tiling.scaleTileBytes, kVectorBytes);
  tiling.recordBytes = roundUp(tiling.weightsOffset + tiling.weightBytes, kLineBytes);
  return tiling;
}

Ring ringOf(uint32_t recordBytes, uint32_t recordsPerStep, uint64_t steps) {
  const auto depth = static_cast<uint32_t>(steps);
  return {recordBytes, recordsPerStep, depth, Divisor::of(depth)};
}

Ring fitRing(uint32_t recordBytes, uint32_t recordsPerStep, const Rings& rings, RingRule rule, int lanes) {
  const uint64_t stepBytes = uint64_t{recordBytes} * recordsPerStep;
  const uint64_t wanted = std::clamp(rule.rankBytes / lanes / stepBytes, rule.shallowest, kDeepestRing);
  return ringOf(recordBytes, recordsPerStep, std::min(wanted, rings.laneBytes / stepBytes));
}

Ring inWholeChunks(Ring ring) { return ringOf(ring.recordBytes, ring.recordsPerStep, roundDown(ring.depth, kChunks)); }

// What a rank has to do for one token of each home, if the routing is even.
struct Load {
  Load(const GroupConfig& config, int topk)
      : arrivals(config.ranks * (1 - std::pow(1 - 1.0 / config.ranks, topk))),
        singles(topk * std::pow(1 - 1.0 / config.ranks, topk - 1)),
        offRail(1 - 1.0 / config.teamSize) {}

  double arrivals;
  double singles;  // the arrivals that name one expert here
  double offRail;  // the share of either that is not of a home on this rail
};

// A round takes about as long for several narrow rows as for one. But no warp is to idle while another has a bundle.
int bundleFor(uint32_t fitting, const Load& load, uint32_t laneSteps, int warps) {
  const auto even = static_cast<int>(std::min(std::ceil(laneSteps * load.arrivals / warps), 1.0 * kLongestBundle));
  return std::max(std::min(static_cast<int>(fitting), even), 1);
}

// Staging a token takes about one and a half times as long as pulling it, and at the usual top-8 about four peers pull
// each. Stagers that quantize or write the final rows have more to do, and so have pullers that weigh.
Crew dispatchCrew(const Plan& group, const CallShape& shape) {
  constexpr int kEnoughStagers = 6;
  const int workers = group.workersOf(shape.byExperts ? Entry::kDispatchByExperts : shape.entry);
  int stagers = (3 * workers + 2) / (3 + 2 * std::clamp(group.config.ranks - 1, 1, 4));
  if (group.config.ranks > 4) stagers = std::min(stagers, kEnoughStagers);
  if (shape.rows.quantizes())
    stagers = std::max(stagers, 2 * workers / (formatOf(shape.rows.format).bits == 8 ? 5 : 3));
  if (shape.entry == Entry::kDispatchGradients) stagers = std::max(stagers / 3, 1);
  if (shape.offersWindow) stagers = std::max(stagers, workers / 2);
  return {.producers = stagers, .consumers = workers - stagers, .gateways = group.gateways};
}

// The least that a tray needs for a sum of that many terms: a line of each, and their list.
uint32_t leastSumBytes(uint32_t terms) { return terms * kLineBytes + listBytesFor<WeightedRow>(terms); }
bool hasTermPerColumn(const GroupConfig& config, const CallShape& shape) {
  return config.invariant && shape.expertMajor;
}
uint32_t termsOf(const GroupConfig& config, const CallShape& shape) {
  return termsFor(config, shape.topk, shape.expertMajor);
}
uint32_t addendBytes(const GroupConfig& config, const CallShape& shape) {
  return (termsOf(config, shape) + tripsFor(config, shape.topk)) * sizeof(Addend);
}
uint32_t recordBytesOf(FormatId format, uint32_t tileBytes) {
  return roundUp(combinedBytes(format, tileBytes), kLineBytes);
}

// The reducers' loads in flight take lines of L1, which has what shared memory leaves of the SM's 256 KiB. This is the
// largest size that leaves it 60.
constexpr uint32_t kCombinesSharedBytes = 195 << 10;

uint32_t combinesRoom(const GroupConfig& config) {
  return std::min(sharedRoom(config), kCombinesSharedBytes - sharedStateBytes(config.ranks));
}

// The most rows of a term.
uint32_t rowsPerTerm(const GroupConfig& config, const CallShape& shape) {
  return shape.expertMajor ? std::min(shape.topk, config.localExperts()) : 1;
}

// Splits the workers by the microseconds that each side takes over a step of wide rows: a pusher for each row that it
// copies or sums, and a reducer for each sum of any number of terms.
int wantedPushers(const GroupConfig& config, const CallShape& shape, const Load& load, int workers) {
  constexpr double kRowUs = 4.2;
  constexpr double kSumUs = 14;
  const double copies = (shape.expertMajor ? load.singles : load.arrivals) *
                        (shape.rows.quantizes() || config.invariant ? 1 : load.offRail);
  const double pushing = kRowUs * (copies + (shape.expertMajor ? shape.topk - load.singles : 0));
  const double summing = kSumUs * std::min<double>(config.teams(), load.arrivals);
  return std::clamp(static_cast<int>(std::lround(workers * pushing / (pushing + summing))), 2, workers - 4);
}

// The rings have room for whole tiles, unless each of many columns has a record.
uint32_t longestTile(const GroupConfig& config, const PipeLayout& layout, const CallShape& shape) {
  uint64_t bytes = std::min(roundUp(shape.rows.bytes, kLineBytes), kLargestTile);
  if (!hasTermPerColumn(config, shape)) return bytes;
  bytes = std::min(bytes, layout.rings.laneBytes / combineRule(config).shallowest / shape.topk);
  if (config.acrossTeams())
    bytes = std::min(bytes, (layout.inboxes.laneBytes / kChunks - columnNumbersBytes(shape.topk)) / shape.topk);
  return roundDown(bytes, kLineBytes);
}

// How a combine's pushers share their room.
struct Pushers {
  int count;
  Tiling tiling;
  Trays trays;
};

// Whole rows beat more pushers, down to half of those wanted.
Pushers fitPushers(const GroupConfig& config, const CallShape& shape, const Load& load, int wanted, uint32_t longest,
                   uint32_t room, int lanes) {
  const bool quantized = shape.rows.quantizes();
  const uint32_t terms = rowsPerTerm(config, shape);
  const uint32_t listBytes = listBytesFor<WeightedRow>(terms);
  const auto spareFor = [&](uint32_t tile) { return quantized ? recordBytesOf(shape.rows.format, tile) : 0; };
  const auto trayFor = [&](uint32_t tile) { return std::max(tile, terms * kLineBytes) + spareFor(tile) + listBytes; };
  uint32_t tile = longest;
  const auto fitting = [&](uint32_t bytes) { return static_cast<int>(room / trayFor(bytes)); };
  int count = std::min({wanted, std::max(fitting(tile), divideUp(wanted, 2)), fitting(kLineBytes)});
  while (fitting(tile) < count) tile -= kLineBytes;
  // Pushers that only copy do as well with twice the bundle, which leaves more warps to reduce.
  if (!shape.expertMajor && !quantized && count >= 8) count /= 2;
  const Tiling tiling = cutRows({shape.rows.bytes}, 0, tile);
  const uint32_t laneSteps = divideUp(shape.tokens, lanes) * tiling.tiles;
  const int bundle = quantized ? 1 : bundleFor(fitting(tiling.recordBytes) / count, load, laneSteps, count);
  const uint32_t bytes = roundDown(room / (count * bundle), kLineBytes);
  return {count, tiling, {bytes - listBytes - spareFor(tiling.recordBytes), bytes - listBytes, bytes, bundle}};
}

// A slice costs its reducer a wait and a look at the row map, so few long ones are fastest. But the steps that reducers
// hold cannot be filled, so they share each tile until those are under half of the ring. A small batch is shared too.
Slicing slicingFor(const GroupConfig& config, const PipePlan& pipe, uint32_t laneSteps) {
  const uint32_t heldSums = std::max(std::min(pipe.ring.depth / 2, laneSteps + 1), 2U) - 1;
  const uint32_t sharers = divideUp<uint32_t>(pipe.crew.consumers, heldSums * config.teams());
  const uint32_t bytes = roundUp(divideUp(pipe.tiling.tileBytes, sharers), kPassBytes);
  const uint32_t count = divideUp(pipe.tiling.tileBytes, bytes);
  return {bytes, count, Divisor::of(count)};
}

// All workers have a tray, and since no load passes through L1 the trays take all of the room. Long tiles are fastest,
// but a small batch needs shorter ones to have work for every warp.
void addDirect(const GroupConfig& config, const CallShape& shape, int laneTokens, CombinePlan& plan) {
  const uint32_t tilesInTray = laneTokens < 2 * plan.pipe.crew.workers() ? 3 : 1;
  const uint32_t terms = termsOf(config, shape);
  const uint32_t workers = std::min<uint32_t>(plan.pipe.crew.workers(), sharedRoom(config) / leastSumBytes(terms));
  const uint32_t bytes = roundDown(sharedRoom(config) / workers, kLineBytes);
  const uint32_t rowsBytes = bytes - listBytesFor<WeightedRow>(terms);
  plan.sums.directTiling = cutRows(shape.rows, 0, std::max(rowsBytes / tilesInTray, kLineBytes));
  plan.sums.directTrays = {rowsBytes, rowsBytes, bytes, 1};
  plan.sums.directWorkers = static_cast<int32_t>(workers);
  plan.sharedBytes = std::max<size_t>(plan.sharedBytes, sharedStateBytes(config.ranks) + workers * bytes);
}

}  // namespace

DispatchPlan planDispatch(const Plan& group, const CallShape& shape) {
  const GroupConfig& config = group.config;
  const Rings& rings = group.window.dispatch[shape.pass].rings;
  const int lanes = config.sms.dispatchIn(shape.pass);
  const Crew crew = dispatchCrew(group, shape);
  const uint32_t listBytes = listBytesFor<int32_t>(shape.topk);
  const Tiling tiling = cutRows(shape.rows, shape.pass == kForward ? weightBytesFor(shape.topk) : 0,
                                roundDown(sharedRoom(config) / group.workersOf(shape.entry), kLineBytes) - listBytes);
  const uint32_t trayBytes = tiling.recordBytes + listBytes;
  const uint32_t pullersRoom = (sharedRoom(config) - crew.producers * trayBytes) / crew.consumers;
  const Load load(config, shape.topk);
  const auto bundleWithin = [&](uint32_t fitting) {
    return bundleFor(fitting, load, divideUp(shape.tokens, lanes) * tiling.tiles, crew.consumers);
  };
  Ring ring = fitRing(tiling.recordBytes, 1, rings, dispatchRule(config), lanes);
  if (config.acrossTeams()) ring = inWholeChunks(ring);
  const Trays trays{tiling.tileBytes, tiling.recordBytes, trayBytes, bundleWithin(pullersRoom / trayBytes)};
  const PipePlan pipe{{trays, ring}, crew, std::min<uint32_t>(crew.producers, ring.depth / 2), tiling, ring};
  // These records are small, so the ring may as well be deep, and no rank then waits for a slower one. Their loads
  // queue behind the rows on a full link, so a puller needs several in flight.
  const uint32_t directBytes = std::max(tiling.weightsOffset + tiling.weightBytes - tiling.tileBytes, kVectorBytes);
  const uint32_t directTrayBytes = directBytes + listBytes;
  const uint32_t fitting = std::min(pipe.trays.bundle * trayBytes / directTrayBytes, kLongestDirectBundle);
  return {.pipe = pipe,
          .direct = {{0, directBytes, directTrayBytes, bundleWithin(fitting)},
                     ringOf(directBytes, 1, rings.laneBytes / directBytes)},
          .sharedBytes = sharedStateBytes(config.ranks) +
                         size_t{trayBytes} * (crew.producers + crew.consumers * pipe.trays.bundle)};
}

// All warps but one stage, and then pull. They share the room as evenly as whole bundles allow.
std::optional<DispatchByExperts> planByExperts(const Plan& group, CallShape shape) {
  const GroupConfig& config = group.config;
  shape.byExperts = true;
  const DispatchPlan rings = planDispatch(group, shape);
  const PipePlan& pipe = rings.pipe;
  const Tiling& tiling = pipe.tiling;
  const int lanes = config.sms.dispatchIn(shape.pass);
  const Rings area{group.window.stagingOffset, roundDown(group.window.stagingBytes() / lanes, kLineBytes)};
  const auto stagingOf = [&](uint32_t recordBytes) {
    const uint64_t orderBytes = config.ranks * sizeof(uint32_t);
    const uint64_t fitting = (area.laneBytes - kLineBytes) / (orderBytes + uint64_t{recordBytes} * tiling.tiles);
    const uint64_t tokens = std::min<uint64_t>(fitting, config.maxTokens);
    return Staging{static_cast<int32_t>(tokens), recordBytes, roundUp(tokens * orderBytes, kLineBytes)};
  };
  const uint32_t fitting = sharedRoom(config) / pipe.trays.bytes;
  Trays trays = pipe.trays;
  const int workers = pipe.crew.warps() - 1;
  trays.bundle = bundleFor(divideUp<uint32_t>(fitting, workers + 2), Load(config, shape.topk),
                           divideUp(shape.tokens, lanes), workers);
  const ExpertsPlan plan{area, stagingOf(tiling.recordBytes),
                         stagingOf(tiling.weightsOffset + tiling.weightBytes - tiling.tileBytes), trays,
                         std::min(workers, static_cast<int>(fitting) / trays.bundle)};
  if (plan.staged.tokens == 0) return std::nullopt;
  const size_t room =
      std::max(size_t{trays.bytes} * trays.bundle * plan.workers, 2 * sizeof(int32_t) * config.localExperts());
  return {{rings, plan, std::max(rings.sharedBytes, sharedStateBytes(config.ranks) + room)}};
}

// The workers are split by the rows that each side sums. The ring holds a turn of each, and what a link carries while
// their flags go round.
CombineByColumns planByColumns(const Plan& group, const CallShape& shape, uint32_t partBytes) {
  constexpr uint32_t kLongestList = 256;
  constexpr uint32_t kRowsPerTurn = 96;
  constexpr uint32_t kTurnsInRing = 36;
  constexpr uint64_t kSteps = 448;
  const GroupConfig& config = group.config;
  const uint32_t terms = termsOf(config, shape);
  const uint32_t tileBytes = std::min(partBytes % kWidestColumnTile == 0 ? kWidestColumnTile : kNarrowestColumnTile,
                                      roundUp(shape.rows.bytes, kLineBytes));
  const uint64_t laneBytes = group.window.combine[shape.pass].rings.laneBytes;
  const Ring ring = ringOf(tileBytes, terms, std::min(kSteps, laneBytes / tileBytes / terms));
  const uint32_t bundle = std::min<uint32_t>(kLongestList / rowsPerTerm(config, shape), kThreadsPerWarp);
  const uint32_t tokens = std::clamp<uint32_t>(kRowsPerTurn / terms, 1, std::max(ring.depth / kTurnsInRing, 1U));
  const uint32_t fetchedBytes = kGroupsInTray * kVectorsInGroup * kThreadsPerWarp * kVectorBytes;
  const uint32_t listOffset =
      fetchedBytes + listBytesFor<char*>((config.invariant ? kLongestList : kThreadsPerWarp) + 1);
  const uint32_t trayBytes =
      listOffset +
      listBytesFor<ListedRow>(std::max(bundle * rowsPerTerm(config, shape), tokens * terms) + kVectorsInGroup);
  const int workers = std::min(group.workersOf(shape.entry), static_cast<int>(sharedRoom(config) / trayBytes));
  const double pushing = 1.15 * shape.topk;
  const double summing = config.invariant ? shape.topk : Load(config, shape.topk).arrivals;
  const auto wanted = static_cast<int>(std::lround(workers * pushing / (pushing + summing)));
  const int pushers = std::clamp(wanted, 2, workers - 2);
  const Tiling rows{.rowBytes = shape.rows.bytes,
                    .tileBytes = shape.rows.bytes,
                    .scaleRowBytes = 0,
                    .scaleTileBytes = 0,
                    .tiles = 1,
                    .byTiles = Divisor::of(1),
                    .weightsOffset = 0,
                    .weightBytes = 0,
                    .recordBytes = 0};
  return {{{{fetchedBytes, listOffset, trayBytes, static_cast<int32_t>(bundle)}, ring},
           {pushers, workers - pushers},
           1,
           rows,
           {}},
          static_cast<int>(tokens),
          sharedStateBytes(config.ranks) + size_t{trayBytes} * workers};
}

CombinePlan planCombine(const Plan& group, const CallShape& shape) {
  const GroupConfig& config = group.config;
  const PipeLayout& layout = group.window.combine[shape.pass];
  const int lanes = config.sms.combineIn(shape.pass);
  const int topk = shape.topk;
  const int workers = group.workersOf(shape.entry);
  const Load load(config, topk);
  const uint32_t listBytes = addendBytes(config, shape);
  // The reducers' lists get at most a quarter of the room.
  const int mostReducers = std::min(workers, static_cast<int>(combinesRoom(config) / 4 / listBytes));
  const Pushers pushers =
      fitPushers(config, shape, load, wantedPushers(config, shape, load, workers), longestTile(config, layout, shape),
                 combinesRoom(config) - mostReducers * listBytes, lanes);
  const Tiling& tiling = pushers.tiling;
  const uint32_t recordBytes = recordBytesOf(shape.rows.format, tiling.tileBytes);
  const Ring ring = fitRing(recordBytes, termsOf(config, shape), layout.rings, combineRule(config), lanes);
  const auto firstJobs = static_cast<uint32_t>(pushers.count * pushers.trays.bundle);
  const Crew crew{pushers.count, std::min(workers - pushers.count, mostReducers), group.gateways};
  PipePlan pipe{
      {pushers.trays, ring}, crew, std::clamp(firstJobs / ring.recordsPerStep, 1U, ring.depth / 2), tiling, {}};
  if (config.acrossTeams()) {
    const uint32_t sumBytes = hasTermPerColumn(config, shape)
                                  ? columnNumbersBytes(topk) + topk * recordBytes
                                  : roundUp(tiling.tileBytes + weightBytesFor(topk), kLineBytes);
    pipe.networkRing = inWholeChunks(fitRing(sumBytes, 1, layout.inboxes, sumsRule(config), lanes));
  }
  SumPlan sums{};
  sums.slices = slicingFor(config, pipe, divideUp(shape.tokens, lanes) * tiling.tiles);
  sums.listsOffset = firstJobs * pipe.trays.bytes;
  CombinePlan plan{pipe, sums, sharedStateBytes(config.ranks) + sums.listsOffset + pipe.crew.consumers * listBytes};
  if (shape.offersWindow) addDirect(config, shape, divideUp(shape.tokens, lanes), plan);
  return plan;
}

}  // namespace laneway::ht
