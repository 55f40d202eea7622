#include <nlohmann/json.hpp>

#include "tools/bench/report.h"

namespace laneway {
namespace {

using Json = nlohmann::ordered_json;

Json startObject(const Machine& machine, const Rounds& rounds) {
  Json json{{"format_version", kBenchFormatVersion}, {"emulated", machine.emulated}, {"device", machine.device}};
  if (machine.emulated) return json;
  json.update({{"gpus", machine.devices},
               {"ranks_share_gpu", machine.shared()},
               {"rounds", rounds.count},
               {"calls", rounds.calls},
               {"graph", rounds.graph},
               {"replays", rounds.replays}});
  return json;
}

// `payloadBytes` is 0 for a step that moves no rows.
Json timingAsJson(const Timing& timing, double payloadBytes) {
  Json json{{"median_us", timing.medianUs},
            {"fastest_us", timing.fastestUs},
            {"slowest_us", timing.slowestUs},
            {"p99_us", timing.p99Us},
            {"host_us", timing.hostUs}};
  if (timing.blocksHost) json["blocks_host"] = true;
  if (payloadBytes != 0) json["gb_per_s"] = timing.gigabytesPerSecond(payloadBytes);
  return json;
}

Json outcomeOf(const Score& score) {
  Json json{{"name", score.name}, {"verified", score.refusal.empty()}};
  if (!score.refusal.empty()) json["refusal"] = score.refusal;
  return json;
}

Json scoreAsJson(const Machine& machine, const Score& score, const BenchResult& result) {
  Json json = outcomeOf(score);
  if (score.startup && !machine.emulated)
    json.update({{"device_bytes", score.startup->deviceBytes}, {"startup_s", score.startup->seconds}});
  for (const Step step : timedSteps(result.chosen)) {
    if (const auto& timing = score.timings[step])
      json[kStepNames[step]] = timingAsJson(*timing, step == kRouteStep ? 0 : result.payloadBytes);
  }
  return json;
}

Json linksAsJson(const std::vector<std::vector<LanewayLinkTraffic>>& links) {
  auto list = Json::array();
  for (size_t rank = 0; rank < links.size(); ++rank) {
    for (size_t peer = 0; peer < links.size(); ++peer) {
      const LanewayLinkTraffic& link = links[rank][peer];
      if (peer == rank) continue;
      list.push_back({{"rank", rank},
                      {"peer", peer},
                      {"loaded_bytes", link.loadedBytes},
                      {"stored_bytes", link.storedBytes},
                      {"flags", link.flags},
                      {"polls", link.polls},
                      {"put_bytes", link.putBytes},
                      {"messages", link.messages},
                      {"atomics", link.atomics}});
    }
  }
  return list;
}

Json scaleModelAsJson(const BenchResult& result) {
  const Pacing& pacing = result.chosen.pacing;
  Json json{{"added_latency_us", pacing.addedLatencyUs}};
  if (result.chosen.whole) json["whole"] = true;
  if (pacing.gbPerS != 0) json["nvlink_gb_per_s"] = pacing.gbPerS;
  for (const LinkFigure& figure : result.selfCheck)
    json["self_check"][figure.key] = {{"wanted", figure.wanted}, {"measured", figure.measured}};
  return json;
}

}  // namespace

double rowMapBytes(const BenchResult& result, Step step) {
  const auto& links = result.traffic[step];
  uint64_t bytes = 0;
  for (size_t rank = 0; rank < links.size(); ++rank) bytes += links[rank][rank].loadedBytes;
  return static_cast<double>(bytes) / static_cast<double>(links.size());
}

Json asObject(const Machine& machine, const BenchResult& result, const Rounds& rounds) {
  Json json = startObject(machine, rounds);
  result.chosen.addTo(json);
  json.update({{"team_size", result.teamSize},
               {"reordered", result.reordered},
               {"dispatch_sms", result.dispatchSms},
               {"combine_sms", result.combineSms},
               {"payload_bytes", result.payloadBytes},
               {"buffer_bytes", result.bufferBytes},
               {"compiled_programs", result.compiledPrograms}});
  result.balance.addTo(json);
  json.update(scoreAsJson(machine, result.laneway, result));
  if (machine.emulated) {
    for (const Step step : stepsOf(result.chosen.shape)) {
      json[kStepNames[step]]["links"] = linksAsJson(result.traffic[step]);
      json[kStepNames[step]]["row_map_bytes"] = rowMapBytes(result, step);
    }
  }
  if (result.firstFlagUs) json[kStepNames[kDispatchStep]]["first_flag_us"] = *result.firstFlagUs;
  if (const auto& times = result.decoding)
    json.update({{"layer", timingAsJson(times->layer, 0)}, {"empty_kernel", timingAsJson(times->emptyKernel, 0)}});
  if (result.chosen.scaleModel) json["scale_model"] = scaleModelAsJson(result);
  for (const Score& score : result.baselines) json["baselines"][score.key] = scoreAsJson(machine, score, result);
  return json;
}

std::string asJson(const Machine& machine, const BenchResult& result, const Rounds& rounds) {
  return asLine(asObject(machine, result, rounds));
}

std::string asJson(const Machine& machine, const SizeResult& result, const Rounds& rounds) {
  Json json = startObject(machine, rounds);
  json.update({{"ranks", machine.ranks}, {"bytes", result.bytes}, {"sms", result.sms}});
  for (const Score& score : result.scores) {
    Json& entry = json["baselines"][score.key] = outcomeOf(score);
    if (const auto& timing = score.timings[kDispatchStep])
      entry["exchange"] = timingAsJson(*timing, static_cast<double>(result.bytes) * machine.ranks);
  }
  return asLine(json);
}

}  // namespace laneway
