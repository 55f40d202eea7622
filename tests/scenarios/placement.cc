// Experts that the ranks do not divide, placement tables, and the split of an expert's rows among its replicas.
#include "tools/workload/placement.h"

#include <algorithm>
#include <numeric>

#include "runtime/format.h"
#include "tests/scenarios/common.h"
#include "tools/workload/graph.h"

namespace laneway {
namespace {

constexpr Shape kShape{.expertMajor = true, .skew = 1, .spareSlots = 2};

Workload placed(const Shape& shape, uint64_t seed) {
  Workload workload(shape, seed);
  workload.place(randomTable(shape, seed));
  return workload;
}

void unevenExperts(const Trial& trial) {
  checkBothLayouts(trial, {.tokens = 24, .experts = 256, .topk = 8}, {}, kUsualSms, {.globalIds = true});
  checkBothLayouts(trial, {.tokens = 9, .experts = 2, .topk = 2});

  // The last two ranks have 85 experts, and pass tensors for no more.
  const Shape shape = trial.fit({.tokens = 5, .hidden = 8, .experts = 256, .expertMajor = true});
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  Layer layer(trial.rank, Workload(shape, trial.seed));
  const OwnedHandle handle = initHandle(group, shape);
  const size_t own = trial.rank.index() == 0 ? 86 : 85;
  DeviceTensor& counters = layer.dispatchCounters.expertRows;
  counters.setRows(own - 1);
  trial.rank.meet();
  layer.update(handle);
  expectError(ncclEpDispatch(handle.get(), &layer.dispatchInputs, &layer.dispatchOutputs, &layer.dispatchCounters.info,
                             nullptr, nullptr),
              ncclInvalidArgument, std::to_string(own));
  counters.setRows(own);
  for (DeviceTensor* rows : {&layer.receivedTokens, &layer.results}) {
    if (trial.lowLatency) rows->setRows(own);
  }
  layer.dispatch(handle);
  layer.combine(handle);
  layer.checkCombine();
  counters.setRows(86);
  const std::vector<int>& rows = layer.reference().received(trial.rank.index()).rowsAfterDispatch;
  std::vector<double> wanted(rows.begin(), rows.end());
  if (own == 85) wanted.back() = -1;
  expect(counters.readNumbers() == wanted, "the counters of a rank's own experts are wrong, or more were written");
  trial.rank.meet();
}

void tablesBetweenReplays(const Trial& trial) {
  const Shape shape = trial.fit(kShape);
  const OwnedGroup group = placingGroup(trial, shape);
  Layer layer(trial.rank, placed(shape, trial.seed));
  const OwnedHandle handle = initHandle(group, shape);
  trial.rank.meet();
  const Graph graph(trial.rank, [&] { layer.queueAll(handle); });
  for (int step = 1; step <= 4; ++step) {
    layer.load(placed(shape, trial.seed + step));
    trial.rank.meet();
    dawdle(trial, step % shape.ranks);
    graph.launch();
    layer.checkAll();
    trial.rank.meet();
    if (step % 2 == 0) checkOn(trial, group, Workload(shape, trial.seed));
  }
}

// The table is zeros, which leaves experts out, by the time of the calls that follow the routing.
void laterCallsFollowTheRouting(const Trial& trial) {
  Shape shape = trial.fit(kShape);
  shape.backward = shape.weighted = !trial.lowLatency;
  const OwnedGroup group = placingGroup(trial, shape);
  const Layer layer(trial.rank, placed(shape, trial.seed), {.sendOnly = trial.lowLatency});
  const OwnedHandle handle = initHandle(group, shape);
  trial.rank.meet();
  layer.update(handle);
  if (trial.lowLatency) layer.startDispatch(handle);
  trial.rank.meet();
  layer.table.zero();
  trial.rank.meet();
  trial.lowLatency ? layer.complete(handle) : layer.dispatch(handle);
  layer.combine(handle);
  layer.checkAll();
  trial.rank.meet();
}

// Every token names expert 0, which has a replica on each rank. A lane's run takes more than one round of bitmaps.
void quotasLevelTheRanks(const Trial& trial) {
  for (const bool expertMajor : {true, false}) {
    Shape shape = trial.fit({.tokens = 1700, .hidden = 8, .topk = 2, .expertMajor = expertMajor, .spareSlots = 2});
    shape.split = expertMajor ? LANEWAY_SPLIT_AUTO : LANEWAY_SPLIT_BY_BATCH;
    Workload workload(shape, trial.seed);
    std::vector<int32_t> table = tableInOrder(shape);
    for (int rank = 0; rank < shape.ranks; ++rank) {
      table[(rank + 1) * shape.localExperts() - 1] = 0;
      for (int token = 0; token < shape.tokens; ++token) workload.ids(rank)[2 * token] = 0;
    }
    workload.place(table);
    const OwnedGroup group = placingGroup(trial, shape);
    const Layer layer(trial.rank, workload);
    layer.run(initHandle(group, shape));
    const std::vector<double> counts = layer.updateCounters.expertRows.readNumbers();
    const auto rows = static_cast<int64_t>(std::reduce(counts.begin(), counts.end()));
    const int64_t all = trial.sum(rows);
    expect(std::abs(rows * shape.ranks - all) < shape.ranks, "this rank has {} of {} rows", rows, all);
    trial.rank.meet();
  }
}

void checkBadTable(const Trial& trial, Shape shape, const std::function<void(Shape&, std::vector<int32_t>&)>& spoil,
                   std::string_view words) {
  const OwnedGroup group = placingGroup(trial, shape);
  std::vector<int32_t> table = tableInOrder(shape);
  Workload sound(shape, trial.seed);
  sound.place(table);
  spoil(shape, table);
  Workload workload = sound.routedAs(shape);
  if (table.empty()) workload.place({});
  const Layer layer(trial.rank, workload);
  if (!table.empty()) layer.table.writeNumbers([&](size_t slot) { return table[slot]; });
  const OwnedHandle handle = initHandle(group, shape);
  layer.combined.zero();
  replay(trial, [&] { layer.queueAll(handle); });
  const lanewayGroupStatus_t status = statusOf(group);
  expect(status.incident == LANEWAY_INCIDENT_BAD_TABLE && status.failed == 1 &&
             std::string_view(status.message).find(words) != std::string_view::npos,
         "wanted '{}', but the status says '{}'", words, status.message);
  expectAllNan(layer.combined);
  trial.rank.meet();
}

void badTables(const Trial& trial) {
  const Shape shape = trial.fit(kShape);
  const bool odd = trial.rank.index() == 1;
  const auto check = [&](std::string_view words, const std::function<void(Shape&, std::vector<int32_t>&)>& spoil) {
    checkBadTable(trial, shape, spoil, words);
  };
  check("no slot for expert 3", [](Shape&, auto& table) { table[3] = -1; });
  check("no slot for expert 2", [&](Shape&, auto& table) { table[2] = odd ? 1 : 2; });
  check(formatted("the id {}, which is beyond", shape.experts),
        [&](Shape&, auto& table) { table.back() = shape.experts; });
  constexpr std::string_view kDiffers = "another placement table or split than rank";
  const auto swapTwo = [&](Shape&, std::vector<int32_t>& table) { std::swap(table[0], table[odd ? 1 : 0]); };
  check(kDiffers, swapTwo);
  Shape byRank = shape;
  byRank.expertMajor = false;
  checkBadTable(trial, byRank, swapTwo, kDiffers);
  check(kDiffers, [&](Shape&, auto& table) { table.resize(odd ? 0 : table.size()); });
  check(kDiffers, [&](Shape& own, auto&) { own.split = odd ? LANEWAY_SPLIT_EVEN : LANEWAY_SPLIT_AUTO; });
}

void badArguments(const Trial& trial) {
  Shape shape = trial.fit(kShape);
  const ncclEpGroupConfig_t config = testConfigFor(shape);
  const auto expectNoGroup = [&](lanewayGroupOptions_t options, ncclResult_t code, std::string_view words) {
    ncclEpGroup_t group = nullptr;
    expectError(lanewayCreateGroup(&group, trial.rank.comm(), &config, &options), code, words);
  };
  constexpr unsigned kSize = sizeof(lanewayGroupOptions_t);
  expectNoGroup({}, ncclInvalidArgument, "options.size is 0");
  expectNoGroup({kSize, 0, ~0U, LANEWAY_SUM_AUTO}, ncclInvalidArgument, "limit of 24576 slots");
  expectNoGroup({kSize, 0, 6000, LANEWAY_SUM_AUTO}, ncclInvalidUsage, "the limit on this GPU");
  expectNoGroup({kSize, 0, trial.rank.index() == 2 ? 1U : 2U, LANEWAY_SUM_AUTO}, ncclInvalidUsage,
                "options.spare_slots is 2 on rank 0 but 1 on rank 2");

  shape.sum = LANEWAY_SUM_INVARIANT;
  const OwnedGroup group = placingGroup(trial, shape);
  const OwnedGroup plain = createGroup(trial.rank, config);
  const Layer layer(trial.rank, placed(shape, trial.seed));
  const OwnedHandle handle = initHandle(group, shape);
  const auto place = [&](const ncclEpTensor_t* table, lanewaySplit_t split = LANEWAY_SPLIT_AUTO) {
    return lanewaySetPlacement(handle.get(), table, split);
  };
  const DeviceTensor narrow(trial.rank.stream(), ncclInt32, {static_cast<size_t>(shape.ranks), 6});
  expectError(place(narrow.get()), ncclInvalidArgument, "the number of slots on a rank");
  expectError(place(layer.weights.get()), ncclInvalidArgument, "table");
  if (trial.lowLatency)
    expectError(place(layer.table.get(), LANEWAY_SPLIT_BY_BATCH), ncclInvalidArgument, "no routing");
  expectError(lanewaySetPlacement(initHandle(plain, shape).get(), layer.table.get(), LANEWAY_SPLIT_AUTO),
              ncclInvalidUsage, "options.tables");
  ncclEpHandle_t other = nullptr;
  expectError(ncclEpInitHandle(&other, group.get(), trial.fit().layout(), nullptr, shape.topk, nullptr),
              ncclInvalidUsage, "LANEWAY_SUM_INVARIANT needs");
  layer.run(handle);
  trial.rank.meet();
}

void absentRank(const Trial& trial) {
  constexpr int kAbsent = 3;
  const Shape shape = trial.fit(kShape);
  ncclEpGroupConfig_t config = testConfigFor(shape);
  config.timeout_ns = trial.shortTimeout().count();
  const OwnedGroup group = createGroup(trial.rank, config, groupOptionsFor(shape));
  const Layer layer(trial.rank, placed(shape, trial.seed));
  const OwnedHandle handle = initHandle(group, shape);
  trial.rank.meet();
  if (trial.rank.index() != kAbsent) {
    layer.update(handle);
    expectNoRows(layer.updateCounters);
    expectIncident(group, LANEWAY_INCIDENT_TIMEOUT, 1, kAbsent);
  }
  trial.rank.meet();
}

// Each rank also has the experts of the next.
void replicasTakeOver(const Trial& trial) {
  constexpr int kLost = 2;
  Shape shape = trial.fit();
  shape.spareSlots = shape.localExperts();
  std::vector<int32_t> table(shape.slots());
  for (int slot = 0; slot < shape.slots(); ++slot)
    table[slot] = (slot / shape.localExperts() * shape.spareSlots + slot % shape.localExperts()) % shape.experts;
  ncclEpGroupConfig_t config = testConfigFor(shape);
  config.enable_mask = 1;
  const OwnedGroup group = createGroup(trial.rank, config, groupOptionsFor(shape));
  std::vector<int> active(shape.ranks, 1);
  active[kLost] = 0;
  expectSuccess(ncclEpMaskUpdate(group.get(), active.data(), trial.rank.stream().get()));
  for (const bool expertMajor : {true, false}) {
    shape.expertMajor = expertMajor;
    shape.split = expertMajor ? LANEWAY_SPLIT_AUTO : LANEWAY_SPLIT_EVEN;
    Workload workload(shape, trial.seed);
    workload.place(table);
    workload.lose(kLost);
    const Layer layer(trial.rank, workload);
    const OwnedHandle handle = initHandle(group, shape);
    trial.rank.meet();
    int64_t rows = 0;
    if (trial.rank.index() != kLost) {
      layer.queueAll(handle);
      layer.checkAll();
      for (const double count : layer.dispatchCounters.expertRows.readNumbers()) rows += static_cast<int64_t>(count);
    }
    const int64_t all = trial.sum(rows);
    expect(!expertMajor || all == int64_t{shape.ranks - 1} * shape.tokens * shape.topk, "only {} rows came", all);
    trial.rank.meet();
  }
}

}  // namespace

std::vector<Scenario> placementScenarios() {
  return {
      {"placement: experts that 3 ranks do not divide", 3, unevenExperts, kBothAlgorithms | kFixedRanks},
      {"placement: the table changes between replays", 4, tablesBetweenReplays, kBothAlgorithms | kProtocol},
      {"placement: later calls follow the routing", 4, laterCallsFollowTheRouting, kBothAlgorithms},
      {"placement: quotas level the ranks", 4, quotasLevelTheRanks, kHeavy},
      {"placement: bad tables", 4, badTables, kBothAlgorithms | kProtocol},
      {"placement: bad arguments", 4, badArguments, kBothAlgorithms | kOneTeam},
      {"placement: a rank is absent from the quotas", 4, absentRank},
      {"placement: a masked rank's replicas take over", 4, replicasTakeOver, kLowLatency},
  };
}

}  // namespace laneway
