// The `laneway` command.
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>

#include "jit_templates/parameters.h"
#include "runtime/format.h"
#include "tools/bench/command.h"
#include "tools/demo.h"
#include "tools/plan.h"

namespace laneway {
namespace {

void declarePlan(CLI::App& app, CaseOptions& cases, PlanOptions& options) {
  cases.declareIn(app);
  app.add_option("--team-size", cases.teamSize, "Ranks in an NVLink domain: 8, or the most below that which fit")
      ->check(CLI::Range(1, kMaxRanks));
  app.add_option("--gpu-sms", options.gpuSms, "SMs that a GPU has")->check(CLI::Range(1, 1024))->capture_default_str();
  app.add_option("--nvlink", options.nvlinkSpeed, "GB/s that a rank can send over NVLink")
      ->check(CLI::Range(0.001, 1e6))
      ->capture_default_str();
  app.add_option("--network", options.networkSpeed, "GB/s that a rank can send over the network")
      ->check(CLI::Range(0.001, 1e6))
      ->capture_default_str();
}

void plan(const CaseOptions& cases, PlanOptions options) {
  std::vector<std::string> reports;
  cases.cases(/*emulated=*/false, /*quiet=*/false, [&](const Case& chosen) {
    static_cast<Case&>(options) = chosen;
    options.teamSize = cases.teamSize != 0 ? cases.teamSize : kUsualRanks;
    while (options.shape.ranks % options.teamSize != 0) --options.teamSize;
    reports.push_back(cases.json ? planAsJson(options) : planAsTable(options));
  });
  printTo(stdout, "{}", fmt::join(reports, cases.json ? "" : "\n"));
}

int run(int count, char** words) {
  CLI::App app("Moves mixture-of-experts tokens between GPUs.", "laneway");
  app.require_subcommand(1);
  CLI::App* benchApp = app.add_subcommand("bench", "Verify dispatch and combine, then time them and any baselines");
  BenchCommand bench(*benchApp);
  CaseOptions planCases;
  PlanOptions planOptions;
  CLI::App* planApp = app.add_subcommand("plan", "Model a shape on a cluster: memory, bytes and time. Needs no GPU");
  declarePlan(*planApp, planCases, planOptions);
  bool emulate = false;
  CLI::App* demoApp = app.add_subcommand("demo", "Run one MoE layer on 4 ranks, on the GPU if there is one");
  demoApp->add_flag("--emulate", emulate, "Run on the CPU even if there is a GPU");
  CLI11_PARSE(app, count, words);

  if (benchApp->parsed()) bench.run();
  if (planApp->parsed()) plan(planCases, planOptions);
  if (demoApp->parsed()) {
    prepareRanks();
    if (emulate || !hasGpu()) useEmulator();
    runDemo();
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace laneway

int main(int count, char** words) {
  try {
    return laneway::run(count, words);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "laneway: %s\n", error.what());
    return EXIT_FAILURE;
  }
}
