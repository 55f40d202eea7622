// What only a group across teams has. The rest of the table runs there too.
#include <algorithm>
#include <csignal>
#include <thread>

#include "tests/scenarios/common.h"

namespace laneway {
namespace {

// The reference knows only the caller's numbers, so passing also means that placement and row order are unchanged.
void teamsFollowHosts(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  const lanewayGroupInfo_t info = infoOf(group);
  expect(
      static_cast<int>(info.team_size) == trial.target().teamSize && (info.reordered == 1) == trial.target().roundRobin,
      "the teams have {} ranks, and reordered is {}", info.team_size, info.reordered);
  int team = -1;
  for (int rank = 0; rank < trial.rank.ranks(); ++rank) {
    expectSuccess(lanewayGetTeam(group.get(), rank, &team));
    expect(team == trial.rank.teams[rank], "rank {} is in team {}", rank, team);
  }
  expectError(lanewayGetTeam(group.get(), trial.rank.ranks(), &team), ncclInvalidArgument, "but the group has");
  checkBothLayouts(trial, {}, {}, kUsualSms, {.globalIds = true, .tokensInWindow = true, .resultsInWindow = true});
  // Longer than the rings.
  checkBothLayouts(trial, {.tokens = 250, .hidden = 16, .backward = !trial.lowLatency}, {}, kUsualSms,
                   {.sendOnly = true});
}

// Each letter names the host of one rank.
void onHosts(const Trial& trial, std::string_view hosts, const std::vector<int>& teams, bool reordered) {
  const Variable host(trial, "NCCL_HOSTID", std::string(1, hosts[trial.rank.index()]));
  trial.withNewCommunicator([&](Rank& rank, const Trial& inner) {
    rank.teams = teams;
    const lanewayGroupInfo_t info = infoOf(createGroup(rank, testConfigFor(inner.fit())));
    expect(info.team_size == std::ranges::count(teams, 0) && (info.reordered == 1) == reordered,
           "hosts {} gave teams of {}, and reordered is {}", hosts, info.team_size, info.reordered);
    checkBothLayouts(inner, {});
  });
}

// NCCL's teams are as large as the greatest common divisor of the hosts.
void unequalHosts(const Trial& trial) {
  onHosts(trial, "bbbbaa", {0, 0, 1, 1, 2, 2}, /*reordered=*/false);
  onHosts(trial, "ababaa", {0, 2, 0, 2, 1, 1}, /*reordered=*/true);
}

void ginIsMissing(const Trial& trial) {
  {
    const Variable variable(trial, "NCCL_GIN_ENABLE", "0");
    expectRefused(trial, testConfigFor(trial.fit()), ncclInvalidUsage, "NCCL has no GIN to connect them");
  }
  const Variable variable(trial, "NCCL_CROSS_NIC", "0");
  if (trial.lowLatency && trial.target().teamSize > 1)
    return expectRefused(trial, testConfigFor(trial.fit()), ncclInvalidUsage, "only along rails");
  checkBothLayouts(trial, {});
}

void checkContexts(const Trial& trial, unsigned queues, unsigned contexts) {
  const Shape shape = trial.fit({.tokens = 100, .hidden = 16});
  ncclEpGroupConfig_t config = testConfigFor(shape, std::min(17, trial.mostSms()));
  config.num_qp_per_rank = queues;
  const OwnedGroup group = createGroup(trial.rank, config);
  const lanewayGroupInfo_t info = infoOf(group);
  expect(info.gin_contexts == contexts && info.barrier_sessions == (trial.lowLatency ? 0 : config.max_num_sms + 1),
         "the group has {} contexts and {} sessions", info.gin_contexts, info.barrier_sessions);
  checkOn(trial, group, Workload(shape, trial.seed));
}

void contextsFollowSms(const Trial& trial) {
  checkContexts(trial, 0, trial.lowLatency || !trial.target().emulated ? 4 : 17);
  checkContexts(trial, 5, 5);
  if (!trial.target().emulated) return;
  const Variable fewer(trial, "LANEWAY_EMULATOR_CONTEXTS", "2");
  checkContexts(trial, 0, 2);
}

// Every other round of a lane's 64 steps has nothing for another team. Its chunks must not be taken for those of the
// puts before it.
void roundsWithoutRows(const Trial& trial) {
  const Shape shape = trial.fit({.tokens = 16 * 64 * kUsualSms, .hidden = 8, .experts = 4, .topk = 1});
  Workload workload(shape, trial.seed);
  for (int home = 0; home < shape.ranks; ++home) {
    for (int token = 0; token < shape.tokens; ++token)
      workload.ids(home)[token] = token / (64 * kUsualSms) % 2 == 0 ? (home + 2) % shape.ranks : -1;
  }
  checkOn(trial, createGroup(trial.rank, testConfigFor(shape)), workload);
}

// One rank returns more rows to the other teams than its outbox holds.
void outboxIsReused(const Trial& trial) {
  const Shape shape = trial.fit({.tokens = 12, .hidden = 256, .experts = 64, .topk = 16, .expertMajor = true});
  Workload workload(shape, trial.seed);
  for (int home = 0; home < shape.ranks; ++home) {
    for (size_t index = 0; index < workload.ids(home).size(); ++index)
      workload.ids(home)[index] = static_cast<int64_t>(index % 16);
  }
  checkOn(trial, createGroup(trial.rank, testConfigFor(shape)), workload);
}

// The emulator refuses a message for a full queue.
void queuesAreShort(const Trial& trial) {
  const Variable depth(trial, "LANEWAY_EMULATOR_QUEUE_DEPTH", "4");
  // On GDAKI high throughput asks for deep queues, so it takes the proxy's.
  const Variable proxy(trial, "NCCL_GIN_TYPE", "2", !trial.target().efa && !trial.lowLatency);
  const Shape shape = trial.fit({.tokens = 40, .hidden = 16});
  checkOn(trial, createGroup(trial.rank, testConfigFor(shape)), Workload(shape, trial.seed));
}

// A rank's calls end when it has heard from all, which is before all have heard from it.
void groupEndsAtOnce(const Trial& trial) {
  const Layer layer(trial.rank, Workload(trial.fit(), trial.seed));
  for (int slow = 0; slow < 4; ++slow) {
    OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
    OwnedHandle handle = initHandle(group, trial.fit());
    trial.rank.meet();
    layer.update(handle);
    layer.dispatch(handle);
    dawdle(trial, slow);
    layer.combine(handle);
    trial.rank.stream().synchronize();
    expectIncident(group, LANEWAY_INCIDENT_NONE, 0, -1);
    handle.reset();
    group.reset();
  }
  layer.checkAll();
}

// The victim is a teammate of some survivors, on the rail of others, and neither for the rest.
void rankIsLost(const Trial& trial) {
  const int victim = trial.rank.ranks() - 1;
  ncclEpGroupConfig_t config = testConfigFor(trial.fit());
  config.timeout_ns = trial.shortTimeout().count();
  const OwnedGroup group = createGroup(trial.rank, config);
  const Layer layer(trial.rank, Workload(trial.fit(), trial.seed));
  const OwnedHandle handle = initHandle(group, trial.fit());
  layer.run(handle);
  trial.rank.meet();
  if (trial.rank.index() == victim) {
    trial.pass();
    raise(SIGKILL);
  }
  layer.startDispatch(handle);
  trial.rank.stream().synchronize();
  expectIncident(group, LANEWAY_INCIDENT_TIMEOUT, 1, victim);
  // NCCL promises nothing for windows whose peer is dead, so the harness ends this rank before they are freed.
  trial.pass();
  std::this_thread::sleep_for(std::chrono::hours(1));
}

}  // namespace

std::vector<Scenario> teamScenarios() {
  constexpr int kBoth = kSeveralTeams | kBothAlgorithms;
  return {
      {"teams follow the hosts", 4, teamsFollowHosts, kBoth | kProtocol | kRankOrder},
      {"hosts with unequal numbers of ranks", 6, unequalHosts,
       kBoth | kRankOrder | kFixedRanks | kEmulatorOnly | kProcessesOnly},
      {"GIN is missing, or has only rails", 4, ginIsMissing, kBoth | kEmulatorOnly},
      {"contexts and signals follow the SM count", 4, contextsFollowSms, kBoth},
      {"rounds of a ring have no rows for the other team", 4, roundsWithoutRows, kSeveralTeams | kFixedRanks},
      {"the outbox is used again", 4, outboxIsReused, kSeveralTeams | kLowLatency | kProtocol},
      {"a call has more messages than a queue holds", 4, queuesAreShort, kBoth | kEmulatorOnly},
      {"a group is destroyed right after its last call", 4, groupEndsAtOnce, kBoth},
      {"a rank is lost in another team", 4, rankIsLost, kBoth | kProcessesOnly | kFatal},
  };
}

}  // namespace laneway
