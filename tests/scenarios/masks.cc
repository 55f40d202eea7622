// Masks: ranks that are left out, late, stopped or killed.
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <thread>

#include "tests/scenarios/common.h"
#include "tools/workload/graph.h"

namespace laneway {
namespace {

constexpr int kVictim = 2;
// As NCCL_GIN_TYPE has them.
constexpr const char* kProxy = "2";
constexpr const char* kGdaki = "3";
constexpr const char* kEfa = "5";

// A group with masks, and a layer that gets new data at every step.
class MaskedRun {
 public:
  MaskedRun(const Trial& trial, bool expertMajor, std::chrono::nanoseconds timeout)
      : trial_(trial),
        shape_(trial.fit({.expertMajor = expertMajor})),
        group(createGroup(trial.rank, configWith(timeout))),
        layer(trial.rank, Workload(shape_, trial.seed)),
        handle(initHandle(group, shape_)),
        mask_(trial.rank.stream(), ncclInt32, {static_cast<size_t>(shape_.ranks)}) {
    layer.update(handle);
    trial.rank.meet();
  }

  bool isVictim() const { return trial_.rank.index() == kVictim; }

  std::vector<double> mask() {
    expectSuccess(ncclEpMaskQuery(group.get(), static_cast<int*>(mask_.get()->data), trial_.rank.stream().get()));
    return mask_.readNumbers();
  }

  void setMask(const std::vector<int>& active) const {
    expectSuccess(ncclEpMaskUpdate(group.get(), active.data(), trial_.rank.stream().get()));
  }

  bool masksOnlyVictim() {
    const std::vector<double> active = mask();
    return active[kVictim] == 0 && std::ranges::count(active, 1) == shape_.ranks - 1;
  }

  int asyncError() const {
    int error = -1;
    expectSuccess(ncclEpGetAsyncError(group.get(), &error));
    return error;
  }

  void clean() const { expectSuccess(ncclEpMaskClean(group.get(), trial_.rank.stream().get())); }

  void load(int number) { layer.load(Workload(shape_, trial_.seed + number)); }

  // Each result must be wholly that with the victim or wholly that without, as the mask after the call says.
  void step(int number) {
    load(number);
    layer.dispatch(handle);
    followMask();
    layer.checkDispatch();
    layer.combine(handle);
    followMask();
    layer.checkCombine();
  }

  // All ranks are there, with no rank masked.
  void stepTogether(int number) {
    load(number);
    layer.run(handle);
    expect(std::ranges::count(mask(), 1) == shape_.ranks, "a rank is masked");
  }

  void expectVictimNamed() {
    expect(mask()[kVictim] == 0 && asyncError() == 1, "the victim is not masked, or there is no error");
    expectIncident(group, LANEWAY_INCIDENT_MASKED, 0, kVictim);
  }

 private:
  ncclEpGroupConfig_t configWith(std::chrono::nanoseconds timeout) const {
    ncclEpGroupConfig_t config = testConfigFor(shape_);
    config.enable_mask = 1;
    config.timeout_ns = timeout.count();
    return config;
  }

  void followMask() {
    const std::vector<double> active = mask();
    for (int rank = 0; rank < shape_.ranks; ++rank)
      expect(active[rank] == 1 || rank == kVictim, "healthy rank {} was masked", rank);
    if (active[kVictim] == 0) layer.lose(kVictim);
  }

  const Trial& trial_;
  Shape shape_;

 public:
  OwnedGroup group;
  Layer layer;
  OwnedHandle handle;

