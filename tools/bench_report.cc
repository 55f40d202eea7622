#include "tools/bench_report.h"

#include <nlohmann/json.hpp>

#include "runtime/format.h"

namespace laneway {
namespace {

constexpr int kFormatVersion = 1;

bool sharesGpus(const BenchResult& result) { return result.devices < result.options.shape.ranks; }
bool movesRows(size_t operation) { return operation != 0; }
double gigabytesPerSecond(const BenchResult& result, const Timing& timing) {
  return result.payloadBytes / timing.medianUs / 1000;
}

std::string timeTable(const BenchResult& result, const PerOperation<Timing>& timings) {
  std::string text = formatted("{:<10}{:>11}{:>10}{:>10}{:>13}{:>9}\n", "", "median us", "fastest", "slowest",
                               "GB/s a rank", "host us");
  for (size_t operation = firstOperation(result.options.shape); operation < timings.size(); ++operation) {
    const Timing& timing = timings[operation];
    text +=
        formatted("{:<10}{:>11.1f}{:>10.1f}{:>10.1f}{:>13}{:>9.1f}\n", kOperationNames[operation], timing.medianUs,
                  timing.fastestUs, timing.slowestUs,
                  movesRows(operation) ? formatted("{:.1f}", gigabytesPerSecond(result, timing)) : "-", timing.hostUs);
  }
  text += formatted("\nLibrary buffers: {:.1f} MiB a rank ({:.1f} MiB with NCCL's and the driver's share)\n",
                    static_cast<double>(result.bufferBytes) / kMiB, result.deviceBytes / kMiB);
  text += formatted(
      "Start-up: {:.2f} s ({})\n", result.startupSeconds,
      result.compiledPrograms == 0 ? "warm cache" : formatted("{} programs compiled", result.compiledPrograms));
  if (sharesGpus(result)) text += "The ranks shared a GPU, so these are not NVLink or network times.\n";
  return text;
}

std::string trafficTable(const BenchResult& result) {
  std::string text = formatted("{:<10}{:>5}{:>6}{:>14}{:>14}{:>8}{:>7}{:>14}{:>10}\n", "", "rank", "peer",
                               "bytes loaded", "bytes stored", "flags", "polls", "bytes put", "messages");
  for (size_t operation = firstOperation(result.options.shape); operation < result.traffic.size(); ++operation) {
    const auto& links = result.traffic[operation];
    for (size_t rank = 0; rank < links.size(); ++rank) {
      for (size_t peer = 0; peer < links.size(); ++peer) {
        const LanewayLinkTraffic& link = links[rank][peer];
        if (peer == rank) continue;
        text +=
            formatted("{:<10}{:>5}{:>6}{:>14}{:>14}{:>8}{:>7}{:>14}{:>10}\n", kOperationNames[operation], rank, peer,
                      link.loadedBytes, link.storedBytes, link.flags, link.polls, link.putBytes, link.messages);
      }
    }
  }
  return text +
         formatted("\nLibrary buffers: {:.1f} MiB a rank\nThe emulator runs on the CPU, so there are no times.\n",
                   static_cast<double>(result.bufferBytes) / kMiB);
}

nlohmann::ordered_json linksAsJson(const std::vector<std::vector<LanewayLinkTraffic>>& links) {
  auto list = nlohmann::ordered_json::array();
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
                      {"messages", link.messages}});
    }
  }
  return list;
}

}  // namespace

std::string asTable(const BenchResult& result) {
  const int ranks = result.options.shape.ranks;
  return formatted(
      "{} ranks{} on {}, {} SMs for dispatch and {} for combine\n{}{}\nEvery row was checked.\n\n{}", ranks,
      result.teamSize == ranks ? "" : formatted(" in {} teams of {}", ranks / result.teamSize, result.teamSize),
      result.timings ? formatted("{} x {}", result.devices, result.device) : "the emulator", result.dispatchSms,
      result.combineSms, result.options.describe(), result.options.graph ? ", in a graph" : "",
      result.timings ? timeTable(result, *result.timings) : trafficTable(result));
}

std::string asJson(const BenchResult& result) {
  nlohmann::ordered_json json{
      {"format_version", kFormatVersion}, {"emulated", !result.timings}, {"device", result.device}};
  result.options.addTo(json);
  json.update({{"team_size", result.teamSize},
               {"reordered", result.reordered},
               {"dispatch_sms", result.dispatchSms},
               {"combine_sms", result.combineSms},
               {"verified", true},
               {"payload_bytes", result.payloadBytes},
               {"buffer_bytes", result.bufferBytes}});
  if (result.timings) {
    json.update({{"gpus", result.devices},
                 {"ranks_share_gpu", sharesGpus(result)},
                 {"rounds", result.options.rounds},
                 {"calls", result.options.calls},
                 {"graph", result.options.graph},
                 {"device_bytes", result.deviceBytes},
                 {"startup_s", result.startupSeconds},
                 {"compiled_programs", result.compiledPrograms}});
  }
  for (size_t operation = firstOperation(result.options.shape); operation < kOperationNames.size(); ++operation) {
    auto& entry = json[kOperationNames[operation]];
    if (!result.timings) {
      entry["links"] = linksAsJson(result.traffic[operation]);
      continue;
    }
    const Timing& timing = (*result.timings)[operation];
    entry = {{"median_us", timing.medianUs},
             {"fastest_us", timing.fastestUs},
             {"slowest_us", timing.slowestUs},
             {"host_us", timing.hostUs}};
    if (movesRows(operation)) entry["gb_per_s"] = gigabytesPerSecond(result, timing);
  }
  return json.dump(2) + "\n";
}

}  // namespace laneway
