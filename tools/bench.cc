#include "tools/bench.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <set>

#include "tools/stopwatch.h"
#include "tools/workload/graph.h"
#include "tools/workload/layer.h"

namespace laneway {
namespace {

constexpr size_t kOperations = kOperationNames.size();

// What one rank measured.
struct RankTotals {
  lanewayGroupInfo_t info{};
  double startupSeconds = 0;
  size_t usedBytes = 0;
  GpuId gpu{};
};
struct RankResult : RankTotals {
  PerOperation<std::vector<Lap>> laps;  // of one call, in each round
  PerOperation<std::vector<LanewayLinkTraffic>> traffic;
};

PerOperation<std::function<void()>> operationsOf(Layer& layer, const OwnedHandle& handle) {
  return {[&] { layer.update(handle); }, [&] { layer.dispatch(handle); }, [&] { layer.combine(handle); }};
}

// A call's time includes its launch on the GPU and its waits for peers.
std::vector<Lap> timeRounds(const Rank& rank, const std::function<void()>& operation, const BenchOptions& options) {
  const std::function<void()> calls = [&] {
    for (int call = 0; call < options.calls; ++call) operation();
  };
  Stopwatch stopwatch(rank);
  std::optional<Graph> graph;
  // Before the stopwatch holds the stream, since the first eager dispatch after an Update waits for it.
  rank.meet();
  operation();
  rank.meet();
  if (options.graph) graph.emplace(rank, calls);
  std::vector<Lap> laps(options.rounds);
  for (Lap& lap : laps) {
    lap = stopwatch.time([&] { graph ? graph->launch() : calls(); });
    lap = {lap.deviceUs / options.calls, lap.hostUs / options.calls};
  }
  rank.meet();
  return laps;
}

PerOperation<std::vector<LanewayLinkTraffic>> countTraffic(const Rank& rank, Layer& layer, const OwnedHandle& handle) {
  rank.takeTraffic();
  PerOperation<std::vector<LanewayLinkTraffic>> traffic;
  std::ranges::transform(operationsOf(layer, handle), traffic.begin(), [&](const auto& operation) {
    operation();
    return rank.takeTraffic();
  });
  return traffic;
}

RankResult measureRank(Rank& rank, const Workload& workload, const BenchOptions& options) {
  RankResult result;
  Layer layer(rank, workload,
              {.sendOnly = options.sendOnly,
               .tokensInWindow = options.window,
               .resultsInWindow = options.window && !options.shape.lowLatency});
  Case sized = options;
  sized.shape = workload.shape();
  rank.meet();
  const size_t freeBefore = freeDeviceBytes();
  rank.meet();

  const auto start = std::chrono::steady_clock::now();
  const OwnedGroup group = createGroup(rank, sized.groupConfig());
  const OwnedHandle handle = initHandle(group, workload.shape());
  rank.meet();
  layer.queueAll(handle);
  rank.stream().synchronize();
  result.startupSeconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  result.usedBytes = freeBefore - std::min(freeBefore, freeDeviceBytes());
  result.info = infoOf(group);
  result.gpu = rank.gpu();
  rank.teams.resize(rank.ranks());
  for (int peer = 0; peer < rank.ranks(); ++peer) expectSuccess(lanewayGetTeam(group.get(), peer, &rank.teams[peer]));
  rank.meet();
  layer.checkAll();

  // Other data, so that the check after the measured rounds cannot pass on what the first call left behind.
  Workload again = workload;
  again.reseedData(options.seed + 1);
  layer.load(again);
  if (onEmulator()) {
    result.traffic = countTraffic(rank, layer, handle);
  } else {
    const auto operations = operationsOf(layer, handle);
    for (size_t index = firstOperation(options.shape); index < kOperations; ++index) {
      result.laps[index] = timeRounds(rank, operations[index], options);
    }
  }
  rank.meet();
  layer.checkAll();
  return result;
}

// Collective over ranks that are processes.
std::vector<RankResult> gatherResults(const Rank& rank, const RankResult& own) {
  std::vector<RankResult> all(rank.ranks());
  const auto totals = rank.gather(std::vector<RankTotals>{own});
  for (size_t peer = 0; peer < all.size(); ++peer) static_cast<RankTotals&>(all[peer]) = totals[peer][0];
  for (size_t operation = 0; operation < kOperations; ++operation) {
    const auto laps = rank.gather(own.laps[operation]);
    const auto traffic = rank.gather(own.traffic[operation]);
    for (size_t peer = 0; peer < all.size(); ++peer) {
      all[peer].laps[operation] = laps[peer];
      all[peer].traffic[operation] = traffic[peer];
    }
  }
  return all;
}

Timing summarize(const std::vector<RankResult>& ranks, size_t operation) {
  const auto slowestOfEachRound = [&](double Lap::* time) {
    std::vector<double> slowest(ranks[0].laps[operation].size());
    for (const RankResult& rank : ranks) {
      std::ranges::transform(slowest, rank.laps[operation], slowest.begin(), std::ranges::max, {}, time);
    }
    std::ranges::sort(slowest);
    return slowest;
  };
  const std::vector<double> device = slowestOfEachRound(&Lap::deviceUs);
  if (device.empty()) return {};
  return {device[device.size() / 2], device.front(), device.back(),
          slowestOfEachRound(&Lap::hostUs)[device.size() / 2]};
}

// The smallest capacity that drops nothing, so that the tensors of all ranks fit one GPU.
int neededCapacity(const Workload& workload) {
  const Reference reference(workload);
  int rows = workload.shape().tokens;
  for (int rank = 0; rank < workload.shape().ranks; ++rank) rows = std::max(rows, reference.received(rank).totalRows);
  return rows;
}

double payloadBytes(const Workload& workload) {
  const Shape& shape = workload.shape();
  size_t arrivals = 0;
  for (int home = 0; home < shape.ranks; ++home) {
    for (int token = 0; token < workload.batch(home); ++token) {
      std::set<int64_t> ranks;
      for (const int64_t id : workload.ids(home, token)) ranks.insert(shape.rankOf(id));
      arrivals += ranks.size();
    }
  }
  return static_cast<double>(arrivals * shape.rowBytes()) / shape.ranks;
}

}  // namespace

BenchResult runBench(const BenchOptions& options, const std::optional<Launched>& launched) {
  const int rankCount = options.shape.ranks;
  Workload workload(options.shape, options.seed);
  for (int home = 0; home < rankCount; ++home) workload.shortenBatch(home, options.tokens);
  if (!options.shape.lowLatency) workload.setCapacity(neededCapacity(workload));
  std::vector<RankResult> ranks(rankCount);
  if (launched) {
    runProcessRank(launched->rank, rankCount, launched->localRank,
                   [&](Rank& rank) { ranks = gatherResults(rank, measureRank(rank, workload, options)); });
  } else {
    runThreadRanks(rankCount, [&](Rank& rank) { ranks[rank.index()] = measureRank(rank, workload, options); });
  }

  BenchResult result;
  result.options = options;
  result.device = deviceName(0);
  result.teamSize = static_cast<int>(ranks[0].info.team_size);
  result.reordered = ranks[0].info.reordered != 0;
  result.dispatchSms = static_cast<int>(ranks[0].info.dispatch_sms);
  result.combineSms = static_cast<int>(ranks[0].info.combine_sms);
  result.payloadBytes = payloadBytes(workload);
  result.bufferBytes = ranks[0].info.buffer_bytes;
  if (onEmulator()) {
    for (size_t operation = 0; operation < kOperations; ++operation) {
      for (const RankResult& rank : ranks) result.traffic[operation].push_back(rank.traffic[operation]);
    }
    return result;
  }
  result.timings = {summarize(ranks, 0), summarize(ranks, 1), summarize(ranks, 2)};
  std::set<GpuId> gpus;
  for (const RankResult& rank : ranks) {
    if (gpus.insert(rank.gpu).second) result.deviceBytes += static_cast<double>(rank.usedBytes) / rankCount;
    result.startupSeconds = std::max(result.startupSeconds, rank.startupSeconds);
    result.compiledPrograms += static_cast<int>(rank.info.compiled_programs);
  }
  result.devices = static_cast<int>(gpus.size());
  return result;
}

}  // namespace laneway