 private:
  DeviceTensor mask_;
};

constexpr std::chrono::milliseconds kLong(40'000);

// The victim sits idle while the others make an odd number of calls, and it never cleans.
void maskedByHand(const Trial& trial) {
  for (const bool expertMajor : {false, true}) {
    MaskedRun run(trial, expertMajor, kLong);
    run.stepTogether(0);
    run.load(1);
    run.layer.lose(kVictim);
    trial.rank.meet();
    if (!run.isVictim()) {
      std::vector active(trial.rank.ranks(), 7);
      active[kVictim] = 0;
      run.setMask(active);
      run.layer.dispatch(run.handle);
      run.layer.queueAll(run.handle);
    }
    trial.rank.meet();
    if (!run.isVictim()) run.layer.checkAll();
    expect(run.isVictim() ? std::ranges::count(run.mask(), 1) == trial.rank.ranks() : run.masksOnlyVictim(),
           "the mask is not the one that was set");
    expect(run.asyncError() == 0, "masking by hand raised the error flag");
    trial.rank.meet();
    if (!run.isVictim()) run.clean();
    trial.rank.meet();
    run.stepTogether(2);
    trial.rank.meet();
  }
}

void lateRankRejoins(const Trial& trial) {
  MaskedRun run(trial, /*expertMajor=*/true, trial.shortTimeout());
  run.layer.lose(kVictim);
  trial.rank.meet();
  if (!run.isVictim()) run.layer.queueAll(run.handle);
  trial.rank.meet();
  if (!run.isVictim()) {
    run.layer.checkAll();
    run.expectVictimNamed();
  }
  trial.rank.meet();
  run.clean();
  expect(run.asyncError() == (run.isVictim() ? 0 : 1), "cleaning changed the error flag");
  expectSuccess(ncclEpErrorClear(run.group.get()));
  trial.rank.meet();
  run.stepTogether(1);
  expect(run.asyncError() == 0, "the error flag is still set");
  trial.rank.meet();
}

// The victim is struck at a moment that the seed chooses, in or around its kernels.
void strike(const Trial& trial, MaskedRun& run, int signal) {
  run.step(0);
  run.load(1);
  run.layer.dispatch(run.handle);
  if (trial.seed % 3 == 0) trial.rank.stream().synchronize();
  run.layer.combine(run.handle);
  std::this_thread::sleep_for(std::chrono::microseconds(trial.seed * 7919 % 12'000));
  if (signal == SIGKILL) trial.pass();
  raise(signal);
}

void killedRank(const Trial& trial, bool expertMajor) {
  MaskedRun run(trial, expertMajor, trial.shortTimeout());
  if (run.isVictim()) strike(trial, run, SIGKILL);
  for (int step = 0; step < 5; ++step) run.step(step);
  run.expectVictimNamed();
}

// The victim dies between calls, and then the others have more messages for it than its queue holds.
void queueFillsBehindDeadRank(const Trial& trial, const char* backend) {
  const Variable type(trial, "NCCL_GIN_TYPE", backend);
  const Variable depth(trial, "LANEWAY_EMULATOR_QUEUE_DEPTH", "4");
  MaskedRun run(trial, /*expertMajor=*/true, trial.shortTimeout());
  run.step(0);
  const Graph calls(trial.rank, [&] { run.layer.queueAll(run.handle); });
  const int64_t victim = trial.sum(run.isVictim() ? getpid() : 0);
  if (run.isVictim()) {
    trial.pass();
    raise(SIGKILL);
  }
  while (std::filesystem::exists(formatted("/proc/{}/exe", victim))) std::this_thread::yield();
  if (std::string_view(backend) == kGdaki) {
    for (int step = 1; step < 4; ++step) run.step(step);
    run.expectVictimNamed();
  } else if (std::string_view(backend) == kEfa || trial.rank.teams[trial.rank.index()] != trial.rank.teams[kVictim]) {
    // The victim's teammates send it nothing, and a proxy that has ended cannot tell them.
    calls.launch();
    trial.rank.stream().synchronize();
    expectIncident(run.group, LANEWAY_INCIDENT_NETWORK, 1, -1);
  }
  // The variables would meet the victim as they end.
  trial.pass();
  std::this_thread::sleep_for(std::chrono::hours(1));
}

// Once woken, the victim writes its late rows into the others' inboxes while they go on without it.
void stoppedRank(const Trial& trial) {
  MaskedRun run(trial, /*expertMajor=*/true, trial.shortTimeout());
  const auto victim = static_cast<pid_t>(trial.sum(run.isVictim() ? getpid() : 0));
  if (run.isVictim()) {
    strike(trial, run, SIGSTOP);
    for (int call = 0; call < 5; ++call) run.layer.queueAll(run.handle);
    trial.rank.stream().synchronize();
  } else {
    for (int step = 0; step < 4; ++step) run.step(step);
    if (trial.rank.index() == 0) kill(victim, SIGCONT);
    for (int step = 4; step < 8; ++step) run.step(step);
    run.expectVictimNamed();
  }
  trial.rank.meet();
  run.clean();
  trial.rank.meet();
  for (int step = 8; step < 10; ++step) run.stepTogether(step);
}

// The victim's last dispatch reaches rank 0 alone. Rank 0 then waits in the next call for ranks that are still waiting
// for the victim, and must not blame them, even though their wait began later than its own.
void lastCallReachesOneRank(const Trial& trial) {
  MaskedRun run(trial, /*expertMajor=*/false, trial.shortTimeout());
  Layer sender(trial.rank, run.layer.workload(), {.sendOnly = true});
  std::vector reached(trial.rank.ranks(), 0);
  reached[0] = reached[kVictim] = 1;
  if (run.isVictim()) run.setMask(reached);
  trial.rank.meet();
  sender.startDispatch(run.handle);
  if (trial.rank.index() % 2 == 1) std::this_thread::sleep_for(trial.shortTimeout() / 2);
  sender.complete(run.handle);
  if (!run.isVictim()) run.layer.combine(run.handle);
  trial.rank.meet();
  if (!run.isVictim()) expect(run.masksOnlyVictim(), "a healthy rank was masked, or the victim was not");
  trial.rank.meet();
}

void cleaningDropsAPendingCall(const Trial& trial) {
  MaskedRun run(trial, /*expertMajor=*/false, std::chrono::seconds(40));
  run.layer.dispatchConfig.send_only = 1;
  run.layer.startDispatch(run.handle);
  run.clean();
  expectError(ncclEpComplete(run.handle.get(), nullptr, nullptr), ncclInvalidUsage, "has dropped the call");
  run.layer.run(run.handle);
  trial.rank.meet();
}

}  // namespace

std::vector<Scenario> maskScenarios() {
  constexpr int kDeadly = kLowLatency | kProcessesOnly | kFatal;
  constexpr int kFillsQueue = kDeadly | kSeveralTeams | kEmulatorOnly | kNotOnEfa;
  return {
      {"a rank is masked by hand and comes back", 4, maskedByHand, kLowLatency | kProtocol},
      {"cleaning drops a pending call", 4, cleaningDropsAPendingCall, kLowLatency},
      {"a late rank is masked and rejoins", 4, lateRankRejoins, kLowLatency},
      {"a rank is killed in rank-major", 4, [](const Trial& trial) { killedRank(trial, false); }, kDeadly | kNotOnEfa,
       "masked rank 2"},
      {"a rank is killed in expert-major", 4, [](const Trial& trial) { killedRank(trial, true); }, kDeadly | kNotOnEfa,
       "masked rank 2"},
      {"GDAKI goes on when a dead rank's queue is full", 4,
       [](const Trial& trial) { queueFillsBehindDeadRank(trial, kGdaki); }, kFillsQueue, "masked rank 2"},
      {"the proxy fails the group for a dead rank, and blames no other", 4,
       [](const Trial& trial) { queueFillsBehindDeadRank(trial, kProxy); }, kFillsQueue, "no longer leave"},
      {"EFA fails the group for a dead rank, and blames no other", 4,
       [](const Trial& trial) { queueFillsBehindDeadRank(trial, kEfa); }, kFillsQueue, "no longer leave"},
      {"a rank is stopped and rejoins", 4, stoppedRank, kLowLatency | kProcessesOnly},
      {"a rank's last call reaches only one peer", 4, lastCallReachesOneRank, kLowLatency},
  };
}

}  // namespace laneway
