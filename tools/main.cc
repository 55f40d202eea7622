// The `laneway` command.
#include <CLI/CLI.hpp>
#include <map>

#include "engine/group_config.h"
#include "jit_templates/parameters.h"
#include "runtime/error.h"
#include "runtime/format.h"
#include "tools/bench_report.h"
#include "tools/demo.h"
#include "tools/plan.h"
#include "tools/presets.h"
#include "tools/workload/backend.h"

namespace laneway {
namespace {

// What both `bench` and `plan` are told.
struct CaseWords {
  Case chosen{.shape = {.ranks = 0, .tokens = 0, .hidden = 0, .experts = 0, .topk = 0}};
  std::string preset = kPresets[0].name;
  std::string algorithm = "ht";
  std::string layout;
  std::string dtype = "bf16";
  int teamSize = 0;
  bool fp8 = false;
  bool mxfp8 = false;
  bool json = false;
};

constexpr int kUsualRanks = 8;
constexpr int kLargest = 1 << 20;

void declareCase(CLI::App& app, CaseWords& command) {
  Shape& shape = command.chosen.shape;
  std::vector<std::string> presets(kPresets.size());
  std::ranges::transform(kPresets, presets.begin(), &Preset::name);
  app.add_option("--preset", command.preset, "A model's hidden size, experts and top-k")
      ->check(CLI::IsMember(presets))
      ->capture_default_str();
  app.add_option("--hidden", shape.hidden, "Elements in a token, in place of the preset's")
      ->check(CLI::Range(1, kLargest));
  app.add_option("--experts", shape.experts, "Experts, in place of the preset's")->check(CLI::Range(1, kMaxExperts));
  app.add_option("--topk", shape.topk, "Experts for each token, in place of the preset's")
      ->check(CLI::Range(1, kMaxTopk));
  app.add_option("--ranks", shape.ranks, "8, or as many as a launcher starts")->check(CLI::Range(1, kMaxRanks));
  app.add_option("--tokens", command.chosen.tokens, "Tokens a rank: 4096 for ht, 128 for ll, 64 on the emulator")
      ->check(CLI::Range(1, kMaxTokens));
  app.add_option("--max-tokens", shape.tokens, "Tokens that the group is sized for, if more")
      ->check(CLI::Range(1, kMaxTokens));
  app.add_option("--sms", command.chosen.sms, "SMs a rank; NCCL_EP_COMM_SMS beats it")->check(CLI::Range(1, kLargest));
  app.add_option("--algorithm", command.algorithm, "High throughput or low latency")
      ->check(CLI::IsMember({"ht", "ll"}))
      ->capture_default_str();
  app.add_option("--layout", command.layout, "How received rows lie: flat for ht and rank-major for ll, unless given")
      ->check(CLI::IsMember({"flat", "rank-major", "expert-major"}));
  app.add_flag("--send-only", command.chosen.sendOnly, "ll: split each call in two with ncclEpComplete");
  app.add_flag("--masks", command.chosen.masks, "ll: enable masks");
  app.add_flag("--mxfp8", command.mxfp8, "Quantize to MXFP8 in dispatch")
      ->excludes(app.add_flag("--fp8", command.fp8, "Quantize to FP8 in blocks of 128 in dispatch"));
  app.add_option("--dtype", command.dtype, "Of the tokens")
      ->check(CLI::IsMember({"bf16", "fp16", "fp32"}))
      ->capture_default_str();
  app.add_option("--seed", command.chosen.seed, "Of the routing and the data")->capture_default_str();
  app.add_flag("--json", command.json, "Print JSON in place of a table");
}

void declareBench(CLI::App& app, CaseWords& command, BenchOptions& options) {
  constexpr int kMostCalls = 100;  // more would fill the driver's launch queue while the stream is held
  Shape& shape = command.chosen.shape;
  app.add_option("--team-size", command.teamSize, "Splits the LSA teams, as NCCL_LSA_TEAM_SIZE does")
      ->check(CLI::Range(1, kMaxRanks));
  app.add_flag("--window", command.chosen.window, "Receive into a window; ht: also combine from one");
  app.add_flag("--backward", shape.backward, "ht: the backward pass of both calls");
  app.add_flag("--weighted", shape.weighted,
               "ht: apply weights in combine; with --backward, dispatch makes its gradients");
  app.add_flag("--mxfp8-combine", shape.mxCombine, "ht: quantize in combine");
  app.add_flag("--eager", shape.eager, "ht: size the outputs to the routing, in a group without a capacity");
  app.add_flag("--nvfp4", shape.fp4Combine, "ll: quantize in combine");
  app.add_option("--alignment", shape.alignment, "Pads each expert-major zone to a multiple of this")
      ->check(CLI::Range(1, 1 << 16));
  app.add_option("--rounds", options.rounds, "Timed rounds")->check(CLI::Range(1, kLargest))->capture_default_str();
  app.add_option("--calls", options.calls, "Calls in a round, one behind the other")
      ->check(CLI::Range(1, kMostCalls))
      ->capture_default_str();
  app.add_flag("--graph", options.graph, "Replay the calls from a CUDA graph");
}

void declarePlan(CLI::App& app, CaseWords& command, PlanOptions& options) {
  app.add_option("--team-size", command.teamSize, "Ranks in an NVLink domain: 8, or the most below that which fit")
      ->check(CLI::Range(1, kMaxRanks));
  app.add_option("--gpu-sms", options.gpuSms, "SMs that a GPU has")->check(CLI::Range(1, 1024))->capture_default_str();
  app.add_option("--nvlink", options.nvlinkSpeed, "GB/s that a rank can send over NVLink")
      ->check(CLI::Range(0.001, 1e6))
      ->capture_default_str();
  app.add_option("--network", options.networkSpeed, "GB/s that a rank can send over the network")
      ->check(CLI::Range(0.001, 1e6))
      ->capture_default_str();
}

void checkCase(const Case& chosen, int teamSize) {
  const Shape& shape = chosen.shape;
  require(shape.lowLatency || !(chosen.sendOnly || chosen.masks || shape.fp4Combine),
          "--send-only, --masks and --nvfp4 need --algorithm ll.");
  require(!shape.lowLatency || !(shape.backward || shape.weighted || shape.mxCombine || shape.eager),
          "--backward, --weighted, --mxfp8-combine and --eager need --algorithm ht.");
  require(!shape.weighted || !shape.backward || (shape.expertMajor && !shape.quantizes()),
          "--weighted with --backward needs --layout expert-major, and takes neither --fp8 nor --mxfp8.");
  require(shape.topk <= shape.experts, "--topk is {}, but there are only {} experts.", shape.topk, shape.experts);
  require((shape.expertMajor && !shape.lowLatency) || shape.alignment == 1,
          "--alignment needs --algorithm ht and --layout expert-major.");
  const int block = shape.mxDispatch() ? 32 : 128;
  require(!shape.quantizes() || (shape.dtype == ncclBfloat16 && shape.hidden % block == 0),
          "--fp8 and --mxfp8 need --dtype bf16, and here a hidden size that is a multiple of {}.", block);
  require(teamSize == 0 || shape.ranks % teamSize == 0, "--team-size is {}, which does not divide the {} ranks.",
          teamSize, shape.ranks);
}

// Fills in what the user left open.
Case caseOf(const CaseWords& command, bool emulated) {
  Case chosen = command.chosen;
  Shape& shape = chosen.shape;
  const Preset& preset = *std::ranges::find(kPresets, command.preset, &Preset::name);
  if (shape.ranks == 0) shape.ranks = kUsualRanks;
  if (shape.hidden == 0) shape.hidden = preset.hidden;
  if (shape.experts == 0) shape.experts = preset.experts;
  if (shape.topk == 0) shape.topk = preset.topk;
  shape.lowLatency = command.algorithm == "ll";
  shape.expertMajor = command.layout == "expert-major";
  if (command.fp8 || command.mxfp8) shape.quantization = command.fp8 ? LANEWAY_QUANT_FP8_BLOCK128 : LANEWAY_QUANT_MXFP8;
  require(command.layout != (shape.lowLatency ? "flat" : "rank-major"), "--algorithm {} has no {} layout.",
          command.algorithm, command.layout);
  const int usualTokens = shape.lowLatency ? 128 : 4096;
  if (chosen.tokens == 0) chosen.tokens = emulated ? 64 : usualTokens;
  shape.tokens = std::max(shape.tokens, chosen.tokens);
  shape.dtype =
      std::map<std::string, ncclDataType_t>{{"bf16", ncclBfloat16}, {"fp16", ncclFloat16}, {"fp32", ncclFloat32}}.at(
          command.dtype);
  checkCase(chosen, command.teamSize);
  return chosen;
}

// Refuses a shape before memory is spent on its data. `sharers` ranks of this process use one device's memory.
void checkFit(const Shape& shape, int sharers) {
  const Device device(0);
  Settings settings;
  resolveGroupConfig(groupConfigFor(shape), {shape.ranks}, device.limits(), settings);
  const int visits = shape.expertMajor ? shape.topk : std::min(shape.topk, shape.ranks);
  const double rowsPerToken = 2 + 2.0 * (shape.lowLatency ? shape.rowCapacity() / shape.tokens + visits : visits);
  const double bytes = rowsPerToken * shape.tokens * static_cast<double>(shape.rowBytes()) * sharers;
  require(bytes <= static_cast<double>(freeDeviceBytes()),
          "the tensors may need {:.1f} GB on one device, which has {:.1f} GB free. Use fewer tokens or ranks.",
          bytes / 1e9, static_cast<double>(freeDeviceBytes()) / 1e9);
}

void bench(CaseWords command, BenchOptions options, const std::string& root, bool emulate) {
  Settings settings;
  const std::optional<Launched> launched = launchedAs(settings, root);
  if (launched) {
    int& ranks = command.chosen.shape.ranks;
    require(ranks == 0 || ranks == launched->ranks, "--ranks is {}, but the launcher has started {}.", ranks,
            launched->ranks);
    ranks = launched->ranks;
    setenv("NCCL_COMM_ID", launched->root.c_str(), /*overwrite=*/1);
  }
  if (command.teamSize != 0) setenv("NCCL_LSA_TEAM_SIZE", std::to_string(command.teamSize).c_str(), /*overwrite=*/1);
  prepareRanks(!launched || launched->oneMachine());
  if (emulate) useEmulator();
  try {
    driver();
  } catch (const Error& error) {
    fail(error.code(), "{} Without a GPU, add --emulate.", error.what());
  }
  static_cast<Case&>(options) = caseOf(command, onEmulator());
  const Shape& shape = options.shape;
  require(!shape.eager || !options.graph, "--eager cannot run in a --graph.");
  // The library's default for low latency is a whole GPU. Teams on one GPU leave SMs to the plugin that connects them.
  const int roommates = launched ? 1 : ranksPerDevice(shape.ranks);
  if (shape.lowLatency && options.sms == 0 && (roommates > 1 || onEmulator())) {
    options.sms =
        onEmulator() ? 16 : std::max((Device(0).limits().sms - (command.teamSize != 0 ? 4 : 0)) / roommates, 1);
  }
  checkFit(shape, onEmulator() ? shape.ranks : roommates);
  const BenchResult result = runBench(options, launched);
  if (!launched || launched->rank == 0) printTo(stdout, "{}", command.json ? asJson(result) : asTable(result));
}

void plan(const CaseWords& command, PlanOptions options) {
  static_cast<Case&>(options) = caseOf(command, /*emulated=*/false);
  options.teamSize = command.teamSize != 0 ? command.teamSize : kUsualRanks;
  while (options.shape.ranks % options.teamSize != 0) --options.teamSize;
  printTo(stdout, "{}", command.json ? planAsJson(options) : planAsTable(options));
}

int run(int count, char** words) {
  CLI::App app("Moves mixture-of-experts tokens between GPUs.", "laneway");
  app.require_subcommand(1);
  bool emulate = false;
  std::string root;
  CaseWords command;
  BenchOptions benchOptions;
  CLI::App* benchApp = app.add_subcommand("bench", "Verify dispatch and combine for one shape, then time them");
  benchApp->footer(
      "The ranks are threads, dealt over the visible GPUs. Under torchrun, mpirun or srun each process is one.");
  declareCase(*benchApp, command);
  declareBench(*benchApp, command, benchOptions);
  benchApp->add_option("--root", root, "Under a launcher: HOST or HOST:PORT of rank 0, if it does not say");
  benchApp->add_flag("--emulate", emulate, "Run on the CPU, and print the traffic on each link in place of times");
  PlanOptions planOptions;
  CLI::App* planApp = app.add_subcommand("plan", "Model one shape on a cluster: memory, bytes and time. Needs no GPU");
  declareCase(*planApp, command);
  declarePlan(*planApp, command, planOptions);
  CLI::App* demoApp = app.add_subcommand("demo", "Run one MoE layer on 4 ranks, on the GPU if there is one");
  demoApp->add_flag("--emulate", emulate, "Run on the CPU even if there is a GPU");
  CLI11_PARSE(app, count, words);

  if (benchApp->parsed()) bench(command, benchOptions, root, emulate);
  if (planApp->parsed()) plan(command, planOptions);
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
