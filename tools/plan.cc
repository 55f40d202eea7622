#include "tools/plan.h"

#include <nlohmann/json.hpp>

#include "engine/api/compatibility.h"
#include "engine/ll/buffer_plan.h"
#include "runtime/error.h"
#include "tools/balance.h"
#include "tools/gin_names.h"
#include "tools/message_model.h"
#include "tools/time_model.h"

namespace laneway {
namespace {

constexpr int kFormatVersion = 1;

GroupConfig configFor(const PlanOptions& options) {
  const GinBackend gin = ginNames().at(options.gin);
  const Wiring wiring{options.shape.ranks, options.teamSize, gin, gin};
  Settings settings;
  GroupConfig config = options.resolve(wiring, modelledGpu(options.gpuSms), settings);
  if (options.nvlinkSpeed != 0) config.link.gbPerS = std::clamp(options.nvlinkSpeed, kSlowestLink, kFastestLink);
  return config;
}

// With all ranks' batches the figures are those of `laneway bench`. Those of the first give the bytes to three digits,
// in a fraction of a second.
int ranksToSample(const Shape& shape) {
  constexpr int64_t kMostIds = 1 << 21;
  return static_cast<int>(std::clamp<int64_t>(kMostIds / shape.tokens / shape.topk, 1, shape.ranks));
}

struct Plan {
  explicit Plan(const PlanOptions& given)
      : options(given),
        algorithm(algorithmFor(configFor(given))),
        group(algorithm->plan()),
        link{given.nvlinkSpeed != 0 ? given.nvlinkSpeed : group.config.link.gbPerS,
             kPeerLoadNs / 1000.0 + given.addedLatencyUs} {
    const GroupConfig& config = group.config;
    const HandleShape shape = handleShapeOf(options);
    if (config.lowLatency) inboxBytes = ll::inboxBytesFor(config, ll::newRegionBytesFor(config, shape));
    requireUsage(inboxBytes <= kMaxInboxBytes, "a handle would need buffers of {} bytes, but the limit is {}.",
                 inboxBytes, kMaxInboxBytes);
    handleBytes = algorithm->handleBytes(shape);
    const Workload routed = options.routing(sampledRanks);
    traffic = modelTraffic(options, config, routed);
    messages = modelMessages(options, config, traffic);
    balance = Balance(routed);
    if (sampledRanks == options.shape.ranks) balance.overTrace = balanceOverTrace(options, routed);
  }

  uint64_t bufferBytes() const {
    return group.groupBytes() + Window::bytesFor(inboxBytes) + HandlePool::slabBytes(handleBytes);
  }
  double nvlinkUs(Step step) const { return traffic.bytes[step].nvlink / link.gbPerS / 1000; }
  double networkUs(Step step) const { return traffic.bytes[step].network / options.networkSpeed / 1000; }
  // The scale model, which this rests on, has only these calls.
  std::optional<double> predictedUs(Step step) const {
    if (step == kRouteStep || group.config.lowLatency || group.config.acrossTeams()) return std::nullopt;
    return predictUs(step, options, ht::Plan(group.config), traffic, link);
  }

