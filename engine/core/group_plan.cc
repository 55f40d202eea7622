#include "engine/core/group_plan.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/format.h"
#include "runtime/mailbox.h"

namespace laneway {
namespace {

// Only the backend in use is compiled.
std::string ginLines(GinBackend gin) {
  if (gin == GinBackend::kNone) return "";
  std::string lines;
  for (const auto& [type, name] : {std::pair(GinBackend::kProxy, "PROXY"),
                                   {GinBackend::kGdaki, "GDAKI"},
                                   {GinBackend::kGpi, "GPI"},
                                   {GinBackend::kEfa, "EFA_GDA"}}) {
    lines += formatted("#define NCCL_GIN_{}_ENABLE {:d}\n", name, type == gin);
    if (type == gin) lines += formatted("#define LANEWAY_GIN_BACKEND NCCL_NET_DEVICE_GIN_{}\n", name);
  }
  return lines;
}

}  // namespace

size_t GroupPlan::stateBytes() const {
  const int queues = devComm.contexts == 0 ? 0 : std::max(config.ranks, devComm.contexts * config.teams());
  return queuesOffset() + queues * sizeof(QueueWords);
}

uint64_t GroupPlan::groupBytes() const {
  return Mailbox::deviceBytes(config.ranks) + Window::bytesFor(windowBytes) + stateBytes();
}

Program GroupPlan::programOf(std::vector<std::string> files, int blocks, const std::string& constants) const {
  const std::string spec = formatted(
      "#pragma once\n#define NBLOCKS {}\n{}namespace laneway::spec {{\nconstexpr int kRanks = {};\n"
      "constexpr int kTeamSize = {};\nconstexpr bool kAllPairs = {};\nconstexpr bool kOrdered = {};\n"
      "constexpr bool kQueuePerPeer = {};\nconstexpr bool kIsolatesPeers = {};\nconstexpr bool kQueuesSuffice = {};\n"
      "constexpr bool kMasks = {};\n{}}}\n",
      blocks, ginLines(config.gin), config.ranks, config.teamSize, allPairs_, ordersPuts(config.gin),
      hasQueuePerPeer(config.gin), isolatesPeers(config.gin), queuesSuffice(), config.masks, constants);
  Program program{std::move(files), spec, config.device.architecture, config.ncclVersion};
  if (config.actsAs != config.device.architecture) program.actsAs = config.actsAs;
  if (config.lineInfo) program.options.emplace_back("--generate-line-info");
  return program;
}

// Dispatch and combine on equally many SMs share a program, since NVRTC takes a second over NCCL's headers and reads
// one program at a time.
Program GroupPlan::rowProgram(int blocks, const std::string& constants) const {
  const SmBudget& sms = config.sms;
  std::vector<std::string> files;
  if (blocks == sms.dispatch || blocks == sms.dispatchBackward) files.push_back(formatted("{}/dispatch.cu", folder_));
  if (blocks == sms.combine || blocks == sms.combineBackward) files.push_back(formatted("{}/combine.cu", folder_));
  if (blocks == sms.dispatch) files.emplace_back("jit_templates/group/leave.cu");
  return programOf(files, blocks, formatted("constexpr bool kClip = {};\n{}", config.clip, constants));
}

KernelId GroupPlan::add(KernelSpec kernel) {
  kernels.push_back(std::move(kernel));
  return kernels.size() - 1;
}

KernelId GroupPlan::addKernel(const char* file, const char* entry, int blocks, int warps,
                              const std::string& constants) {
  return add({programOf({formatted("{}/{}", folder_, file)}, blocks, constants), entry, blocks, warps});
}

void GroupPlan::addRowKernels(const std::vector<int>& warps, const std::string& constants) {
  constexpr std::array<const char*, kEntries> kNames{
      "combine_bf16",       "combine_fp16",       "combine_fp32",        "combine_quantized", "dispatch",
      "dispatch_quantized", "dispatch_gradients", "dispatch_by_experts", "combine_by_columns"};
  for (const Pass pass : {kForward, kBackward}) {
    for (size_t entry = 0; entry < warps.size(); ++entry) {
      const bool combines = std::string_view(kNames[entry]).starts_with("combine");
      const int blocks = combines ? config.sms.combineIn(pass) : config.sms.dispatchIn(pass);
      entries_[pass][entry] = add({rowProgram(blocks, constants), kNames[entry], blocks, warps[entry]});
    }
  }
  leave_ = add({rowProgram(config.sms.dispatch, constants), "leave", 1, 1});
}

// A context has a queue for each peer. The proxy serves them all in turn on the CPU, and NCCL takes 6 MiB of device
// memory for each.
void GroupPlan::addNetwork(int usualContexts, int sources, int signalsEach) {
  constexpr int kProxysContexts = 4;
  if (!config.acrossTeams()) return;
  if (config.gin == GinBackend::kProxy) usualContexts = kProxysContexts;
  devComm.gin = config.gin;
  devComm.railsOnly = config.railsOnly;
  devComm.contexts = std::min(config.sms.largest(), config.mostContexts != 0 ? config.mostContexts : usualContexts);
  devComm.sources = sources;
  devComm.signalsEach = signalsEach;
  devComm.messagesEach = queuesSuffice() ? kRailMessages : 0;
  if (!ordersPuts(config.gin)) fitSignals();
}

// Each of EFA's signals is an endpoint with hardware counters. Beyond them NCCL would fail halfway, with no cause.
void GroupPlan::fitSignals() {
  const int limit = config.mostEfaSignals;
  // Contexts that the sources fill evenly waste none.
  while (devComm.contexts > 1 && devComm.contexts * devComm.signalsPerContext() > limit) --devComm.contexts;
  const int needed = devComm.contexts * devComm.signalsPerContext();
  if (needed <= limit) return;
  const int sources = limit / devComm.signalsEach;
  const int fitting = allPairs_ ? sources / config.teamSize + 1 : limit / (railSignals(false) * devComm.sources) + 1;
  fail(ncclInvalidUsage,
       "the group needs {} GIN signals, but EFA has {}. Use at most {} ranks{}, or NCCL's proxy with NCCL_GIN_TYPE=2. "
       "LANEWAY_EFA_SIGNALS says that a GPU has more.",
       needed, limit, fitting * config.teamSize,
       allPairs_ || sources == 0 ? "" : formatted(", or at most {} SMs", sources));
}

}  // namespace laneway
