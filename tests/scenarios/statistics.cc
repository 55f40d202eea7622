// The totals that find a hot expert or a slow rank.
#include <algorithm>
#include <numeric>

#include "tests/scenarios/mistakes.h"

namespace laneway {
namespace {

struct Statistics {
  Statistics(const Trial& trial, const Shape& shape)
      : stream(trial.rank.stream()),
        expertTokens(stream, ncclInt64, {static_cast<size_t>(shape.localExperts())}),
        droppedRows(stream, ncclInt64, {1}),
        waits(stream, ncclInt64, {static_cast<size_t>(shape.ranks)}) {}

  ncclResult_t read(const OwnedGroup& group) const { return lanewayGetStatistics(group.get(), &wanted, stream.get()); }

  const Stream& stream;
  DeviceTensor expertTokens;
  DeviceTensor droppedRows;
  DeviceTensor waits;
  lanewayStatistics_t wanted{sizeof(wanted), expertTokens.get(), droppedRows.get(), waits.get()};
};

// High throughput overflows its capacity, and low latency's first rank names one expert in every column.
void tokensAndDrops(const Trial& trial) {
  constexpr int kSteps = 2;
  for (const bool expertMajor : {false, true}) {
    const Shape shape = trial.fit({.expertMajor = expertMajor, .alignment = 8, .capacity = 90});
    Workload workload(shape, trial.seed);
    if (trial.lowLatency) std::ranges::fill(workload.ids(0), 0);
    const OwnedGroup group = createGroup(trial.rank, droppingConfigFor(shape));
    for (int step = 0; step < kSteps; ++step) checkOn(trial, group, workload);
    const Statistics statistics(trial, shape);
    expectSuccess(statistics.read(group));

    const Reference reference(workload);
    const Received& received = reference.received(trial.rank.index());
    std::vector<double> tokens(received.expertTokens.begin(), received.expertTokens.end());
    // Low latency counts an expert once for each column.
    if (trial.lowLatency && trial.rank.index() == 0) tokens[0] += shape.tokens * (shape.topk - 1);
    const auto kept = static_cast<double>(std::ranges::count_if(received.rows, &ReceivedRow::real));
    double dropped = expertMajor ? std::reduce(tokens.begin(), tokens.end()) - kept : received.totalRows - kept;
    if (trial.lowLatency) dropped = 0;
    for (double& count : tokens) count *= kSteps;
    expect(statistics.expertTokens.readNumbers() == tokens, "the tokens of an expert are wrong");
    const double found = statistics.droppedRows.readNumbers()[0];
    expect(found == kSteps * dropped && (trial.lowLatency || dropped > 0), "{} rows were dropped, not {}", found,
           kSteps * dropped);
    trial.rank.meet();
  }
}

// A rank that comes late by a known time is waited for at least about that long, in whichever call it is late.
void slowRankStandsOut(const Trial& trial) {
  const auto delay = std::chrono::duration_cast<std::chrono::milliseconds>(trial.shortTimeout() * 2 / 5);
  const Shape shape = trial.fit();
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  const Layer layer(trial.rank, Workload(shape, trial.seed));
  const OwnedHandle handle = initHandle(group, shape);
  const Statistics statistics(trial, shape);
  const std::array calls{&Layer::update, &Layer::dispatch, &Layer::combine};
  std::vector<double> before(shape.ranks);
  for (int slow = 0; slow < std::ssize(calls); ++slow) {
    trial.rank.meet();
    dawdle(trial, slow, delay);
    (layer.*calls[slow])(handle);
    trial.rank.meet();
    expectSuccess(statistics.read(group));
    std::vector<double> waits = statistics.waits.readNumbers();
    for (int peer = 0; peer < shape.ranks; ++peer) waits[peer] -= std::exchange(before[peer], waits[peer]);
    expect(waits[trial.rank.index()] == 0, "a rank waited for itself");
    if (trial.rank.index() == slow || (trial.lowLatency && slow == 0)) continue;
    expect(std::ranges::max_element(waits) - waits.begin() == slow &&
               waits[slow] > static_cast<double>(std::chrono::nanoseconds(delay).count()) / 2,
           "call {} waited {} ns for the slow rank", slow, waits[slow]);
  }
}

void badStatistics(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor({}));
  Statistics statistics(trial, {});
  expectError(lanewayGetStatistics(group.get(), nullptr, nullptr), kArgument, "statistics is NULL");
  statistics.waits.setRows(3);
  expectError(statistics.read(group), kArgument, "wait_ns has 3 entries");
  expect(statistics.droppedRows.readNumbers()[0] == -1, "a refused call wrote an output");
  statistics.wanted.wait_ns = nullptr;
  expectSuccess(statistics.read(group));
  expect(statistics.droppedRows.readNumbers()[0] == 0, "a new group has dropped rows");
  statistics.wanted.size = 8;
  expectError(statistics.read(group), kArgument, "statistics.size is 8");
}

}  // namespace

std::vector<Scenario> statisticsScenarios() {
  return {
      {"statistics count tokens and dropped rows", 4, tokensAndDrops, kBothAlgorithms},
      {"statistics find a slow rank", 4, slowRankStandsOut, kBothAlgorithms},
      {"bad statistics", 4, badStatistics, kFixedRanks},
  };
}

}  // namespace laneway
