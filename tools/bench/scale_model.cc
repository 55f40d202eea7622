#include "tools/bench/scale_model.h"

#include <algorithm>
#include <cmath>

#include "jit_templates/rows/format.h"
#include "runtime/error.h"
#include "tools/baselines/paced_copy.h"
#include "tools/bench/timing.h"
#include "tools/traffic_model.h"

namespace laneway {
namespace {

SmBudget smsOf(const Case& chosen, const DeviceLimits& device) {
  Settings settings;
  return chosen.resolve({.ranks = chosen.shape.ranks, .gpus = 1}, device, settings).sms;
}

// The most that a rank sends or receives, if a token has a row for each other rank or for each slot on one.
size_t busiestRows(const Workload& placed, bool eachSlot) {
  const Shape& shape = placed.shape();
  std::vector<size_t> sent(shape.ranks);
  std::vector<size_t> received(shape.ranks);
  for (int home = 0; home < shape.ranks; ++home) {
    for (int token = 0; token < placed.batch(home); ++token) {
      std::set<int64_t> met;
      for (const int64_t slot : placed.ids(home, token)) {
        const int rank = shape.rankOf(slot);
        if (rank < 0 || rank == home || !met.insert(eachSlot ? slot : rank).second) continue;
        ++sent[home];
        ++received[rank];
      }
    }
  }
  return std::max(std::ranges::max(sent), std::ranges::max(received));
}

}  // namespace

Case runnable(const Case& chosen, const DeviceLimits& device) {
  if (!chosen.scaleModel) return chosen;
  const int sms = smsOf(chosen, device).dispatch;
  require(chosen.shape.ranks > 1, "--scale-model needs 2 or more ranks.");
  // The rings and the paths are those that a rank with such a link has.
  const double usual =
      chosen.pacing.gbPerS != 0 ? chosen.pacing.gbPerS : LinkModel::usualFor(device.architecture).gbPerS;
  Case part = chosen;
  part.link = chosen.link != 0 ? chosen.link : usual;
  if (chosen.whole) return part;
  require(sms % kModelScale == 0 && chosen.tokens % kModelScale == 0,
          "--scale-model runs an eighth of each rank, so --sms and --tokens must be multiples of {}.", kModelScale);
  part.sms = sms / kModelScale;
  part.tokens /= kModelScale;
  part.shape.tokens /= kModelScale;
  part.signalRows = divideUp(chosen.signalRows, kModelScale);
  part.pacing.gbPerS /= kModelScale;
  part.link /= kModelScale;
  require(smsOf(part, device) == SmBudget{part.sms, part.sms, part.sms, part.sms},
          "--scale-model takes the SM count from --sms. Unset NCCL_EP_COMM_SMS and the other SM variables.");
  return part;
}

PerStep<size_t> busiestBytes(const Workload& workload) {
  const Shape& shape = workload.shape();
  const Workload placed = workload.inSlots();
  const RowSizes dispatched = dispatchedRows(shape);
  return {0, busiestRows(placed, /*eachSlot=*/false) * (dispatched.bytes + dispatched.scaleBytes),
          busiestRows(placed, shape.sumsAtHome()) *
              combinedBytes(static_cast<FormatId>(shape.combinedAs), static_cast<uint32_t>(shape.rowBytes()))};
}

SelfCheck checkLink(const Rank& rank, const Pacing& pacing) {
  constexpr uint32_t kChainedLoads = 1000;
  // Long enough that the launch and the latency do not count.
  const double copyUs = 1000 + 100 * pacing.addedLatencyUs;
  const size_t bytes = PacedCopies::inWholePieces(static_cast<size_t>(std::min(pacing.gbPerS * 1000 * copyUs, 256e6)));
  const PacedCopies copies(rank, pacing, bytes);
  const auto time = [&](const std::function<void()>& queue) {
    return timeCalls(rank, queue, {.count = 3, .calls = 1});
  };
  const bool first = rank.index() == 0;
  const double chainUs = time([&] { copies.queueChain(first ? kChainedLoads : 0); }).medianUs;
  SelfCheck check{{"peer_load_us", "a load from a peer, us", kPeerLoadNs / 1000.0 + pacing.addedLatencyUs,
                   chainUs / kChainedLoads}};
  if (pacing.gbPerS == 0) return check;
  const auto whole = static_cast<double>(bytes * kModelScale);
  const double oneWay = time([&] { copies.queueLoads(first ? bytes : 0); }).gigabytesPerSecond(whole);
  const double bothWays = time([&] { copies.queueLoads(bytes); }).gigabytesPerSecond(whole);
  copies.check(bytes);
  rank.meet();
  check.push_back({"one_way_gb_per_s", "one way, GB/s", pacing.gbPerS * kModelScale, oneWay});
  check.push_back({"both_ways_loss_percent", "loss of loads with both ways busy, %", 100 * (1 - kLoadsShare),
                   100 * (1 - bothWays / oneWay)});
  return check;
}

void requirePassed(const SelfCheck& check) {
  for (const LinkFigure& figure : check) {
    requireUsage(std::abs(figure.measured - figure.wanted) <= 0.1 * figure.wanted,
                 "the scale model fails its self-check, so its times do not hold: {} is {:.3g}, not {:.3g}. Another "
                 "program may be using the GPU, or the link is faster than the GPU can model.",
                 figure.name, figure.measured, figure.wanted);
  }
}

}  // namespace laneway
