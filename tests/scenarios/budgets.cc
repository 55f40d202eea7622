// Any SM count works. The reference knows nothing of SMs, so passing at every count means equal bits at every count.
#include "tests/scenarios/common.h"

namespace laneway {
namespace {

// More tokens than the largest count, and 24 groups of (expert, source) on a rank: more than some counts, fewer than
// others, and no multiple of 16 or 17.
void checkBudget(const Trial& trial, const std::function<void(ncclEpGroupConfig_t&)>& configure, unsigned dispatch,
                 unsigned combine, unsigned sessions) {
  Shape shape = trial.fit({.tokens = 150, .hidden = 16, .capacity = 2400});
  if (trial.lowLatency) sessions = 0;
  ncclEpGroupConfig_t config = testConfigFor(shape, /*sms=*/0);
  configure(config);
  const OwnedGroup group = createGroup(trial.rank, config);
  for (const bool expertMajor : {false, true}) {
    shape.expertMajor = expertMajor;
    checkOn(trial, group, Workload(shape, trial.seed));
  }
  const lanewayGroupInfo_t info = infoOf(group);
  expect(info.dispatch_sms == dispatch && info.combine_sms == combine && info.barrier_sessions == sessions,
         "the group has {} and {} SMs and {} sessions, not {}, {} and {}", info.dispatch_sms, info.combine_sms,
         info.barrier_sessions, dispatch, combine, sessions);
}

void checkCount(const Trial& trial, unsigned sms) {
  checkBudget(trial, [&](ncclEpGroupConfig_t& config) { config.max_num_sms = sms; }, sms, sms, sms + 1);
  const Variable variable(trial, "NCCL_EP_COMM_SMS", std::to_string(sms));
  checkBudget(trial, [](ncclEpGroupConfig_t& config) { config.dispatch_num_sms = 2; }, sms, sms, sms + 1);
}

void countsFrom1To64(const Trial& trial) {
  for (const int sms : {1, 3, 16, 17, 24, 64}) {
    if (sms <= trial.mostSms()) checkCount(trial, sms);
  }
}

void wholeDevice(const Trial& trial) {
  checkCount(trial, trial.mostSms());
  const unsigned usual = trial.lowLatency ? trial.mostSms() : 16;
  checkBudget(trial, [](ncclEpGroupConfig_t& /*config*/) {}, usual, usual, usual + 1);
}

void budgetsDiffer(const Trial& trial) {
  const unsigned many = std::min(24, trial.mostSms());
  for (const auto& budget : {std::array<unsigned, 2>{many, 3}, {3, many}}) {
    checkBudget(
        trial,
        [&](ncclEpGroupConfig_t& config) {
          config.dispatch_num_sms = budget[0];
          config.combine_num_sms = budget[1];
        },
        budget[0], budget[1], many + 1);
  }
  const Variable all(trial, "NCCL_EP_COMM_SMS", "3");
  const Variable backward(trial, "NCCL_EP_DISPATCH_BWD_SMS", std::to_string(many));
  checkBudget(trial, [](ncclEpGroupConfig_t& /*config*/) {}, 3, 3, many + 1);
}

void tooManySms(const Trial& trial) {
  expectRefused(trial, testConfigFor({.ranks = 2}, 100000), ncclInvalidUsage,
                "max_num_sms is 100000, but the device has");
  const int deviceSms = Device(0).limits().sms;
  if (trial.mostSms() == deviceSms) return;
  expectRefused(trial, testConfigFor({.ranks = 2}, deviceSms), ncclInvalidUsage, "share a GPU");
}

}  // namespace

std::vector<Scenario> budgetScenarios() {
  return {
      {"SM counts from 1 to 64", 2, countsFrom1To64, kBothAlgorithms | kHeavy},
      {"every SM of the device", 1, wholeDevice, kBothAlgorithms | kOneTeam},
      {"dispatch and combine budgets differ", 2, budgetsDiffer, kBothAlgorithms | kHeavy},
      {"more SMs than there are", 2, tooManySms, kFixedRanks},
  };
}

}  // namespace laneway
