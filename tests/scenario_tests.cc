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
  int ranks = 0;       // 0 takes each scenario's own number
  int quickOnes = ~0;  // without --full, only scenarios with one of these traits run, or all if every bit is set
};

constexpr Target emulated(int teamSize, bool roundRobin = false) {
  return {.emulated = true, .threads = kEmulateWithThreads, .teamSize = teamSize, .roundRobin = roundRobin};
}
constexpr Target gpuThreads(int teamSize) { return {.emulated = false, .threads = true, .teamSize = teamSize}; }

constexpr Target withOwnGpus(Target target) {
  target.ownGpus = true;
  return target;
}

constexpr Target withWideWarps(Target target) {
  target.wideWarps = true;
  return target;
}

constexpr Target onEfa(Target target) {
  target.efa = true;
  return target;
}

constexpr Target asAmpere(Target target) {
  target.asAmpere = true;
  return target;
}

constexpr std::array<NamedTarget, 24> kTargets{{
    {"emulator", "[emulator]", emulated(0)},
    {"emulator with a link", "[emulator][link]", withOwnGpus(emulated(0)), 0,
     kLowLatency | kProtocol | kProperty | kWideWarps},
    {"emulator with warps of 32", "[emulator][wide]", withWideWarps(emulated(0)), 0, kWideWarps},
    {"emulator with warps of 32 in 2 teams", "[emulator][wide][teams]", withWideWarps(emulated(2)), 4, 0},
    {"emulator as sm_80", "[emulator][sm80]", asAmpere(withOwnGpus(emulated(0))), 0, kWideWarps},
    {"emulator in 2 teams of 2 on EFA", "[emulator][teams][efa]", onEfa(emulated(2)), 4, kSeveralTeams},
    {"emulator in 4 teams of 2 on EFA", "[emulator][teams][efa]", onEfa(emulated(2)), 8, 0},
    {"emulator in 2 teams of 1", "[emulator][teams][2x1]", emulated(1), 2, 0},
    {"emulator in 2 teams of 2", "[emulator][teams][2x2]", emulated(2), 4, kSeveralTeams | kProtocol},
    {"emulator in 2 teams of 4", "[emulator][teams][2x4]", emulated(4), 8, 0},
    {"emulator in 4 teams of 2", "[emulator][teams][4x2]", emulated(2), 8, 0},
    {"emulator in 3 round-robin teams of 2", "[emulator][teams][round-robin]", emulated(2, true), 6, kRankOrder},
    {"emulator in 8 teams of 8", "[emulator][teams][8x8]", emulated(8), 64, 0},
    {"emulator in 40 teams of 1", "[emulator][teams][40x1]", emulated(1), 40, 0},
    {"GPU threads", "[gpu][gpu-threads]", gpuThreads(0)},
    {"GPU with a link", "[gpu][link]", withOwnGpus(gpuThreads(0))},
    {"GPU as sm_80", "[gpu][sm80]", asAmpere(withOwnGpus(gpuThreads(0)))},
    {"GPU in 2 teams as sm_80", "[gpu][teams][sm80]", asAmpere(gpuThreads(2)), 4},
    {"GPU processes", "[gpu][gpu-processes]", {.emulated = false, .threads = false}},
    {"GPU in 2 teams of 1", "[gpu][teams][2x1]", gpuThreads(1), 2},
    {"GPU in 2 teams of 2", "[gpu][teams][2x2]", gpuThreads(2), 4},
    {"GPU in 2 teams with a link", "[gpu][teams][link]", withOwnGpus(gpuThreads(2)), 4},
    {"GPU in 2 teams of 4", "[gpu][teams][2x4]", gpuThreads(4), 8},
    {"GPU in 4 teams of 2", "[gpu][teams][4x2]", gpuThreads(2), 8},
}};

bool fits(const Scenario& scenario, const NamedTarget& named) {
  if (!named.target.acrossTeams()) return !scenario.has(kSeveralTeams);
  if (scenario.has(kOneTeam) || (named.target.roundRobin && named.target.threads)) return false;
  if (scenario.has(kNotOnEfa) && named.target.efa) return false;
  if (scenario.has(kHeavy) && named.ranks > 8) return false;
  // Two teams of one are there only for the scenarios that fit nothing larger.
  if (scenario.has(kFixedRanks)) return scenario.ranks == named.ranks;
  return named.ranks > 2 && scenario.ranks <= named.ranks;
}

bool applies(const Scenario& scenario, const NamedTarget& named) {
  const bool quick = !scenario.has(kLargest) && (named.quickOnes == ~0 || (scenario.traits & named.quickOnes) != 0);
  return fits(scenario, named) && (named.target.emulated || !scenario.has(kEmulatorOnly)) &&
         (!named.target.threads || !scenario.has(kProcessesOnly)) &&
         (quick || std::getenv("LANEWAY_FULL_TESTS") != nullptr);
}

uint64_t seed() {
  const char* text = std::getenv("LANEWAY_SEED");
  return text == nullptr ? 1 : std::strtoull(text, nullptr, 10);
}

void runScenario(size_t index, Target target, int ranks) {
  static const bool gpu = hasGpu();
  if (!target.emulated && !gpu) return skip("there is no GPU");
  const Scenario& scenario = scenarios()[index];
  // NCCL takes seconds to start, so a healthy GPU cluster serves the next scenario too.
  static std::unique_ptr<Cluster> kept;
  std::unique_ptr<Cluster> cluster = std::move(kept);
  if (!cluster || cluster->target() != target || cluster->ranks() != ranks || !scenario.logged.empty()) {
    cluster.reset();
    cluster = std::make_unique<Cluster>(target, ranks);
  }

  std::string failure =
      cluster->run(index, seed(), std::chrono::seconds(scenario.has(kLargest) || ranks > 8 ? 900 : 150));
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
  for (const NamedTarget& named : kTargets) {
    const Target target = named.target;
    for (size_t index = 0; index < scenarios().size(); ++index) {
      const Scenario& scenario = scenarios()[index];
      if (!applies(scenario, named)) continue;
      std::string allTags = named.tags;
      allTags += scenario.has(kLowLatency) ? "[ll]" : "[ht]";
      // Sanitizers are slow, so across teams they take only the scenarios that are about teams.
      const bool sanitized = scenario.has(kProtocol) && (!target.acrossTeams() || scenario.has(kSeveralTeams));
      const bool plainEmulator =
          target.emulated && !target.roundRobin && !target.ownGpus && !target.wideWarps && !target.efa;
      if (plainEmulator && sanitized) allTags += "[protocol]";
      if (plainEmulator && scenario.has(kProperty) && !target.acrossTeams()) allTags += "[property]";
      const int ranks = named.ranks == 0 ? scenario.ranks : named.ranks;
      addTestCase(formatted("{}: {}", named.name, scenario.name), allTags, [=] { runScenario(index, target, ranks); });
    }
  }
}

}  // namespace laneway
