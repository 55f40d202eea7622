#include "engine/ht/plan.h"

#include <algorithm>

#include "runtime/format.h"

namespace laneway::ht {
namespace {

// Each routing lane reads the counts of all lanes, so more of them soon cost more than they save.
constexpr int kMostRouteLanes = 16;
// Each lane fills a context of its own, up to a point.
constexpr int kUsualContexts = 32;
// Of BF16, FP16 and FP32. With 32 warps a reducer has too few registers for its rows, and spills.
constexpr std::array<int, kSummedDtypes> kCombineWarps{24, 24, 24};
// It has every kind of row, and with more warps too few registers for them.
constexpr int kByExpertsWarps = 16;
constexpr int kByColumnsWarps = 24;

// Whole rows beat more warps, since a tile costs its warp about the same time whatever its size.
int dispatchWarpsFor(const GroupConfig& config, int gateways) {
  constexpr int kFewestWorkers = 13;
  const uint32_t trayBytes =
      std::min(config.maxRowBytes, kLargestTile) + std::max(2 * kLineBytes, columnNumbersBytes(config.maxTopk));
  const int workers = std::max(static_cast<int>(sharedRoom(config) / trayBytes), kFewestWorkers);
  return std::min(workers + kFlagWarps + gateways, kMaxWarps);
}

}  // namespace

Plan::Plan(const GroupConfig& resolved)
    : GroupPlan(resolved, "jit_templates/ht", /*allPairs=*/false),
      gateways(config.acrossTeams() ? 1 : 0),
      routeLanes(std::min(config.sms.dispatch, kMostRouteLanes)),
      route(addKernel("route.cu", "route", routeLanes, kMaxWarps,
                      formatted("constexpr bool kTables = {}, kInvariant = {};\n", config.tables, config.invariant))),
      window(planWindow(config, routeLanes)),
      routeScratch(planRouteScratch(config, routeLanes)) {
  const BarrierPlan barriers(config.sms);
  const auto [bf16, fp16, fp32] = kCombineWarps;
  const int dispatch = dispatchWarpsFor(config, gateways);
  addRowKernels({bf16, fp16, fp32, bf16, dispatch, dispatch, dispatch, kByExpertsWarps, kByColumnsWarps},
                formatted("constexpr int kTailSession = {}, kDispatchWarps = {}, kByExpertsWarps = {};\n"
                          "constexpr int kBf16Warps = {}, kFp16Warps = {}, kFp32Warps = {}, kByColumnsWarps = {};\n"
                          "constexpr bool kInvariant = {};\n{}",
                          barriers.tailSession(), dispatch, kByExpertsWarps, bf16, fp16, fp32, kByColumnsWarps,
                          config.invariant, config.pacing.lines()));
  windowBytes = window.bytes;
  controlBytes = window.controlBytes;
  devComm.barrierSessions = barriers.sessionCount();
  addNetwork(kUsualContexts, config.sms.largest(), (config.teams() - 1) * railSignals(ordersPuts(config.gin)));
}

}  // namespace laneway::ht
