#include "engine/kernel_spec.h"

#include <algorithm>

#include "runtime/format.h"

namespace laneway {
namespace {

// Each routing block reads the counts of all blocks, so more of them soon cost more than they save.
constexpr int kMostRouteBlocks = 16;

int gatewaysFor(const GroupConfig& config) { return config.acrossTeams() ? 1 : 0; }

// Whole rows beat more warps, since a tile costs its warp about the same time whatever its size.
int dispatchWorkersFor(const GroupConfig& config) {
  constexpr int kFewestWorkers = 13;
  const uint32_t slotBytes = std::min(config.maxRowBytes, kLargestTile) + 2 * kLineBytes;
  const int slots = static_cast<int>((config.device.sharedBytes - ht::sharedStateBytes(config.ranks)) / slotBytes);
  return std::clamp(slots, kFewestWorkers, kMaxWarps - ht::kFlagWarps - gatewaysFor(config));
}

// Of BF16, FP16 and FP32. With 32 warps a reducer has too few registers for its rows, and spills.
constexpr std::array<int, kPlainFormats> kCombineWarps{24, 24, 24};

// Only the backend in use is compiled.
std::string ginLines(ncclGinType_t gin) {
  if (gin == NCCL_GIN_TYPE_NONE) return "";
  std::string lines;
  for (const auto& [type, name] : {std::pair(NCCL_GIN_TYPE_PROXY, "PROXY"),
                                   {NCCL_GIN_TYPE_GDAKI, "GDAKI"},
                                   {NCCL_GIN_TYPE_GPI, "GPI"},
                                   {NCCL_GIN_TYPE_EFA_GDA, "EFA_GDA"}}) {
    lines += formatted("#define NCCL_GIN_{}_ENABLE {:d}\n", name, type == gin);
    if (type == gin) lines += formatted("#define LANEWAY_GIN_BACKEND NCCL_NET_DEVICE_GIN_{}\n", name);
  }
  return lines;
}

std::string header(const KernelSpec& spec, int blocks, const std::string& lines) {
  return formatted(
      "#pragma once\n#include \"jit_templates/{}/parameters.h\"\n#define NBLOCKS {}\n{}namespace laneway::spec {{\n"
      "constexpr int kRanks = {};\nconstexpr int kTeamSize = {};\nconstexpr bool kLowLatency = {};\n"
      "constexpr bool kMasks = {};\n{}}}\n",
      spec.lowLatency ? "ll" : "ht", blocks, ginLines(spec.gin), spec.ranks, spec.teamSize, spec.lowLatency, spec.masks,
      lines);
}

std::string rowKernelLines(const KernelSpec& spec) {
  std::string lines = formatted("constexpr bool kClip = {};\n", spec.clip);
  if (spec.lowLatency) return lines;
  lines += formatted("constexpr int kTailSession = {};\n", spec.tailSession) + spec.pacing.lines();
  for (const auto& [entry, warps] : {std::pair("Dispatch", spec.dispatchWarps()),
                                     {"Bf16", spec.combineWarps[0]},
                                     {"Fp16", spec.combineWarps[1]},
                                     {"Fp32", spec.combineWarps[2]}}) {
    lines += formatted("constexpr int k{}Warps = {};\n", entry, warps);
  }
  return lines;
}

}  // namespace

KernelSpec kernelSpecFor(const GroupConfig& config) {
  return {.ranks = config.ranks,
          .teamSize = config.teamSize,
          .gin = config.gin,
          .ncclVersion = config.ncclVersion,
          .dispatchBlocks = {config.sms.dispatch, config.sms.dispatchBackward},
          .combineBlocks = {config.sms.combine, config.sms.combineBackward},
          .clip = config.clip,
          .lowLatency = config.lowLatency,
          .masks = config.masks,
          .pacing = config.pacing,
          .routeBlocks = std::min(config.sms.dispatch, kMostRouteBlocks),
          .tailSession = BarrierPlan(config.sms).tailSession(),
          .dispatchWorkers = dispatchWorkersFor(config),
          .gateways = gatewaysFor(config),
          .combineWarps = kCombineWarps};
}

Program programFor(const KernelSpec& spec, Operation operation, int architecture, Pass pass) {
  const auto programOf = [&](std::vector<std::string> files, int blocks, const std::string& lines) {
    return Program{std::move(files), header(spec, blocks, lines), architecture, spec.ncclVersion};
  };
  if (operation == Operation::kMask) return programOf({"jit_templates/ll/masks.cu"}, 1, "");
  if (operation == Operation::kRoute) return programOf({"jit_templates/ht/route.cu"}, spec.routeBlocks, "");
  const int blocks = (operation == Operation::kDispatch ? spec.dispatchBlocks : spec.combineBlocks)[pass];
  Program program = programOf({}, blocks, rowKernelLines(spec));
  for (const auto& [name, budgets] : {std::pair("dispatch", spec.dispatchBlocks), {"combine", spec.combineBlocks}}) {
    if (std::ranges::count(budgets, blocks) == 0) continue;
    program.files.push_back(formatted("jit_templates/{}/{}.cu", spec.lowLatency ? "ll" : "ht", name));
  }
  if (blocks == spec.dispatchBlocks[kForward]) program.files.emplace_back("jit_templates/leave.cu");
  return program;
}

}  // namespace laneway
