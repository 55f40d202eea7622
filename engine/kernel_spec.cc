#include "engine/kernel_spec.h"

#include <algorithm>

#include "runtime/format.h"

namespace laneway {
namespace {

using ht::Crew;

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

// Chosen for each format from 512, 768 and 1024 threads; docs/performance.md has the measurements. 1024 threads have
// too few registers, and 512 are no faster. Narrow rows need more pushers, since each takes as long over the narrowest
// as over any. With two ranks, half of the terms need no pusher.
Crew combineCrewFor(const GroupConfig& config) {
  constexpr int kMostTermsInSmallSlots = 64;
  if (config.maxRowBytes <= 2 << 10 && config.maxTopk <= kMostTermsInSmallSlots)
    return {.producers = 15, .consumers = 6};
  if (config.maxRowBytes <= 4 << 10) return {.producers = 12, .consumers = 9};
  return config.ranks <= 2 ? Crew{.producers = 5, .consumers = 16} : Crew{.producers = 7, .consumers = 14};
}

std::array<Crew, kPlainFormats> combineCrewsFor(const GroupConfig& config) {
  Crew crew = combineCrewFor(config);
  crew.gateways = gatewaysFor(config);
  crew.consumers -= crew.gateways;
  return {crew, crew, crew};
}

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
  lines += formatted("constexpr int kTailSession = {};\n", spec.tailSession);
  for (const auto& [entry, warps] : {std::pair("Dispatch", spec.dispatchWarps()),
                                     {"Bf16", spec.combineCrews[0].warps()},
                                     {"Fp16", spec.combineCrews[1].warps()},
                                     {"Fp32", spec.combineCrews[2].warps()}}) {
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
          .routeBlocks = std::min(config.sms.dispatch, kMostRouteBlocks),
          .tailSession = BarrierPlan(config.sms).tailSession(),
          .dispatchWorkers = dispatchWorkersFor(config),
          .gateways = gatewaysFor(config),
          .combineCrews = combineCrewsFor(config)};
}

// Staging a token takes about one and a half times as long as pulling it, and at the usual top-8 about four peers pull
// each. Stagers that both quantize and write the final rows have more to do, and leave less to the pullers.
Crew dispatchCrewFor(const KernelSpec& spec, bool offersWindow, bool quantizes) {
  const int workers = spec.dispatchWorkers;
  int stagers = (3 * workers + 2) / (3 + 2 * std::clamp(spec.ranks - 1, 1, 4));
  if (offersWindow && quantizes) stagers = std::max(stagers, 2 * workers / 5);
  return {.producers = stagers, .consumers = workers - stagers, .gateways = spec.gateways};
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
