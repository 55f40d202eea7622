#include "tests/scenario_tests.h"

#include <cstdlib>
#include <memory>

#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/harness/cluster.h"

namespace laneway {
namespace {

// ThreadSanitizer sees only the threads of one process.
#ifdef __SANITIZE_THREAD__
constexpr bool kEmulateWithThreads = true;
#else
constexpr bool kEmulateWithThreads = false;
#endif

struct NamedTarget {
  const char* name;
  const char* tags;
  Target target;
};
constexpr std::array<NamedTarget, 3> kTargets{{
    {"emulator", "[emulator]", {.emulated = true, .threads = kEmulateWithThreads}},
    {"GPU threads", "[gpu][gpu-threads]", {.emulated = false, .threads = true}},
    {"GPU processes", "[gpu][gpu-processes]", {.emulated = false, .threads = false}},
}};

bool applies(const Scenario& scenario, Target target) {
  return (target.emulated || !scenario.has(kEmulatorOnly)) && (!target.threads || !scenario.has(kProcessesOnly)) &&
         (std::getenv("LANEWAY_FULL_TESTS") != nullptr || !scenario.has(kLargest));
}

uint64_t seed() {
  const char* text = std::getenv("LANEWAY_SEED");
  return text == nullptr ? 1 : std::strtoull(text, nullptr, 10);
}

void runScenario(size_t index, Target target) {
  static const bool gpu = hasGpu();
  if (!target.emulated && !gpu) return skip("there is no GPU");
  const Scenario& scenario = scenarios()[index];
  // NCCL takes seconds to start, so a healthy GPU cluster serves the next scenario too.
  static std::unique_ptr<Cluster> kept;
  std::unique_ptr<Cluster> cluster = std::move(kept);
  if (!cluster || cluster->target() != target || cluster->ranks() != scenario.ranks || !scenario.logged.empty()) {
    cluster.reset();
    cluster = std::make_unique<Cluster>(target, scenario.ranks);
  }

  std::string failure = cluster->run(index, seed(), std::chrono::seconds(scenario.has(kLargest) ? 600 : 150));
  // A sanitizer reports leaks when its process ends.
  if (failure.empty() && target.emulated && !scenario.has(kFatal)) failure = cluster->close();
  const std::string output = cluster->takeOutput();
  INFO("LANEWAY_SEED=" << seed() << "\nThe ranks printed:\n" << output);
  if (!failure.empty()) FAIL(failure);
  REQUIRE_THAT(output, contains(scenario.logged));
  if (!target.emulated && !scenario.has(kFatal)) kept = std::move(cluster);
}

}  // namespace

void addScenarioTests() {
  for (const auto& [name, tags, target] : kTargets) {
    for (size_t index = 0; index < scenarios().size(); ++index) {
      const Scenario& scenario = scenarios()[index];
      if (!applies(scenario, target)) continue;
      std::string allTags = tags;
      allTags += scenario.has(kLowLatency) ? "[ll]" : "[ht]";
      if (target.emulated && scenario.has(kProtocol)) allTags += "[protocol]";
      if (target.emulated && scenario.has(kProperty)) allTags += "[property]";
      addTestCase(formatted("{}: {}", name, scenario.name), allTags, [index, on = target] { runScenario(index, on); });
    }
  }
}

}  // namespace laneway
