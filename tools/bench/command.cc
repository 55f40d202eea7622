#include "tools/bench/command.h"

#include <CLI/CLI.hpp>
#include <set>

#include "engine/core/group_config.h"
#include "jit_templates/parameters.h"
#include "runtime/log.h"
#include "tools/baselines/other_library.h"
#include "tools/bench/report.h"
#include "tools/bench/survey.h"
#include "tools/output.h"

namespace laneway {
namespace {

constexpr int kUsualSms = 16;

void requireFreeMemory(double bytes, const char* advice) {
  const auto free = static_cast<double>(freeDeviceBytes());
  require(bytes <= free, "the tensors may need {:.1f} GB on one device, which has {:.1f} GB free. {}", bytes / 1e9,
          free / 1e9, advice);
}

// For one rank, under an even routing.
double tensorBytes(const Shape& shape, const Baselines& baselines) {
  const int visits = shape.expertMajor ? shape.topk : std::min(shape.topk, shape.ranks);
  const double received = shape.lowLatency ? shape.rowCapacity() / shape.tokens + visits : visits;
  const bool permutesTwice = shape.expertMajor && (baselines.allToAll || baselines.oneSided);
  return (2 + std::max(2 * received, permutesTwice ? 3.0 * visits : 0)) * shape.tokens *
         static_cast<double>(shape.rowBytes());
}

// Rank 0 says on stderr what comes next, and prints each result as it ends, so that a sweep cut short keeps them.
class Printer {
 public:
  Printer(const Rank& rank, const Machine& machine, const Rounds& rounds, bool json, size_t count)
      : prints_(rank.index() == 0), machine_(machine), rounds_(rounds), json_(json), count_(count) {}

  void announce(const std::string& next) const {
    if (prints_ && count_ > 1) printTo(stderr, "[{}/{}] {}\n", done_ + 1, count_, next);
  }

  template <class Result>
  void print(const Result& result) {
    if (prints_) printTo(stdout, "{}", textOf(result));
    flushOutput();
    ++done_;
  }

 private:
  template <class Result>
  std::string textOf(const Result& result) const {
    if (json_) return asJson(machine_, result, rounds_);
    if constexpr (std::is_same_v<Result, BenchResult>) {
      if (count_ == 1) return asTable(machine_, result, rounds_);
    }
    return (done_ == 0 ? sweepHeading(machine_, result, rounds_) : "") + sweepLines(machine_, result);
  }

