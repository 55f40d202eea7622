#include "tools/doctor.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>

#include "engine/core/group_config.h"
#include "runtime/compiler.h"
#include "runtime/error.h"
#include "runtime/kernel_cache.h"
#include "tools/case.h"
#include "tools/gin_names.h"
#include "tools/output.h"
#include "tools/workload/rank.h"

namespace laneway {
namespace {

using Lines = std::vector<std::string>;

class Report {
 public:
  // Prints the lines that `examine` gives, or notes its failure as something to fix. Returns whether it succeeded.
  bool add(const char* topic, const std::function<Lines()>& examine) {
    try {
      print(topic, examine());
      return true;
    } catch (const std::exception& error) {
      print(topic, {"cannot work; see below"});
      faults_.push_back(formatted("{}: {}", topic, error.what()));
      return false;
    }
  }
  // Something that costs time or surprises, but stops nothing.
  void advise(std::string advice) { advice_.push_back(std::move(advice)); }

  static void print(const char* topic, const Lines& lines) {
    for (const std::string& line : lines) printTo(stdout, "{:<11}{}\n", std::exchange(topic, ""), line);
    flushOutput();
  }

  bool finish() const {
    printTo(stdout, "\n");
    for (const std::string& fault : faults_) printTo(stdout, "To fix: {}\n", fault);
    for (const std::string& advice : advice_) printTo(stdout, "Warning: {}\n", advice);
    printTo(stdout, "{}\n",
            faults_.empty() ? "Laneway can run here. `laneway demo` tries a layer."
                            : "Laneway cannot use a GPU here. `laneway demo --emulate` needs only a C++ compiler.");
    return faults_.empty();
  }

 private:
  Lines faults_;
  Lines advice_;
};

// Leaves the limits of the first GPU in `first`, if it can be used.
Lines gpus(std::optional<DeviceLimits>& first) {
  requireUsage(deviceCount() > 0, "the driver shows no GPU. Check CUDA_VISIBLE_DEVICES.");
  Lines lines;
  for (int ordinal = 0; ordinal < (onEmulator() ? 1 : deviceCount()); ++ordinal) {
    const DeviceLimits limits = Device(ordinal).limits();
    requireArchitecture(limits);
    if (!first) first = limits;
    lines.push_back(formatted("{}: {}, sm_{}, {} SMs", ordinal, deviceName(ordinal), limits.architecture, limits.sms));
  }
  return lines;
}

Lines ncclLines() {
  return {formatted("{}, {}", ncclVersionText(nccl().version), nccl().library.file().string()),
          formatted("the kernels use the device headers of {}", ncclVersionText(nccl().headers.version))};
}

Lines nvrtcLines(int architecture) {
  compile({{"spec.h"}, "", architecture});
  return {formatted("{}, {}", compilerInfo().version, compilerInfo().file)};
}

// Only a communicator can say, so this makes one of a single rank.
Lines ginLines() {
  const Rank rank(0, 1, 0, makeUniqueId(), [] {});
  const Topology topology = topologyOf(Communicator(rank.comm()));
  requireDeviceApi(topology);
  for (const auto& [name, type] : ginNames()) {
    if (type == topology.fullGin || type == topology.railGin) return {name};
  }
  return {"none, so a group must lie in one NVLink domain; NCCL_DEBUG=INFO shows why"};
}

Lines cacheLines(Report& report) {
  Settings settings;
  const std::filesystem::path folder = cacheFolder(settings);
  if (auto problem = cacheProblem(folder)) report.advise(std::move(*problem));
  std::error_code unreadable;
  const auto programs = std::ranges::count_if(std::filesystem::directory_iterator(folder, unreadable),
                                              [](const auto& entry) { return entry.path().extension() == ".kernel"; });
  return {formatted("{}, {} programs", folder.string(), programs)};
}

// Each of Laneway's and NCCL's variables that is set, and what a group with an empty config then gets.
Lines variableLines(const DeviceLimits& device, Report& report) {
  Settings settings;
  // Reading a variable marks it as one that has an effect.
  cacheFolder(settings);
  wantsSummary(settings);
  resolveSetUpTimeout(0, settings);
  Lines lines;
  for (const bool lowLatency : {false, true}) {
    const Shape shape{.ranks = 1, .experts = 8, .topk = 1, .lowLatency = lowLatency};
    const GroupConfig config = resolveGroupConfig(groupConfigFor(shape), {.ranks = 1}, device, settings);
    lines.push_back(formatted("{}: {} SMs for dispatch and {} for combine, timeout {:g} s, clip {}",
                              lowLatency ? "low latency" : "high throughput", config.sms.dispatch, config.sms.combine,
                              static_cast<double>(config.timeoutNs) * 1e-9, config.clip ? "on" : "off"));
    if (lowLatency) continue;
    for (const std::string& warning : settings.warnings()) report.advise(warning);
  }
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    const std::string_view name = setting.substr(0, setting.find('='));
    if (!name.starts_with("NCCL_") && !name.starts_with("LANEWAY_") && name != "CUDA_VISIBLE_DEVICES") continue;
    const auto isThis = [&](const std::string& found) { return found.starts_with(formatted("{}=", name)); };
    const bool read = std::ranges::any_of(settings.found(), isThis);
    lines.push_back(formatted("{}{}", setting, name.starts_with("NCCL_EP_") && !read ? " (no effect)" : ""));
  }
  return lines;
}

}  // namespace

bool runDoctor() {
  Report report;
  Report::print("Laneway", {formatted("{}, {}", LANEWAY_VERSION, libraryFile().string())});
  std::optional<DeviceLimits> gpu;
  const bool hasDriver = report.add("Driver", [] {
    return Lines{formatted("CUDA {}, {}", cudaVersionText(driver().version), driver().library.file().string())};
  });
  if (hasDriver) report.add("GPUs", [&] { return gpus(gpu); });
  const bool hasNccl = report.add("NCCL", ncclLines);
  const DeviceLimits device = gpu.value_or(modelledGpu(132));
  report.add("NVRTC", [&] { return nvrtcLines(device.architecture); });
  if (gpu && hasNccl) {
    report.add("GIN", ginLines);
  } else {
    Report::print("GIN", {"unknown without a GPU and NCCL"});
  }
  report.add("Cache", [&] { return cacheLines(report); });
  report.add("Variables", [&] { return variableLines(device, report); });
  return report.finish();
}

}  // namespace laneway
