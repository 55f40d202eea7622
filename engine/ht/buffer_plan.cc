#include "engine/ht/buffer_plan.h"

#include <algorithm>

#include "engine/core/digest.h"
#include "engine/core/offsets.h"
#include "runtime/error.h"

namespace laneway::ht {
namespace {

constexpr uint64_t kBanks = 2;

int keysFor(const GroupConfig& config) { return config.slots() + config.ranks; }
int wordsPerRun(const GroupConfig& config, int routeLanes) {
  return divideUp(config.maxTokens, routeLanes * kBitsPerWord);
}

// Calls `place(layout, lanes)` for each pass that has a pipe of its own.
template <class Place>
void placePipes(PerPass<PipeLayout>& layouts, const PerPass<int>& lanes, Place place) {
  place(layouts[kForward], lanes[kForward]);
  if (lanes[kBackward] != lanes[kForward]) return place(layouts[kBackward], lanes[kBackward]);
  layouts[kBackward] = layouts[kForward];
}

// What a dispatch by experts needs to stage any batch in one round, if the group has asked for that.
uint64_t wholeBatchBytes(const GroupConfig& config) {
  if (config.flow != NCCL_EP_HT_FLOW_PULL_PUSH || config.acrossTeams()) return 0;
  const uint64_t tiles = divideUp(config.maxRowBytes, kLargestTile / 2);
  const uint64_t tokenBytes =
      config.maxRowBytes + tiles * (weightBytesFor(config.maxTopk) + kLineBytes) + config.ranks * sizeof(uint32_t);
  const uint64_t lanes = std::max(config.sms.dispatch, config.sms.dispatchBackward);
  return (config.maxTokens + lanes) * tokenBytes + lanes * 2 * kLineBytes;
}

// A rank has a ring for each team. Over the network a round trip takes about 40 us, which is 2 MB at 50 GB/s, and half
// of a ring is in flight. But each chunk costs an atomic, so a ring has room for chunks of six wide rows on 16 lanes,
// until all rings together reach their limit.
RingRule networkRule(const GroupConfig& config, uint64_t wanted = 5632 << 10) {
  return {std::min(wanted, (uint64_t{44} << 20) / config.teams()), kChunks};
}

// A step of a combine's ring has whole tiles for a term from each teammate. An invariant sum has a term for each
// column, and narrower tiles if there are many.
uint64_t combineStepBytes(const GroupConfig& config, uint64_t tileBytes) {
  constexpr int kUsualTopk = 8;
  constexpr uint64_t kNarrowestTile = 1024;
  const uint64_t byRank = tileBytes * termsFor(config, config.maxTopk, /*expertMajor=*/false);
  if (!config.invariant) return byRank;
  return std::max(
      {byRank, tileBytes * std::min(config.maxTopk, kUsualTopk), std::min(tileBytes, kNarrowestTile) * config.maxTopk});
}

void placeLoads(RouteLayout& layout, Offsets& offsets, const GroupConfig& config, uint64_t routeLanes) {
  const uint64_t experts = config.experts;
  layout.digests = offsets.take<uint64_t>(config.ranks);
  layout.loadCalls = offsets.take<uint32_t>(routeLanes);
  layout.runLoads = offsets.take<uint64_t>(routeLanes * experts);
  layout.homeLoads = offsets.take<uint64_t>(config.ranks * experts);
  layout.groupLoads = offsets.take<uint64_t>(2 * experts);
}

// Returns their bytes.
uint64_t placeArrays(RowMap& map, char* memory, const GroupConfig& config, const HandleShape& shape) {
  map.maxTokens = shape.maxTokens != 0 ? shape.maxTokens : config.maxTokens;
  const uint64_t tokens = map.maxTokens;
  const int topk = shape.topk;
  Offsets offsets;
  offsets.place(map.header, memory, 1);
  offsets.place(map.batches, memory, config.ranks);
  offsets.place(map.firstRows, memory, config.ranks);
  offsets.place(map.zones, memory, config.localExperts());
  offsets.place(map.terms, memory, tokens * config.teams());
  offsets.place(map.visits, memory, config.acrossTeams() ? 0 : tokens * termsFor(config, topk, /*expertMajor=*/false));
  offsets.place(map.trips, memory, config.acrossTeams() ? tokens * (1 + tripsFor(config, topk)) : 0);
  offsets.place(map.origins, memory, config.acrossTeams() && config.invariant ? tokens * topk : 0);
  offsets.place(map.homes, memory, tokens * homeWords(config.ranks));
  offsets.place(map.arrivals, memory, tokens * config.ranks);
  offsets.place(map.columns, memory, tokens * config.ranks * topk);
  return offsets.end();
}

}  // namespace

// A ring must hold what a link carries while a record and its credit go round. That takes the workers' own time, and
// these round trips: the record's, the fence's before its flag, and half of one for the flag and for the credit.
constexpr double kTripsInCycle = 3;

// Each staged byte crosses several links unless there are only two ranks. On a shared GPU the rings of all ranks
// compete for one L2, and shallow ones are fastest.
RingRule dispatchRule(const GroupConfig& config) {
  constexpr double kWorkUs = 15;
  if (config.acrossTeams()) return networkRule(config);
  const LinkModel& link = config.link;
  const uint64_t bytes = link.sharedGpu ? 4 << 20 : link.bytesIn(kWorkUs + kTripsInCycle * link.roundTripUs);
  return {.rankBytes = bytes / (config.ranks <= 2 ? 1 : 2), .shallowest = 4};
}

// A step has a place for every term that a token can have, and the usual token sends little more than half of them.
RingRule combineRule(const GroupConfig& config) {
  constexpr double kWorkUs = 41;
  constexpr double kPlacesPerTerm = 1.75;
  const LinkModel& link = config.link;
  const uint64_t bytes =
      link.sharedGpu ? 7 << 20 : link.bytesIn(kPlacesPerTerm * (kWorkUs + kTripsInCycle * link.roundTripUs));
  return {.rankBytes = config.acrossTeams() ? std::max<uint64_t>(bytes, 14 << 20) / config.teams() : bytes,
          .shallowest = 2};
}

// A step of an invariant sum has a place for every column, and a team fills only its share of them.
RingRule sumsRule(const GroupConfig& config) {
  return config.invariant ? networkRule(config, 8 << 20) : networkRule(config);
}

uint32_t weightBytesFor(int topk) { return roundUp(static_cast<uint32_t>(topk * sizeof(float)), kVectorBytes); }
uint32_t termsFor(const GroupConfig& config, int topk, bool expertMajor) {
  return config.invariant && expertMajor ? topk : std::min(config.teamSize, topk);
}
uint32_t tripsFor(const GroupConfig& config, int topk) { return std::min(config.teams() - 1, topk); }
uint32_t sharedRoom(const GroupConfig& config) { return config.device.sharedBytes - sharedStateBytes(config.ranks); }

WindowPlan planWindow(const GroupConfig& config, int routeLanes) {
  const uint64_t teams = config.teams();
  const uint64_t links = config.acrossTeams() ? teams : 0;
  WindowPlan plan;
  Offsets offsets;
  offsets.take<char>(WindowHead{config.ranks}.bytes());
  plan.route.calls = offsets.take<uint32_t>(routeLanes);
  plan.route.flags = offsets.take<uint64_t>(kBanks * config.ranks * routeLanes);
  plan.route.relayedFlags = offsets.take<uint64_t>(kBanks * links * routeLanes);
  plan.route.rails = offsets.take<RailWords>(links * config.sms.largest());
  if (config.tables) placeLoads(plan.route, offsets, config, routeLanes);
  const PerPass<int> dispatchLanes{config.sms.dispatch, config.sms.dispatchBackward};
  const PerPass<int> combineLanes{config.sms.combine, config.sms.combineBackward};
  const auto placeControl = [&](PipeLayout& layout, uint64_t lanes) {
    layout.calls = offsets.take<uint32_t>(lanes);
    layout.greetings = offsets.take<Greeting>(lanes * kBanks * config.ranks);
    layout.produced = offsets.take<uint64_t>(lanes * config.ranks);
    layout.consumed = offsets.take<uint64_t>(lanes * config.ranks);
    layout.rails = plan.route.rails;
    layout.credits = offsets.take<uint64_t>(lanes * links * kChunks);
  };
  placePipes(plan.dispatch, dispatchLanes, placeControl);
  placePipes(plan.combine, combineLanes, placeControl);
  plan.controlBytes = offsets.end();

  plan.route.manifestWords = config.localExperts() + 1 + wordsPerRun(config, routeLanes);
  const uint64_t manifests = kBanks * routeLanes * config.ranks * plan.route.manifestWords;
  plan.route.manifests = offsets.take<uint32_t>(manifests);
  plan.route.relayedManifests = offsets.take<uint32_t>(config.acrossTeams() ? manifests : 0);
  plan.route.picksPerBatch = static_cast<uint64_t>(config.maxTokens) * config.maxTopk;
  plan.route.picks = offsets.take<uint64_t>(teams * kBanks * plan.route.picksPerBatch);
  plan.route.slots = offsets.take<int32_t>(config.tables ? plan.route.picksPerBatch : 0);
  placePipes(plan.combine, combineLanes, [&](PipeLayout& layout, uint64_t /*lanes*/) {
    layout.returns = offsets.take<float>(kBanks * teams * plan.route.picksPerBatch);
  });

  plan.stagingOffset = offsets.take<char>(0);
  const auto placeRings = [&](RingRule rule, uint64_t largestStep, uint64_t lanes, uint64_t count) {
    const uint64_t share = roundUp(rule.rankBytes / lanes, kLineBytes);
    const uint64_t laneBytes = std::clamp(share, rule.shallowest * largestStep, kDeepestRing * largestStep);
    return Rings{offsets.take<char>(count * lanes * laneBytes), laneBytes};
  };
  // The shortest quantized row has a vector of values and one of scales.
  const uint64_t largestTile = std::clamp(config.maxRowBytes, 2 * kVectorBytes, kLargestTile);
  const uint64_t largestRecord = roundUp(largestTile + weightBytesFor(config.maxTopk), kLineBytes);
  placePipes(plan.dispatch, dispatchLanes, [&](PipeLayout& layout, uint64_t lanes) {
    layout.rings = placeRings(dispatchRule(config), largestRecord, lanes, teams);
  });
  placePipes(plan.combine, combineLanes, [&](PipeLayout& layout, uint64_t lanes) {
    const uint64_t largestStep = combineStepBytes(config, roundUp(largestTile, kLineBytes));
    const uint64_t lineOfEachTerm =
        config.invariant ? columnNumbersBytes(config.maxTopk) + config.maxTopk * kLineBytes : 0;
    layout.rings = placeRings(combineRule(config), largestStep, lanes, teams);
    layout.outboxes = placeRings(sumsRule(config), std::max(largestRecord, lineOfEachTerm), lanes, links);
    layout.inboxes = placeRings(sumsRule(config), std::max(largestRecord, lineOfEachTerm), lanes, links);
  });
  plan.bytes = std::max(offsets.end(), plan.stagingOffset + wholeBatchBytes(config));
  return plan;
}

RouteScratch planRouteScratch(const GroupConfig& config, int routeLanes) {
  // Ordering a run takes a count and the bitmaps for each key. Entering the picks takes two words for each key, and a
  // third for each of this rank's.
  constexpr int kMostBitmapWords = 16;
  const int keys = keysFor(config);
  const int room = static_cast<int>(sharedRoom(config) / sizeof(uint32_t));
  const int entering = 2 * keys + keys / config.ranks;
  requireUsage(entering <= room, "num_experts is {}{}, but the limit on this GPU is {}.", config.experts,
               config.spareSlots == 0 ? "" : " beside the spare slots",
               (room / (2 * config.ranks + 1) - 1) * config.ranks);
  const Placement placement = config.placement();
  const auto placing =
      static_cast<int>(config.tables ? replicaWords(placement) + quotaWords(placement, config.ranks) : 0);
  const int words = std::min({wordsPerRun(config, routeLanes), kMostBitmapWords, (room - placing) / keys - 1});
  requireUsage(words >= 1, "a table of {} slots needs {} bytes of shared memory, but the limit on this GPU is {}.",
               config.slots(), sizeof(uint32_t) * (placing + 2 * keys), sizeof(uint32_t) * room);
  return {.bitmapWords = words,
          .sharedBytes =
              sharedStateBytes(config.ranks) + sizeof(uint32_t) * std::max(placing + keys * (1 + words), entering)};
}

size_t rowMapBytes(const GroupConfig& config, const HandleShape& shape) {
  RowMap map{};
  return placeArrays(map, nullptr, config, shape);
}

RowMap rowMapIn(char* memory, const GroupConfig& config, uint32_t sitting, const HandleShape& shape, int capacity) {
  RowMap map{};
  placeArrays(map, memory, config, shape);
  map.stamp = digestOf(config.ranks, config.teamSize, sitting, config.experts, config.spareSlots, config.tables,
                       config.invariant, map.maxTokens, capacity, shape.topk, shape.alignment, shape.expertMajor,
                       shape.sourceColumns);
  map.topk = shape.topk;
  map.mostTerms = static_cast<int32_t>(termsFor(config, shape.topk, shape.expertMajor));
  map.mostTrips = static_cast<int32_t>(tripsFor(config, shape.topk));
  map.localExperts = config.localExperts();
  map.capacity = capacity;
  map.alignment = shape.alignment;
  map.expertMajor = shape.expertMajor;
  map.sourceColumns = shape.sourceColumns;
  return map;
}

}  // namespace laneway::ht
