// The `laneway` command.
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "runtime/format.h"
#include "tools/bench/command.h"
#include "tools/demo.h"
#include "tools/doctor.h"
#include "tools/gin_names.h"
#include "tools/output.h"
#include "tools/plan.h"
#include "tools/run.h"
#include "tools/warm.h"

namespace laneway {
namespace {

void declarePlan(CLI::App& app, CaseOptions& cases, PlanOptions& options) {
  cases.declareIn(app);
  cases.declareTracesIn(app);
  cases.declareMachineIn(app);
  app.add_option("--nvlink", options.nvlinkSpeed, "GB/s that a rank can send over NVLink: LANEWAY_LINK_GBPS, or 370")
      ->check(between(0.001, 1e6));
  app.add_option("--latency", options.addedLatencyUs, "Add this many us to NVLink's idle round trip, as bench does")
      ->check(between(0, kLongestLatencyUs))
      ->capture_default_str();
  app.add_option("--network", options.networkSpeed, "GB/s that a rank can send over the network")
      ->check(between(0.001, 1e6))
      ->capture_default_str();
  app.add_option("--gin", options.gin, "Across teams: GIN's backend, which `laneway doctor` shows")
      ->check(CLI::IsMember(ginNames()))
      ->capture_default_str();
}

void plan(CaseOptions& cases, PlanOptions options) {
  cases.readTraces(/*quiet=*/false);
  std::vector<std::string> reports;
  cases.cases(/*emulated=*/false, /*quiet=*/false, [&](const Case& chosen) {
    static_cast<Case&>(options) = chosen;
    options.gpuSms = cases.gpuSms;
    options.teamSize = cases.modelledTeamSize(chosen.shape.ranks);
    reports.push_back(cases.json ? planAsJson(options) : planAsTable(options));
  });
  printTo(stdout, "{}", fmt::join(reports, cases.json ? "" : "\n"));
}

// Left to itself CLI11 reads 010 as 8, and -1 as the largest unsigned number.
void readDecimally(CLI::App& app) {
  const auto plain = [](std::string& text) {
    uint64_t number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc() || *end != '\0') return formatted("'{}' is not a whole number such as 7168", text);
    text = std::to_string(number);
    return std::string();
  };
  for (CLI::App* command : app.get_subcommands({})) {
    for (CLI::Option* option : command->get_options()) {
      const std::string type = option->get_type_name();
      if (type.starts_with("INT") || type.starts_with("UINT")) option->transform(CLI::Validator(plain, ""));
    }
  }
}

int run(int count, char** words) {
  CLI::App app("Moves mixture-of-experts tokens between GPUs.", "laneway");
  app.require_subcommand(1);
  app.set_version_flag("--version", LANEWAY_VERSION);
  CLI::App* runApp = app.add_subcommand("run", "Run a program with Laneway in place of NVIDIA's libnccl_ep.so");
  RunCommand runCommand(*runApp);
  CLI::App* doctorApp = app.add_subcommand("doctor", "Show what Laneway finds on this machine, and what to fix");
  CLI::App* warmApp = app.add_subcommand("warm", "Fill the kernel cache for a shape. Needs no GPU");
  WarmCommand warm(*warmApp);
  CLI::App* benchApp = app.add_subcommand("bench", "Verify dispatch and combine, then time them and any baselines");
  BenchCommand bench(*benchApp);
  CaseOptions planCases;
  PlanOptions planOptions;
  CLI::App* planApp =
      app.add_subcommand("plan", "Model a shape on a cluster: memory, bytes, time and balance. Needs no GPU");
  declarePlan(*planApp, planCases, planOptions);
  bool emulate = false;
  CLI::App* demoApp = app.add_subcommand("demo", "Run one MoE layer on 4 ranks, on the GPU if there is one");
  demoApp->add_flag("--emulate", emulate, "Run on the CPU even if there is a GPU");
  readDecimally(app);
  CLI11_PARSE(app, count, words);

  if (runApp->parsed()) return runCommand.run();
  if (doctorApp->parsed()) return runDoctor() ? EXIT_SUCCESS : EXIT_FAILURE;
  if (warmApp->parsed()) warm.run();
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
    const int status = laneway::run(count, words);
    laneway::flushOutput();
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "laneway: %s\n", error.what());
    return EXIT_FAILURE;
  }
}
