// The `laneway` command.
#include <CLI/CLI.hpp>
#include <map>

#include "engine/group_config.h"
#include "jit_templates/parameters.h"
#include "runtime/error.h"
#include "runtime/format.h"
#include "tools/bench_report.h"
#include "tools/demo.h"
#include "tools/presets.h"
#include "tools/workload/backend.h"

namespace laneway {
namespace {

struct BenchCommand {
  BenchOptions options{.shape = {.ranks = 8, .tokens = 0, .hidden = 0, .experts = 0, .topk = 0}};
  std::string preset = kPresets[0].name;
  std::string algorithm = "ht";
  std::string layout;
  std::string dtype = "bf16";
  bool fp8 = false;
  bool mxfp8 = false;
  bool json = false;
};

constexpr int kLargest = 1 << 20;

void declareShape(CLI::App& app, BenchCommand& command) {
  Shape& shape = command.options.shape;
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
  app.add_option("--ranks", shape.ranks, "Threads, dealt over the visible GPUs")
      ->check(CLI::Range(1, kMaxRanks))
      ->capture_default_str();
  app.add_option("--tokens", command.options.tokens, "Tokens a rank: 4096 for ht, 128 for ll, 64 on the emulator")
      ->check(CLI::Range(1, kMaxTokens));
  app.add_option("--max-tokens", shape.tokens, "Tokens that the group is sized for, if more")
      ->check(CLI::Range(1, kMaxTokens));
  app.add_option("--sms", command.options.sms, "SMs a rank; NCCL_EP_COMM_SMS beats it")->check(CLI::Range(1, kLargest));
}

void declareCalls(CLI::App& app, BenchCommand& command) {
  constexpr int kMostCalls = 100;  // more would fill the driver's launch queue while the stream is held
  Shape& shape = command.options.shape;
  app.add_option("--algorithm", command.algorithm, "High throughput or low latency")
      ->check(CLI::IsMember({"ht", "ll"}))
      ->capture_default_str();
  app.add_option("--layout", command.layout, "How received rows lie: flat for ht and rank-major for ll, unless given")
      ->check(CLI::IsMember({"flat", "rank-major", "expert-major"}));
  app.add_flag("--send-only", command.options.sendOnly, "ll: split each call in two with ncclEpComplete");
  app.add_flag("--masks", command.options.masks, "ll: enable masks");
  app.add_flag("--window", command.options.window, "Receive into a window; ht: also combine from one");
  app.add_flag("--mxfp8", command.mxfp8, "Quantize to MXFP8 in dispatch")
      ->excludes(app.add_flag("--fp8", command.fp8, "Quantize to FP8 in blocks of 128 in dispatch"));
  app.add_flag("--backward", shape.backward, "ht: the backward pass of both calls");
  app.add_flag("--weighted", shape.weighted,
               "ht: apply weights in combine; with --backward, dispatch makes its gradients");
  app.add_flag("--mxfp8-combine", shape.mxCombine, "ht: quantize in combine");
  app.add_flag("--eager", shape.eager, "ht: size the outputs to the routing, in a group without a capacity");
  app.add_flag("--nvfp4", shape.fp4Combine, "ll: quantize in combine");
  app.add_option("--alignment", shape.alignment, "Pads each expert-major zone to a multiple of this")
      ->check(CLI::Range(1, 1 << 16));
  app.add_option("--dtype", command.dtype, "Of the tokens")
      ->check(CLI::IsMember({"bf16", "fp16", "fp32"}))
      ->capture_default_str();
  app.add_option("--rounds", command.options.rounds, "Timed rounds")
      ->check(CLI::Range(1, kLargest))
      ->capture_default_str();
  app.add_option("--calls", command.options.calls, "Calls in a round, one behind the other")
      ->check(CLI::Range(1, kMostCalls))
      ->capture_default_str();
  app.add_flag("--graph", command.options.graph, "Replay the calls from a CUDA graph");
  app.add_option("--seed", command.options.seed, "Of the routing and the data")->capture_default_str();
  app.add_flag("--json", command.json, "Print JSON in place of a table");
}

void checkModes(const BenchOptions& options) {
  const Shape& shape = options.shape;
  require(shape.lowLatency || !(options.sendOnly || options.masks || shape.fp4Combine),
          "--send-only, --masks and --nvfp4 need --algorithm ll.");
  require(!shape.lowLatency || !(shape.backward || shape.weighted || shape.mxCombine || shape.eager),
          "--backward, --weighted, --mxfp8-combine and --eager need --algorithm ht.");
  require(!shape.weighted || !shape.backward || (shape.expertMajor && !shape.quantizes()),
          "--weighted with --backward needs --layout expert-major, and takes neither --fp8 nor --mxfp8.");
  require(!shape.eager || !options.graph, "--eager cannot run in a --graph.");
}

// Refuses a shape before memory is spent on its data.
void checkShape(const Shape& shape) {
  require(shape.topk <= shape.experts, "--topk is {}, but there are only {} experts.", shape.topk, shape.experts);
  require((shape.expertMajor && !shape.lowLatency) || shape.alignment == 1,
          "--alignment needs --algorithm ht and --layout expert-major.");
  const Device device(0);
  Settings settings;
  resolveGroupConfig(groupConfigFor(shape), {shape.ranks}, device.limits(), settings);
  const int visits = shape.expertMajor ? shape.topk : std::min(shape.topk, shape.ranks);
  const double rowsPerToken = 2 + 2.0 * (shape.lowLatency ? shape.rowCapacity() / shape.tokens + visits : visits);
  const int sharers = onEmulator() ? shape.ranks : ranksPerDevice(shape.ranks);
  const double bytes = rowsPerToken * shape.tokens * static_cast<double>(shape.rowBytes()) * sharers;
  require(bytes <= static_cast<double>(freeDeviceBytes()),
          "the tensors may need {:.1f} GB on one device, which has {:.1f} GB free. Use fewer tokens or ranks.",
          bytes / 1e9, static_cast<double>(freeDeviceBytes()) / 1e9);
}

void bench(BenchCommand command) {
  Shape& shape = command.options.shape;
  const Preset& preset = *std::ranges::find(kPresets, command.preset, &Preset::name);
  if (shape.hidden == 0) shape.hidden = preset.hidden;
  if (shape.experts == 0) shape.experts = preset.experts;
  if (shape.topk == 0) shape.topk = preset.topk;
  BenchOptions& options = command.options;
  shape.lowLatency = command.algorithm == "ll";
  shape.expertMajor = command.layout == "expert-major";
  if (command.fp8 || command.mxfp8) shape.quantization = command.fp8 ? LANEWAY_QUANT_FP8_BLOCK128 : LANEWAY_QUANT_MXFP8;
  require(command.layout != (shape.lowLatency ? "flat" : "rank-major"), "--algorithm {} has no {} layout.",
          command.algorithm, command.layout);
  checkModes(options);
  const int usualTokens = shape.lowLatency ? 128 : 4096;
  if (options.tokens == 0) options.tokens = onEmulator() ? 64 : usualTokens;
  shape.tokens = std::max(shape.tokens, options.tokens);
  // The library's default for low latency is a whole GPU.
  const int roommates = ranksPerDevice(shape.ranks);
  if (shape.lowLatency && options.sms == 0 && (roommates > 1 || onEmulator())) {
    options.sms = onEmulator() ? 16 : std::max(Device(0).limits().sms / roommates, 1);
  }
  shape.dtype =
      std::map<std::string, ncclDataType_t>{{"bf16", ncclBfloat16}, {"fp16", ncclFloat16}, {"fp32", ncclFloat32}}.at(
          command.dtype);
  checkShape(shape);
  const BenchResult result = runBench(command.options);
  printTo(stdout, "{}", command.json ? asJson(result) : asTable(result));
}

int run(int count, char** words) {
  CLI::App app("Moves mixture-of-experts tokens between GPUs.", "laneway");
  app.require_subcommand(1);
  bool emulate = false;
  BenchCommand benchCommand;
  CLI::App* benchApp = app.add_subcommand("bench", "Verify dispatch and combine for one shape, then time them");
  declareShape(*benchApp, benchCommand);
  declareCalls(*benchApp, benchCommand);
  benchApp->add_flag("--emulate", emulate, "Run on the CPU, and print the traffic on each link in place of times");
  CLI::App* demoApp = app.add_subcommand("demo", "Run one MoE layer on 4 ranks, on the GPU if there is one");
  demoApp->add_flag("--emulate", emulate, "Run on the CPU even if there is a GPU");
  CLI11_PARSE(app, count, words);

  prepareLocalRanks();
  if (emulate || (demoApp->parsed() && !hasGpu())) useEmulator();
  if (demoApp->parsed()) {
    runDemo();
    return EXIT_SUCCESS;
  }
  try {
    driver();
  } catch (const Error& error) {
    fail(error.code(), "{} Without a GPU, add --emulate.", error.what());
  }
  bench(benchCommand);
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