  const PlanOptions& options;
  std::unique_ptr<Algorithm> algorithm;
  const GroupPlan& group;
  LinkModel link;
  uint64_t inboxBytes = 0;
  uint64_t handleBytes = 0;
  int sampledRanks = ranksToSample(options.shape);
  Traffic traffic;
  PerStep<Messages> messages;
  Balance balance;
};

std::string messagesTable(const Plan& plan) {
  std::string text = formatted("\n{:<10}{:>12}{:>11}{:>13}{:>16}\n", "On " + plan.options.gin, "rows", "messages",
                               "atomics", "atomics a row");
  for (const Step step : stepsOf(plan.options.shape)) {
    const auto [all, atomics, rows] = plan.messages[step];
    text += formatted("{:<10}{:>12.0f}{:>11.0f}{:>13.0f}{:>16}\n", kStepNames[step], rows, all, atomics,
                      rows == 0 ? "-" : formatted("{:.2f}", atomics / rows));
  }
  return text;
}

}  // namespace

std::string planAsTable(const PlanOptions& options) {
  const Plan plan(options);
  const GroupConfig& config = plan.group.config;
  const DevCommPlan& devComm = plan.group.devComm;
  std::string text = formatted("{} ranks in {} {} of {}\n{}\n\n", config.ranks, config.teams(),
                               config.acrossTeams() ? "teams" : "team", config.teamSize, options.describe());
  text += formatted("SMs: {} for dispatch and {} for combine\nLSA barrier sessions: {}\n", config.sms.dispatch,
                    config.sms.combine, devComm.barrierSessions);
  if (config.acrossTeams()) {
    text += formatted("GIN: {} contexts of {} signals, {}\n", devComm.contexts, devComm.signalsPerContext(),
                      devComm.railsOnly ? "along rails" : "between all ranks");
  }
  text += formatted("Library buffers: {:.1f} MiB a rank with one handle; each handle takes {:.2f} MiB\n\n",
                    static_cast<double>(plan.bufferBytes()) / kMiB, static_cast<double>(plan.handleBytes) / kMiB);
  text += formatted("{:<10}{:>12}{:>11}{:>13}{:>12}{:>13}{:>14}\n", "A rank's", "NVLink MB", "NVLink us", "network MB",
                    "network us", "at least us", "predicted us");
  for (const Step step : stepsOf(options.shape)) {
    const LinkBytes& bytes = plan.traffic.bytes[step];
    const auto predicted = plan.predictedUs(step);
    text += formatted("{:<10}{:>12.2f}{:>11.1f}{:>13.2f}{:>12.1f}{:>13.1f}{:>14}\n", kStepNames[step],
                      bytes.nvlink / 1e6, plan.nvlinkUs(step), bytes.network / 1e6, plan.networkUs(step),
                      std::max(plan.nvlinkUs(step), plan.networkUs(step)),
                      predicted ? formatted("{:.0f}", *predicted) : "-");
  }
  if (config.acrossTeams()) text += messagesTable(plan);
  text += "\n" + plan.balance.table(options.shape);
  if (plan.sampledRanks < config.ranks) {
    text += formatted("Only the first {} ranks' tokens were counted, and fewer tokens look less even.\n",
                      plan.sampledRanks);
  }
  return text + formatted(
                    "\nThis is a model, not a measurement: the bytes of {}, at {:g} GB/s of NVLink and "
                    "{:g} GB/s of network a rank.\nThe prediction, for high throughput in one team, adds an H100's "
                    "SMs, the rings and a round trip of {:g} us. Congestion is left out.\n",
                    options.trace ? "the trace's first batch" : "a seeded routing", plan.link.gbPerS,
                    options.networkSpeed, plan.link.roundTripUs);
}

std::string planAsJson(const PlanOptions& options) {
  const Plan plan(options);
  const GroupConfig& config = plan.group.config;
  nlohmann::ordered_json json{{"format_version", kFormatVersion}, {"model", true}};
  options.addTo(json);
  json.update({{"team_size", config.teamSize},
               {"teams", config.teams()},
               {"dispatch_sms", config.sms.dispatch},
               {"combine_sms", config.sms.combine},
               {"barrier_sessions", plan.group.devComm.barrierSessions},
               {"gin", options.gin},
               {"gin_contexts", plan.group.devComm.contexts},
               {"gin_signals", plan.group.devComm.signalsPerContext()},
               {"buffer_bytes", plan.bufferBytes()},
               {"handle_bytes", plan.handleBytes},
               {"nvlink_gb_per_s", plan.link.gbPerS},
               {"round_trip_us", plan.link.roundTripUs},
               {"network_gb_per_s", options.networkSpeed},
               {"sampled_ranks", plan.sampledRanks}});
  plan.balance.addTo(json);
  for (const Step step : stepsOf(options.shape)) {
    const LinkBytes& bytes = plan.traffic.bytes[step];
    json[kStepNames[step]] = {{"nvlink_bytes", bytes.nvlink},
                              {"network_bytes", bytes.network},
                              {"network_row_bytes", bytes.networkRows},
                              {"network_rows", plan.messages[step].rows},
                              {"network_messages", plan.messages[step].all},
                              {"network_atomics", plan.messages[step].atomics},
                              {"nvlink_us", plan.nvlinkUs(step)},
                              {"network_us", plan.networkUs(step)}};
    if (const auto predicted = plan.predictedUs(step)) json[kStepNames[step]]["predicted_us"] = *predicted;
  }
  return asLine(json);
}

}  // namespace laneway