  bool prints_;
  const Machine& machine_;
  const Rounds& rounds_;
  bool json_;
  size_t count_;
  size_t done_ = 0;
};

}  // namespace

BenchCommand::BenchCommand(CLI::App& app) {
  app.footer("The ranks are threads, dealt over the visible GPUs. Under torchrun, mpirun or srun each process is one.");
  cases_.declareIn(app);
  cases_.declareTracesIn(app);
  declareModes(app);
  declareBaselines(app);
  declareLinks(app);
  app.add_option("--root", root_, "Under a launcher: HOST or HOST:PORT of rank 0, if it does not say");
  app.add_flag("--emulate", emulate_, "Run on the CPU, and print the traffic on each link in place of times");
  CLI::Option* report =
      app.add_option("--report", report_, "Check and time a fixed set of cases, into a file that you can send us");
  for (CLI::Option* option : app.get_options()) {
    const std::set<std::string> allowed{"--help", "--report", "--ranks", "--team-size", "--root", "--emulate"};
    if (!allowed.contains(option->get_name())) report->excludes(option);
  }
}

void BenchCommand::declareLinks(CLI::App& app) {
  // A link must stay within the library's limits when the scale model divides it.
  const CLI::Validator speeds = between(1, kFastestLink);
  app.add_option("--link", cases_.links, "GB/s that the rings are sized for, as LANEWAY_LINK_GBPS. Takes lists")
      ->delimiter(',')
      ->check(speeds);
  CLI::Option* model =
      app.add_flag("--scale-model", cases_.chosen.scaleModel,
                   "Model a node on one GPU: run an eighth of each rank, and give the time of the whole")
          ->excludes("--team-size", "--bytes", "--all-to-all", "--one-sided", "--baselines");
  app.add_flag("--whole", cases_.chosen.whole, "ll: the model runs all of each rank, which suits a few tokens")
      ->needs(model);
  app.add_option("--late", cases_.chosen.lateUs, "ll: the first rank comes this many us late to each timed layer")
      ->check(between(0, kLongestLatencyUs));
  // Another library cannot be paced.
  app.add_option("--nvlink", cases_.chosen.pacing.gbPerS, "Pace the model's link to this many GB/s each way")
      ->check(speeds)
      ->needs(model)
      ->excludes("--against");
  app.add_option("--latency", cases_.latencies, "Add this many us to the round trip of the model's link. Takes lists")
      ->delimiter(',')
      ->check(between(0, kLongestLatencyUs))
      ->needs(model)
      ->excludes("--against");
}

void BenchCommand::declareModes(CLI::App& app) {
  constexpr int kMostRounds = 1 << 20;
  constexpr int kMostCalls = 100;  // more would fill the driver's launch queue while the stream is held
  constexpr int kMostReplays = 20;
  Shape& shape = cases_.chosen.shape;
  Rounds& rounds = options_.rounds;
  app.add_option("--team-size", cases_.teamSize, "Splits the LSA teams, as NCCL_LSA_TEAM_SIZE does")
      ->check(CLI::Range(1, kMaxRanks));
  app.add_flag("--window", cases_.chosen.window,
               "Receive into a window; ht: also combine from one, and with a signal dispatch from one");
  app.add_option("--signal-rows", cases_.chosen.signalRows, "ht: dispatch flags each tile of this many rows")
      ->check(CLI::Range(1, 1 << 15));
  app.add_option("--signal-columns", cases_.chosen.signalColumns,
                 "ht: combine takes blocks of this many columns, all ready at once")
      ->check(CLI::Range(1, 1 << 20));
  app.add_flag("--backward", shape.backward, "ht: the backward pass of both calls");
  app.add_flag("--weighted", shape.weighted,
               "ht: apply weights in combine; with --backward, dispatch makes its gradients");
  app.add_flag("--eager", shape.eager, "ht: size the outputs to the routing, in a group without a capacity");
  addFormatFlags(app, shape.combinedAs,
                 {{"--mxfp8-combine", LANEWAY_QUANT_MXFP8, "Quantize to MXFP8 in combine"},
                  {"--nvfp4", LANEWAY_QUANT_NVFP4, "Quantize to NVFP4 in combine"}});
  app.add_flag("--column-major-scales", shape.columnMajorScales, "Receive a dispatch's scales transposed");
  app.add_option("--alignment", shape.alignment, "Pads each expert-major zone to a multiple of this")
      ->check(CLI::Range(1, 1 << 16));
  app.add_option("--rounds", rounds.count, "Timed rounds")->check(CLI::Range(1, kMostRounds))->capture_default_str();
  app.add_option("--calls", rounds.calls, "Calls in a round, one behind the other")
      ->check(CLI::Range(1, kMostCalls))
      ->capture_default_str();
  CLI::Option* graph = app.add_flag("--graph", rounds.graph, "Replay the calls from a CUDA graph");
  app.add_option("--replays", rounds.replays, "Replays in a round, over which the timer's own cost spreads")
      ->check(CLI::Range(1, kMostReplays))
      ->needs(graph);
}

void BenchCommand::declareBaselines(CLI::App& app) {
  Baselines& baselines = options_.baselines;
  app.add_option("--against", baselines.against, "Also time the libnccl_ep.so at this path")
      ->excludes("--signal-rows", "--signal-columns");
  app.add_flag("--fused-counters", baselines.countersInDispatch,
               "ht: give that library the counters in dispatch, not in Update")
      ->needs("--against");
  app.add_flag("--all-to-all", baselines.allToAll, "Also time permute, NCCL's all-to-all and unpermute");
  app.add_flag("--one-sided", baselines.oneSided, "Also time the same with puts into windows in place of NCCL's");
  app.add_flag("--floor", baselines.floor, "Also time a plain copy of the bytes that must move, on the same SMs");
  app.add_flag_callback(
      "--baselines", [&] { baselines.allToAll = baselines.oneSided = baselines.floor = true; }, "All three of those");
  app.add_option("--bytes", sizes_,
                 "Time only --one-sided or --all-to-all, with this much for each rank. Takes 1K..16M")
      ->delimiter(',')
      ->excludes("--against", "--floor", "--routing", "--tokens", "--preset", "--skew", "--replicas", "--sum");
}

void BenchCommand::run() {
  prepareMachine();
  cases_.readTraces(/*quiet=*/!hasRankZero());
  const Device device(0);
  if (!report_.empty()) return runSurvey();
  sizes_.empty() ? runCases() : runSizes();
}

void BenchCommand::prepareMachine() {
  Settings settings;
  launched_ = launchedAs(settings, root_);
  int& ranks = cases_.chosen.shape.ranks;
  if (launched_) {
    require(ranks == 0 || ranks == launched_->ranks, "--ranks is {}, but the launcher has started {}.", ranks,
            launched_->ranks);
    ranks = launched_->ranks;
    setenv("NCCL_COMM_ID", launched_->root.c_str(), /*overwrite=*/1);
  }
  if (ranks == 0) ranks = kUsualRanks;
  cases_.chosen.link = givenLink(settings).value_or(0);
  for (const std::string& warning : settings.warnings()) logWarningOnce(warning);
  // Each case sets these again, which is safe beside NCCL's threads only if they exist by then.
  Case{}.exportLink();
  if (cases_.teamSize != 0) setenv("NCCL_LSA_TEAM_SIZE", std::to_string(cases_.teamSize).c_str(), /*overwrite=*/1);
  const bool nccl = options_.baselines.allToAll;
  prepareRanks(!launched_ || launched_->oneMachine(), /*fewCtas=*/!nccl);
  if (emulate_) useEmulator();
  try {
    driver();
  } catch (const Error& error) {
    fail(error.code(), "{} Without a GPU, add --emulate.", error.what());
  }
  require(
      !cases_.chosen.scaleModel || (!launched_ && (onEmulator() || deviceCount() == 1)),
      "--scale-model runs in one process on one GPU. Start it without a launcher, and with CUDA_VISIBLE_DEVICES=0.");
  // NCCL's kernels spin too, so ranks that share a GPU each get their share of it and no more.
  if (nccl && roommates() > 1) setenv("NCCL_MAX_CTAS", std::to_string(smsPerRank()).c_str(), /*overwrite=*/0);
}

int BenchCommand::roommates() const { return launched_ ? 1 : ranksPerDevice(cases_.chosen.shape.ranks); }

// Teams on one GPU leave SMs to the plugin that connects them.
int BenchCommand::smsPerRank() const {
  return std::max((Device(0).limits().sms - (cases_.teamSize != 0 ? 4 : 0)) / roommates(), 1);
}

void BenchCommand::adjust(Case& chosen) const {
  const Shape& shape = chosen.shape;
  require(!shape.eager || !options_.rounds.graph, "--eager cannot run in a --graph.");
  const bool quantizes = shape.quantizes() || shape.combinedAs != LANEWAY_QUANT_NONE;
  require(
      !options_.baselines.any() || !(shape.backward || shape.weighted || shape.eager || quantizes),
      "the baselines move plain rows forward, so they take neither --backward, --weighted, --eager nor quantization.");
  require(!options_.baselines.any() || !shape.packed, "the baselines have no packed layout.");
  require(shape.lowLatency || (!chosen.whole && chosen.lateUs == 0), "--whole and --late need --algorithm ll.");
  require(!options_.baselines.any() || shape.rowBytes() % kVectorBytes == 0,
          "the baselines need rows of a multiple of {} bytes. Change --hidden.", kVectorBytes);
  // The library's default for low latency is a whole GPU.
  if (shape.lowLatency && chosen.sms == 0 && (roommates() > 1 || onEmulator()))
    chosen.sms = (onEmulator() ? kUsualSms : smsPerRank()) * (chosen.scaleModel && !chosen.whole ? kModelScale : 1);
  Settings settings;
  const Case part = runnable(chosen, Device(0).limits());
  const GroupConfig config = part.resolve({shape.ranks}, Device(0).limits(), settings);
  require(onEmulator() || config.sms.largest() <= smsPerRank(),
          "{} ranks share a GPU, so each can have only {} SMs. Lower --sms.", roommates(), smsPerRank());
  requireFreeMemory(tensorBytes(part.shape, options_.baselines) * (onEmulator() ? shape.ranks : roommates()),
                    "Use fewer tokens or ranks.");
}

void BenchCommand::onRanks(const std::function<void(Rank&, const Machine&)>& body) const {
  const auto withMachine = [&](Rank& rank) { body(rank, Machine(rank)); };
  const int ranks = cases_.chosen.shape.ranks;
  if (launched_) return runProcessRank(launched_->rank, ranks, launched_->localRank, withMachine);
  runThreadRanks(ranks, withMachine);
}

std::vector<Case> BenchCommand::cases() const {
  return cases_.cases(onEmulator(), /*quiet=*/!hasRankZero(), [&](Case& chosen) { adjust(chosen); });
}

void BenchCommand::runSurvey() {
  std::vector<std::pair<Case, BenchOptions>> all;
  for (const std::string& options : surveyOptions(cases_.chosen.shape.ranks, Device(0).limits().architecture)) {
    CLI::App app;
    BenchCommand part(app);
    app.parse(options);
    part.cases_.chosen.shape.ranks = cases_.chosen.shape.ranks;
    part.cases_.chosen.link = cases_.chosen.link;
    part.cases_.teamSize = cases_.teamSize;
    part.launched_ = launched_;
    try {
      for (const Case& chosen : part.cases()) all.emplace_back(chosen, part.options_);
    } catch (const Error& error) {
      if (hasRankZero()) printTo(stderr, "laneway: leaving out {}: {}\n", options, error.what());
    }
  }
  require(!all.empty(), "no case of the report fits this machine.");
  SurveyFile file(hasRankZero() ? report_ : "", all.size());
  onRanks([&](Rank& rank, const Machine& machine) {
    try {
      for (size_t index = 0; index < all.size(); ++index) {
        const auto& [chosen, options] = all[index];
        if (rank.index() == 0) printTo(stderr, "[{}/{}] {}\n", index + 1, all.size(), chosen.describe());
        const BenchResult result = runCase(rank, machine, chosen, options);
        if (rank.index() == 0) file.add(machine, result, options.rounds);
      }
    } catch (const std::exception& error) {
      file.addFailure(error.what());
      throw;
    }
  });
  if (hasRankZero()) printTo(stdout, "Every row of {} cases was right. The results are in {}.\n", all.size(), report_);
}

void BenchCommand::runCases() {
  const std::vector<Case> all = cases();
  // Loading it now refuses a wrong path before anything runs.
  if (!options_.baselines.against.empty()) OtherLibrary(options_.baselines.against).version();
  onRanks([&](Rank& rank, const Machine& machine) {
    Printer printer(rank, machine, options_.rounds, cases_.json, all.size());
    for (const Case& chosen : all) {
      printer.announce(chosen.describe());
      const BenchResult result = runCase(rank, machine, chosen, options_);
      printer.print(result);
      if (rank.index() == 0) requirePassed(result.selfCheck);
    }
  });
}

void BenchCommand::runSizes() {
  constexpr int kLargestSize = 1 << 30;
  require(options_.baselines.oneSided || options_.baselines.allToAll, "--bytes needs --one-sided or --all-to-all.");
  const int ranks = cases_.chosen.shape.ranks;
  const std::vector<int> sizes = numbersIn(sizes_, "--bytes", kLargestSize);
  for (const int bytes : sizes) {
    require(bytes % kVectorBytes == 0, "--bytes has {}, but takes only multiples of {}.", bytes, kVectorBytes);
    requireFreeMemory(2.0 * bytes * ranks * (onEmulator() ? ranks : roommates()), "Lower --bytes.");
  }
  std::vector<int> smCounts = numbersIn(cases_.sms, "--sms", smsPerRank());
  if (smCounts.empty()) smCounts.push_back(std::min(kUsualSms, smsPerRank()));
  onRanks([&](Rank& rank, const Machine& machine) {
    Printer printer(rank, machine, options_.rounds, cases_.json, smCounts.size() * sizes.size());
    for (const int sms : smCounts) {
      for (const int bytes : sizes) {
        printer.announce(formatted("{} bytes on {} SMs", bytes, sms));
        printer.print(runSize(rank, bytes, sms, options_));
      }
    }
  });
}

}  // namespace laneway
