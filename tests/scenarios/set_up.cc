// The waits on the host, in making a group or a handle and in destroying a group.
#include <dlfcn.h>

#include <fstream>
#include <sstream>
#include <thread>

#include "emulator/scratch_folder.h"
#include "tests/scenarios/common.h"

namespace laneway {
namespace {

constexpr const char* kSetUpTimeout = "LANEWAY_SETUP_TIMEOUT_MS";

ncclResult_t tryHandle(const OwnedGroup& group) {
  ncclEpHandle_t handle = nullptr;
  return ncclEpInitHandle(&handle, group.get(), NCCL_EP_LAYOUT_RANK_MAJOR, nullptr, Shape().topk, nullptr);
}

void checkLateHandle(const Trial& trial, std::chrono::seconds delay) {
  const Variable summary(trial, "NCCL_EP_DEBUG", "1");
  ncclEpGroupConfig_t config = testConfigFor(trial.fit());
  config.timeout_ns = 0;
  const OwnedGroup group = createGroup(trial.rank, config);
  dawdle(trial, 1, delay);
  checkOn(trial, group, Workload(trial.fit(), trial.seed));
}

void peerNeverCreates(const Trial& trial) {
  ncclEpGroupConfig_t config = testConfigFor(trial.fit());
  config.timeout_ns = 1;
  if (trial.rank.index() != 1) {
    expectRefused(trial, config, ncclRemoteError, "NCCL waited 5 s, so a rank has stopped");
    expectRefused(trial, config, ncclInvalidUsage, "an earlier call is still inside NCCL");
  }
  trial.rank.meetOnHost();
}

void peerNeverMakesAHandle(const Trial& trial) {
  const Variable timeout(trial, kSetUpTimeout, "4000");
  OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  if (trial.rank.index() != 1) expectError(tryHandle(group), ncclRemoteError, "waited 4 s for ");
  trial.rank.meetOnHost();
  if (trial.rank.index() == 1 && !trial.target().acrossTeams())
    expectError(tryHandle(group), ncclRemoteError, "has given up waiting");
  const ncclResult_t destroyed = ncclEpGroupDestroy(group.release());
  if (trial.rank.index() == 1 || !trial.target().acrossTeams()) return expectSuccess(destroyed);
  expectError(destroyed, ncclSystemError, "its memory stays allocated");
}

void peerLeavesBeforeTheHandle(const Trial& trial) {
  OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  if (trial.rank.index() == 1) group.reset();
  if (group) expectError(tryHandle(group), ncclRemoteError, "rank 1 destroyed its group");
  trial.rank.meetOnHost();
}

void peerCannotEvenBegin(const Trial& trial) {
  ncclEpGroupConfig_t config = testConfigFor(trial.fit());
  if (trial.rank.index() == 1) config.magic = 0;
  expectRefused(trial, config, ncclInvalidArgument, "config.magic is 0x0");
  config = testConfigFor(trial.fit());
  ncclEpGroup_t group = nullptr;
  expectError(ncclEpCreateGroup(trial.rank.index() == 1 ? nullptr : &group, trial.rank.comm(), &config),
              ncclInvalidArgument, "ep_group is NULL");
  if (trial.target().emulated) {
    if (trial.rank.index() == 1) emulatorApi().lanewayEmulatorLimitAllocations(0);
    expectRefused(trial, config, ncclUnhandledCudaError, "cannot allocate a window");
    emulatorApi().lanewayEmulatorLimitAllocations(SIZE_MAX);
  }
  checkBothLayouts(trial, {});
}

// Rank 1 has a copy of the library whose kernels are the same, but whose host sources were not.
void hostSourcesDiffer(const Trial& trial) {
  const ncclEpGroupConfig_t config = testConfigFor(trial.fit());
  if (trial.rank.index() != 1) return expectRefused(trial, config, ncclInvalidUsage, "different builds");
  std::string bytes = (std::stringstream() << std::ifstream(libraryFile()).rdbuf()).str();
  bytes.at(bytes.find(hostDigest())) = '-';
  const ScratchFolder scratch;
  std::ofstream(scratch.path() / "other.so") << bytes;
  void* other = dlopen((scratch.path() / "other.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  ncclEpGroup_t group = nullptr;
  const auto create = reinterpret_cast<decltype(&ncclEpCreateGroup)>(dlsym(other, "ncclEpCreateGroup"));
  expect(create(&group, trial.rank.comm(), &config) == ncclInvalidUsage, "the other build was accepted");
}

void gpuNeverFinishes(const Trial& trial) {
  const Variable timeout(trial, kSetUpTimeout, "3000");
  OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit()));
  const auto hang = [](void* /*nothing*/) { std::this_thread::sleep_for(std::chrono::hours(1)); };
  check(driver().library.find<decltype(cuLaunchHostFunc)>("cuLaunchHostFunc")(trial.rank.stream().get(), hang, nullptr),
        "hang");
  expectError(ncclEpGroupDestroy(group.release()), ncclSystemError, "did not end within the timeout");
  trial.pass();
  hang(nullptr);
}

void nonBlockingCommunicator(const Trial& trial) {
  const Variable blocking(trial, "NCCL_COMM_BLOCKING", "0");
  trial.withNewCommunicator(
      [](Rank& /*rank*/, const Trial& inner) { checkBothLayouts(inner, {}, {}, kUsualSms, {.tokensInWindow = true}); });
}

}  // namespace

std::vector<Scenario> setUpScenarios() {
  constexpr int kLeavesNcclStuck = kFatal | kProcessesOnly | kProtocol;
  return {
      {"the default timeout is 30 minutes", 2,
       [](const Trial& trial) { checkLateHandle(trial, std::chrono::seconds(1)); }, kBothAlgorithms | kOneTeam,
       "timeout 1800 s"},
      {"the first handle is two minutes late", 2,
       [](const Trial& trial) { checkLateHandle(trial, std::chrono::seconds(125)); },
       kLowLatency | kOneTeam | kLargest | kEmulatorOnly},
      {"a peer never creates its group", 2, peerNeverCreates, kLeavesNcclStuck},
      {"a peer never makes its first handle", 2, peerNeverMakesAHandle, kLowLatency | kLeavesNcclStuck},
      {"a peer leaves before its first handle", 2, peerLeavesBeforeTheHandle, kLowLatency | kLeavesNcclStuck},
      {"a peer has a bad config or no memory at all", 2, peerCannotEvenBegin, kProtocol},
      {"builds whose host sources differ are refused", 2, hostSourcesDiffer, kProcessesOnly | kOneTeam},
      {"a group is destroyed while the GPU never finishes", 1, gpuNeverFinishes, kFatal | kProcessesOnly | kFixedRanks},
      {"a non-blocking communicator", 2, nonBlockingCommunicator,
       kBothAlgorithms | kProtocol | kRankOrder | kEmulatorOnly},
  };
}

}  // namespace laneway
