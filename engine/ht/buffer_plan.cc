#include "engine/ht/buffer_plan.h"

#include <algorithm>
#include <bit>

#include "engine/digest.h"
#include "engine/offsets.h"
#include "runtime/error.h"

namespace laneway::ht {
namespace {

constexpr uint64_t kBanks = 2;

// Narrow rows would make a ring thousands of steps deep, for no gain.
constexpr uint64_t kDeepestRing = 64;

// A ring must hold what a link carries while a tile and its credit make their round trip: about 4 MB at 400 GB/s and
// 10 us. Beyond that it only falls out of L2. Each staged byte of dispatch crosses several links unless there are only
// two ranks, and combine reserves places for terms that most tokens lack.
struct RingRule {
  uint64_t rankBytes;
  uint64_t shallowest;
};

// A rank has a ring for each team, and the more teams share its NIC, the slower each ring turns. Over the network a
// round trip takes about 40 us, which is 2 MB at 50 GB/s, and half of a ring is in flight.
RingRule networkRule(const GroupConfig& config) { return {(uint64_t{8} << 20) / config.teams(), kChunks}; }
RingRule dispatchRule(const GroupConfig& config) {
  if (config.acrossTeams()) return networkRule(config);
  return {.rankBytes = uint64_t{config.ranks <= 2 ? 4U : 2U} << 20, .shallowest = 4};
}
RingRule combineRule(const GroupConfig& config) {
  return {.rankBytes = (uint64_t{14} << 20) / std::max(config.teams(), 2), .shallowest = 2};
}

uint32_t weightBytesFor(int topk) { return roundUp(static_cast<uint32_t>(topk * sizeof(float)), kVectorBytes); }
uint32_t termsFor(const GroupConfig& config, int topk) { return std::min(config.teamSize, topk); }
uint32_t tripsFor(const GroupConfig& config, int topk) { return std::min(config.teams() - 1, topk); }
int keysFor(const GroupConfig& config) { return config.experts + config.ranks; }

// Calls `place(layout, lanes)` for each pass that has a pipe of its own.
template <class Place>
void placePipes(PerPass<PipeLayout>& layouts, const PerPass<int>& lanes, Place place) {
  place(layouts[kForward], lanes[kForward]);
  if (lanes[kBackward] != lanes[kForward]) return place(layouts[kBackward], lanes[kBackward]);
  layouts[kBackward] = layouts[kForward];
}

uint32_t sharedRoom(const GroupConfig& config) { return config.device.sharedBytes - sharedStateBytes(config.ranks); }

template <class Item>
uint32_t listBytesFor(uint32_t items) {
  return roundUp(static_cast<uint32_t>(items * sizeof(Item)), kLineBytes);
}

// Cuts a row and its scales into equal tiles whose records fit into `room`.
Tiling cutRows(RowShape rows, uint32_t room) {
  Tiling tiling{};
  tiling.rowBytes = rows.bytes;
  tiling.scaleRowBytes = rows.scaleBytes;
  tiling.weightBytes = rows.weights ? weightBytesFor(rows.topk) : 0;
  const uint32_t fitting = std::min(kLargestTile, roundDown(room - tiling.weightBytes, kLineBytes));
  const uint32_t bytes = rows.bytes + roundUp(rows.scaleBytes, kVectorBytes);
  // Rounding up both parts of a cut row takes room.
  const uint32_t largest = rows.scaleBytes == 0 || bytes <= fitting ? fitting : fitting - 2 * kLineBytes;
  tiling.tiles = divideUp(bytes, largest);
  tiling.byTiles = Divisor::of(tiling.tiles);
  const auto share = [&](uint32_t all, uint32_t unit) {
    return std::min(all, roundUp(divideUp(all, tiling.tiles), unit));
  };
  tiling.tileBytes = share(rows.bytes, kLineBytes);
  tiling.scaleTileBytes =
      rows.quantized ? tiling.tileBytes / kElementsPerScaleByte : share(rows.scaleBytes, kVectorBytes);
  tiling.weightsOffset = tiling.tileBytes + roundUp(tiling.scaleTileBytes, kVectorBytes);
  tiling.spareOffset = roundUp(tiling.weightsOffset + tiling.weightBytes, kLineBytes);
  return tiling;
}

// The least slot in which that many terms can be summed: a line of the tile, a vector of each, and their list.
uint32_t leastSumBytes(uint32_t terms) {
  return kLineBytes + roundUp(terms * kVectorBytes, kLineBytes) + listBytesFor<Term>(terms);
}

// Divides a slot among a tile, which gets at most one of its `shares`, room for the other terms of a sum, and the list.
Tiling cutForSums(const GroupConfig& config, RowShape rows, int slots, uint32_t terms, uint32_t shares) {
  const uint32_t slotBytes = roundDown(sharedRoom(config) / slots, kLineBytes);
  const uint32_t listOffset = slotBytes - listBytesFor<Term>(terms);
  Tiling tiling = cutRows(rows, std::min(std::max(listOffset / shares, kLineBytes), listOffset - terms * kVectorBytes));
  tiling.listOffset = listOffset;
  tiling.slotBytes = slotBytes;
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

struct RowMapOffsets {
  uint64_t header, batches, firstRows, zones, terms, visits, trips, arrivals, columns, end;
};

RowMapOffsets planRowMap(const GroupConfig& config, int topk) {
  const uint64_t tokens = config.maxTokens;
  const uint64_t pairs = tokens * config.ranks;
  Offsets offsets;
  return {.header = offsets.take<RowMapHeader>(1),
          .batches = offsets.take<int32_t>(config.ranks),
          .firstRows = offsets.take<int32_t>(config.ranks),
          .zones = offsets.take<Zone>(config.localExperts()),
          .terms = offsets.take<uint16_t>(tokens * config.teams()),
          .visits = offsets.take<Visit>(config.acrossTeams() ? 0 : tokens * termsFor(config, topk)),
          .trips = offsets.take<uint16_t>(config.acrossTeams() ? tokens * (1 + tripsFor(config, topk)) : 0),
          .arrivals = offsets.take<Arrival>(pairs),
          .columns = offsets.take<int32_t>(pairs * topk),
          .end = offsets.end()};
}

}  // namespace

WindowPlan planWindow(const GroupConfig& config, const KernelSpec& spec) {
  requireUsage(sharedRoom(config) / spec.combineCrews[0].producers >= leastSumBytes(config.maxTopk),
               "{} ranks at top-{} need more than this GPU's {} bytes of shared memory. Lower num_topk.", config.ranks,
               config.maxTopk, config.device.sharedBytes);
  const uint64_t teams = config.teams();
  const uint64_t links = config.acrossTeams() ? teams : 0;
  WindowPlan plan;
  Offsets offsets;
  offsets.take<char>(WindowHead{config.ranks}.bytes());
  plan.route.calls = offsets.take<uint32_t>(spec.routeBlocks);
  plan.route.flags = offsets.take<uint64_t>(kBanks * config.ranks * spec.routeBlocks);
  plan.route.relayedFlags = offsets.take<uint64_t>(kBanks * links * spec.routeBlocks);
  int signals = kRouteSignals;
  const auto placeControl = [&](PipeLayout& layout, uint64_t lanes) {
    layout.calls = offsets.take<uint32_t>(lanes);
    layout.greetings = offsets.take<Greeting>(lanes * kBanks * config.ranks);
    layout.produced = offsets.take<uint64_t>(lanes * config.ranks);
    layout.consumed = offsets.take<uint64_t>(lanes * config.ranks);
    layout.signalCounts = offsets.take<uint32_t>(lanes * links * kPipeSignals);
    layout.firstSignal = std::exchange(signals, signals + kPipeSignals);
  };
  placePipes(plan.dispatch, spec.dispatchBlocks, placeControl);
  placePipes(plan.combine, spec.combineBlocks, placeControl);
  plan.controlBytes = offsets.end();
  plan.laneSignals = signals * static_cast<int>(links);

  const uint64_t counts = kBanks * spec.routeBlocks * keysFor(config);
  plan.route.counts = offsets.take<int32_t>(counts);
  plan.route.relayedCounts = offsets.take<int32_t>(config.acrossTeams() ? counts : 0);
  plan.route.picksPerBatch = static_cast<uint64_t>(config.maxTokens) * config.maxTopk;
  plan.route.picks = offsets.take<uint64_t>(teams * kBanks * plan.route.picksPerBatch);
  plan.returns = offsets.take<float>(teams * plan.route.picksPerBatch);

  const auto placeRings = [&](RingRule rule, uint64_t largestStep, uint64_t lanes, uint64_t count) {
    const uint64_t share = roundUp(rule.rankBytes / lanes, kLineBytes);
    const uint64_t laneBytes = std::clamp(share, rule.shallowest * largestStep, kDeepestRing * largestStep);
    return Rings{offsets.take<char>(count * lanes * laneBytes), laneBytes};
  };
  const uint64_t largestTile = std::min(config.maxRowBytes, kLargestTile);
  const uint64_t largestRecord = roundUp(largestTile + weightBytesFor(config.maxTopk), kLineBytes);
  placePipes(plan.dispatch, spec.dispatchBlocks, [&](PipeLayout& layout, uint64_t lanes) {
    layout.rings = placeRings(dispatchRule(config), largestRecord, lanes, teams);
  });
  placePipes(plan.combine, spec.combineBlocks, [&](PipeLayout& layout, uint64_t lanes) {
    const uint64_t largestStep = roundUp(largestTile, kLineBytes) * termsFor(config, config.maxTopk);
    layout.rings = placeRings(combineRule(config), largestStep, lanes, teams);
    layout.outboxes = placeRings(networkRule(config), largestRecord, lanes, links);
    layout.inboxes = placeRings(networkRule(config), largestRecord, lanes, links);
  });
  plan.bytes = offsets.end();
  return plan;
}

Tiling dispatchTiling(const GroupConfig& config, const KernelSpec& spec, RowShape rows) {
  const uint32_t listBytes = listBytesFor<int32_t>(rows.topk);
  Tiling tiling = cutRows(rows, roundDown(sharedRoom(config) / spec.dispatchWorkers, kLineBytes) - listBytes);
  tiling.listOffset = tiling.spareOffset;
  tiling.slotBytes = tiling.listOffset + listBytes;
  return tiling;
}

Tiling combineTiling(const GroupConfig& config, Crew crew, RowShape rows) {
  return cutForSums(config, rows, crew.producers, rows.topk, 2);
}

Ring dispatchRing(const GroupConfig& config, const Tiling& tiling, const PipeLayout& layout, int lanes) {
  const Ring ring = fitRing(tiling.spareOffset, 1, layout.rings, dispatchRule(config), lanes);
  return config.acrossTeams() ? inWholeChunks(ring) : ring;
}

Ring combineRing(const GroupConfig& config, const Tiling& tiling, const PipeLayout& layout, int lanes, int topk) {
  return fitRing(tiling.spareOffset, termsFor(config, topk), layout.rings, combineRule(config), lanes);
}

// A pusher's round takes about 3 us whatever it moves, so with narrow rows a few pushers that take bundles beat many
// that do not, and the warps that this frees can reduce.
void bundleRows(const GroupConfig& config, CombineCall& call) {
  constexpr uint32_t kWidestRow = 4 << 10;
  constexpr uint32_t kLongestBundle = 16;
  constexpr int kPushers = 4;
  // A bundle spans up to this many more steps than its first, and waits for room for all. That room must not depend on
  // the bundle itself, not even through the flag that the first steps share.
  const auto span = static_cast<uint32_t>(divideUp(kThreadsPerWarp, config.ranks));
  if (call.tiling.rowBytes > kWidestRow || call.tiling.tiles != 1 || span > call.ring.depth / 2) return;
  const uint32_t listBytes = listBytesFor<Push>(kLongestBundle);
  const uint32_t fitting = (sharedRoom(config) / kPushers - listBytes) / call.ring.recordBytes;
  const uint32_t rows = std::bit_floor(std::min(fitting, kLongestBundle));
  if (rows < 2) return;
  call.bundleBits = std::countr_zero(rows);
  call.crew = {kPushers, call.crew.workers() - kPushers, call.crew.gateways};
  call.firstSteps = std::clamp(kPushers * rows / call.ring.recordsPerStep, 1U, call.ring.depth / 2);
  call.tiling.spareOffset = call.tiling.listOffset = rows * call.ring.recordBytes;
  call.tiling.slotBytes = call.tiling.listOffset + listBytes;
}

// A slice costs its reducer a wait and a look at the row map, so few long ones are fastest. But the steps that reducers
// hold cannot be filled, so they share each tile until those are under half of the ring. A small batch is shared too.
Slicing combineSlicing(const GroupConfig& config, const CombineCall& call, int lanes) {
  const uint32_t laneSteps = divideUp<uint32_t>(call.tokens, lanes) * call.tiling.tiles;
  const uint32_t heldSums = std::max(std::min(call.ring.depth / 2, laneSteps + 1), 2U) - 1;
  const uint32_t sharers = divideUp<uint32_t>(call.crew.consumers, heldSums * config.teams());
  const uint32_t bytes = roundUp(divideUp(call.tiling.tileBytes, sharers), kPassBytes);
  const uint32_t count = divideUp(call.tiling.tileBytes, bytes);
  return {bytes, count, Divisor::of(count)};
}

Ring sumRing(const GroupConfig& config, const Tiling& tiling, const PipeLayout& layout, int lanes, int topk) {
  const uint32_t recordBytes = roundUp(tiling.tileBytes + weightBytesFor(topk), kLineBytes);
  return inWholeChunks(fitRing(recordBytes, 1, layout.inboxes, networkRule(config), lanes));
}

// These records are small, so the ring may as well be deep, and no rank then waits for a slower one.
Ring directRing(const Tiling& tiling, const PipeLayout& layout) {
  const uint32_t recordBytes = std::max(tiling.weightsOffset + tiling.weightBytes - tiling.tileBytes, kVectorBytes);
  return ringOf(recordBytes, 1, layout.rings.laneBytes / recordBytes);
}

// Most of a slot is for the terms, which are all in flight at once.
DirectPlan planDirectCombine(const GroupConfig& config, Crew crew, RowShape rows) {
  constexpr uint32_t kShares = 3;
  const uint32_t terms = termsFor(config, rows.topk);
  const int workers = std::min<int>(crew.workers(), static_cast<int>(sharedRoom(config) / leastSumBytes(terms)));
  return {cutForSums(config, rows, workers, terms, kShares), workers};
}

RouteScratch planRouteScratch(const GroupConfig& config, const KernelSpec& spec) {
  // Ordering a chunk takes a count and the bitmaps for each key. Entering the picks takes up to three words a key.
  constexpr int kBitsPerWord = 32;
  constexpr int kLeastWords = 3;
  constexpr int kMostBitmapWords = 16;
  const size_t wordBytes = keysFor(config) * sizeof(uint32_t);
  const int room = static_cast<int>(sharedRoom(config) / wordBytes);
  requireUsage(room >= kLeastWords, "num_experts is {}, but the limit on this GPU is {}.", config.experts,
               sharedRoom(config) / sizeof(uint32_t) / kLeastWords - config.ranks);
  const int wordsPerChunk = divideUp(config.maxTokens, spec.routeBlocks * kBitsPerWord);
  const int words = std::min({wordsPerChunk, kMostBitmapWords, room - 1});
  return {.bitmapWords = words,
          .sharedBytes = sharedStateBytes(config.ranks) + wordBytes * std::max(1 + words, kLeastWords)};
}

size_t rowMapBytes(const GroupConfig& config, int topk) { return planRowMap(config, topk).end; }

RowMap rowMapIn(char* memory, const GroupConfig& config, uint32_t sitting, const HandleShape& shape) {
  const RowMapOffsets offsets = planRowMap(config, shape.topk);
  return {.header = reinterpret_cast<RowMapHeader*>(memory + offsets.header),
          .batches = reinterpret_cast<int32_t*>(memory + offsets.batches),
          .firstRows = reinterpret_cast<int32_t*>(memory + offsets.firstRows),
          .zones = reinterpret_cast<Zone*>(memory + offsets.zones),
          .terms = reinterpret_cast<uint16_t*>(memory + offsets.terms),
          .visits = reinterpret_cast<Visit*>(memory + offsets.visits),
          .trips = reinterpret_cast<uint16_t*>(memory + offsets.trips),
          .arrivals = reinterpret_cast<uint64_t*>(memory + offsets.arrivals),
          .columns = reinterpret_cast<int32_t*>(memory + offsets.columns),
          .stamp = digestOf(config.ranks, config.teamSize, sitting, config.experts, config.maxTokens, config.capacity,
                            shape.topk, shape.alignment, shape.expertMajor),
          .maxTokens = config.maxTokens,
          .topk = shape.topk,
          .mostTerms = static_cast<int32_t>(termsFor(config, shape.topk)),
          .mostTrips = static_cast<int32_t>(tripsFor(config, shape.topk)),
          .localExperts = config.localExperts(),
          .capacity = config.capacity,
          .alignment = shape.alignment,
          .expertMajor = shape.expertMajor};
}

}  // namespace laneway::ht
