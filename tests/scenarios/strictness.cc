// The emulator refuses kernels that a GPU would let through.
#include <cstring>

#include "runtime/compiler.h"
#include "runtime/window.h"
#include "tests/scenarios/common.h"

namespace laneway {
namespace {

constexpr const char* kWrongKernels = R"(
#include "jit_templates/hw/gin.cuh"
#include "jit_templates/hw/lsa.cuh"
using namespace laneway;
struct Call { Peers peers; DevCommBytes devComm; };
LANEWAY_KERNEL(sessionBeyond, 1, Call) { hw::Barrier(call.devComm, 2 + hw::block()); }
LANEWAY_KERNEL(sessionShared, 1, Call) { hw::Barrier(call.devComm, 0); }
LANEWAY_KERNEL(beyondWindow, 1, Call) { hw::storeVector(hw::peerWindow(call.peers, 0) + (2 << 20), {}, {}); }
LANEWAY_KERNEL(misaligned, 1, Call) { hw::storeVector(hw::peerWindow(call.peers, 0) + 8, {}, {}); }
LANEWAY_KERNEL(contextBeyond, 1, Call) { hw::readSignal(call.peers, 0, 0); }
LANEWAY_KERNEL(halfBarrier, 1, Call) { if (hw::thread() == 0) hw::syncBlock(); }
)";

// Launches two blocks on a DevComm with three sessions.
void expectRefusal(const Trial& trial, const char* kernel) {
  Window window(1);
  const Communicator comm(trial.rank.comm());
  window.share(comm);
  const DevComm devComm(comm, {.barrierSessions = 3});
  RankState state{};
  state.windows[0] = window.local();
  struct {
    Peers peers;
    DevCommBytes devComm;
  } call{};
  std::memcpy(&call.devComm, devComm.bytes().data(), devComm.bytes().size());
  state.devComm = call.devComm;
  call.peers.window = window.handle();
  call.peers.state = &state;
  const Module module(compile({.files = {"spec.h"}, .spec = kWrongKernels, .architecture = 90}));
  module.load(kernel, 2, kThreadsPerWarp, 0).launch(&call, sizeof(call), 0, trial.rank.stream().get());
  expect(driver().cuStreamSynchronize(trial.rank.stream().get()) == CUDA_ERROR_LAUNCH_FAILED,
         "the kernel was not refused");
}

}  // namespace

std::vector<Scenario> strictnessScenarios() {
  constexpr int kTraits = kEmulatorOnly | kFatal | kOneTeam;
  return {
      {"refuses a session that the DevComm lacks", 1, [](const Trial& trial) { expectRefusal(trial, "sessionBeyond"); },
       kTraits, "barrier session 3 is outside the DevComm's 3 (block 1, warp 0). LANEWAY_SEED="},
      {"refuses two blocks on one session", 1, [](const Trial& trial) { expectRefusal(trial, "sessionShared"); },
       kTraits, "barrier session 0 belongs to block"},
      {"refuses an access outside a window", 1, [](const Trial& trial) { expectRefusal(trial, "beyondWindow"); },
       kTraits, "outside every window"},
      {"refuses a misaligned access", 1, [](const Trial& trial) { expectRefusal(trial, "misaligned"); }, kTraits,
       "misaligned"},
      {"refuses a GIN context that the DevComm lacks", 1,
       [](const Trial& trial) { expectRefusal(trial, "contextBeyond"); }, kTraits, "GIN context 0 is outside"},
      {"refuses a barrier that some threads skip", 1, [](const Trial& trial) { expectRefusal(trial, "halfBarrier"); },
       kTraits, "a barrier that others never reach"},
  };
}

}  // namespace laneway
