#include "tools/case_options.h"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <map>

#include "engine/core/offsets.h"
#include "jit_templates/parameters.h"
#include "runtime/error.h"
#include "tools/presets.h"

namespace laneway {
namespace {

constexpr int kLargest = 1 << 20;
constexpr size_t kMostCases = 10'000;

int numberIn(std::string_view word, const char* option, int largest) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  const std::map<std::string_view, int> shifts{{"", 0}, {"K", 10}, {"k", 10}, {"M", 20}, {"m", 20}};
  const auto shift = shifts.find(word.substr(end - word.data()));
  require(error == std::errc() && shift != shifts.end() && number > 0 && number <= largest >> shift->second,
          "{} has '{}', but takes numbers from 1 to {}, as in 128 or 1,16 or 1..4K.", option, word, largest);
  return static_cast<int>(number << shift->second);
}

void checkCase(const Case& chosen, int teamSize) {
  const Shape& shape = chosen.shape;
  require(shape.lowLatency || !(chosen.sendOnly || chosen.masks), "--send-only and --masks need --algorithm ll.");
  require(!shape.lowLatency || !(shape.backward || shape.weighted || shape.eager),
          "--backward, --weighted and --eager need --algorithm ht.");
  require(!shape.weighted || !shape.backward || (shape.expertMajor && !shape.quantizes()),
          "--weighted with --backward needs --layout expert-major, and a dispatch that does not quantize.");
  require(shape.topk <= shape.experts, "--topk is {}, but there are only {} experts.", shape.topk, shape.experts);
  require((shape.expertMajor && !shape.hasBlocks()) || shape.alignment == 1,
          "--alignment needs --algorithm ht and --layout expert-major, or --layout packed.");
  require((shape.expertMajor && !shape.lowLatency) || chosen.signalRows + chosen.signalColumns == 0,
          "--signal-rows and --signal-columns need --algorithm ht and --layout expert-major.");
  require(shape.expertMajor || shape.sum != LANEWAY_SUM_INVARIANT, "--sum invariant needs --layout expert-major.");
  require(!shape.lowLatency || !shape.expertMajor || shape.sum != LANEWAY_SUM_BY_RANK,
          "--sum by-rank needs --algorithm ht, since low latency's expert-major sum is always invariant.");
  require(shape.skew >= 0 && shape.skew <= 8, "--skew is {}, but takes numbers from 0 to 8.", shape.skew);
  require((!shape.quantizes() && shape.combinedAs == LANEWAY_QUANT_NONE) ||
              (shape.dtype == ncclBfloat16 && shape.hidden % 8 == 0),
          "quantizing needs --dtype bf16, and a hidden size that is a multiple of 8.");
  require(!shape.columnMajorScales || shape.quantizes(), "--column-major-scales needs a dispatch that quantizes.");
  require(teamSize == 0 || shape.ranks % teamSize == 0, "--team-size is {}, which does not divide the {} ranks.",
          teamSize, shape.ranks);
}

// A trace has its own top-k, and as few experts as its ids and the ranks allow unless the user names a model.
void fitToTrace(Case& chosen, const Trace& trace, bool modelGiven) {
  Shape& shape = chosen.shape;
  require(shape.topk == 0 || shape.topk == trace.topk, "--topk is {}, but {} has {} ids for each token.", shape.topk,
          trace.name, trace.topk);
  shape.topk = trace.topk;
  const int named = std::max({trace.experts, trace.topk, chosen.fit ? chosen.fit->experts : 0});
  if (shape.experts == 0 && !modelGiven) shape.experts = roundUp(named, shape.ranks);
  if (chosen.tokens == 0)
    chosen.tokens = static_cast<int>(std::clamp<size_t>(trace.tokens() / shape.ranks, 1, kMaxTokens));
}

// High throughput splits by batch in either layout, which the flat one does only if it is asked to.
void setPlacement(Shape& shape, const CaseOptions& options) {
  shape.tables = options.replicas >= 0;
  shape.spareSlots = std::max(options.replicas, 0);
  if (shape.tables && !shape.lowLatency) shape.split = LANEWAY_SPLIT_BY_BATCH;
  if (!options.sum.empty()) shape.sum = options.sum == "invariant" ? LANEWAY_SUM_INVARIANT : LANEWAY_SUM_BY_RANK;
}

// `chosen` has its own values of the options that take lists.
Case completed(Case chosen, const CaseOptions& options, bool emulated) {
  Shape& shape = chosen.shape;
  const Preset& preset = *std::ranges::find(kPresets, chosen.preset, &Preset::name);
  if (shape.ranks == 0) shape.ranks = kUsualRanks;
  if (chosen.trace) fitToTrace(chosen, *chosen.trace, !options.presets.empty());
  if (shape.hidden == 0) shape.hidden = preset.hidden;
  if (shape.experts == 0) shape.experts = preset.experts;
  if (shape.topk == 0) shape.topk = preset.topk;
  if (shape.hidden != preset.hidden || shape.experts != preset.experts || shape.topk != preset.topk) chosen.preset = "";
  for (const auto& trace : {chosen.trace, chosen.fit}) {
    if (!trace) continue;
    require(trace->experts <= shape.experts, "{} of {} names expert {}, but there are only {}. Raise --experts.",
            trace->largestAt, trace->name, trace->experts - 1, shape.experts);
  }
  shape.lowLatency = options.algorithm == "ll";
  shape.expertMajor = options.layout == "expert-major" || options.layout == "packed";
  shape.packed = options.layout == "packed";
  setPlacement(shape, options);
  shape.packedScales = shape.quantization == LANEWAY_QUANT_FP8_BLOCK128_UE8M0;
  require(options.layout != (shape.lowLatency ? "flat" : "rank-major") && (shape.lowLatency || !shape.packed),
          "--algorithm {} has no {} layout.", options.algorithm, options.layout);
  const int usualTokens = shape.lowLatency ? 128 : 4096;
  if (chosen.tokens == 0) chosen.tokens = emulated ? 64 : usualTokens;
  shape.tokens = std::max(shape.tokens, chosen.tokens);
  for (const ncclDataType_t dtype : {ncclBfloat16, ncclFloat16, ncclFloat32}) {
    if (options.dtype == dtypeName(dtype)) shape.dtype = dtype;
  }
  checkCase(chosen, options.teamSize);
  return chosen;
}

// Replaces each case by one for each value, if there are any.
template <class Value>
void multiply(std::vector<Case>& cases, const std::vector<Value>& values, void (*set)(Case&, Value)) {
  if (values.empty()) return;
  require(cases.size() * values.size() <= kMostCases, "the sweep has more than {} cases. Split it.", kMostCases);
  std::vector<Case> all;
  for (const Case& chosen : cases) {
    for (const Value& value : values) set(all.emplace_back(chosen), value);
  }
  cases = std::move(all);
}

std::vector<std::string> presetNames() {
  std::vector<std::string> names(kPresets.size());
  std::ranges::transform(kPresets, names.begin(), &Preset::name);
  return names;
}

}  // namespace

std::vector<int> numbersIn(const std::vector<std::string>& words, const char* option, int largest) {
  std::vector<int> numbers;
  for (const std::string_view word : words) {
    const size_t dots = word.find("..");
    const int first = numberIn(word.substr(0, dots), option, largest);
    const int last = dots == std::string_view::npos ? first : numberIn(word.substr(dots + 2), option, largest);
    require(first <= last, "{} has the range {}, which must rise.", option, word);
    for (int64_t number = first; number < last; number *= 2) numbers.push_back(static_cast<int>(number));
    numbers.push_back(last);
  }
  return numbers;
}

CLI::Validator between(double least, double most) {
  const auto notNan = [](const std::string& text) {
    return std::isnan(std::strtod(text.c_str(), nullptr)) ? text + " is not a number" : "";
  };
  return CLI::Range(least, most) & CLI::Validator(notNan, "");
}

void addFormatFlags(CLI::App& app, lanewayQuantization_t& chosen, const std::vector<FormatFlag>& flags) {
  std::vector<CLI::Option*> earlier;
  for (const FormatFlag& flag : flags) {
    CLI::Option* added =
        app.add_flag_callback(flag.name, [&chosen, format = flag.format] { chosen = format; }, flag.help);
    for (CLI::Option* other : earlier) added->excludes(other);
    earlier.push_back(added);
  }
}

void CaseOptions::declareIn(CLI::App& app) {
  Shape& shape = chosen.shape;
  std::vector<std::string> names = presetNames();
  names.emplace_back("all");
  app.add_option("--preset", presets, "A model's hidden size, experts and top-k; the first unless given. Takes lists")
      ->delimiter(',')
      ->check(CLI::IsMember(names));
  app.add_option("--hidden", shape.hidden, "Elements in a token, in place of the preset's")
      ->check(CLI::Range(1, kLargest));
  app.add_option("--experts", shape.experts, "Experts, in place of the preset's")->check(CLI::Range(1, kMaxExperts));
  app.add_option("--topk", shape.topk, "Experts for each token, in place of the preset's")
      ->check(CLI::Range(1, kMaxTopk));
  app.add_option("--ranks", shape.ranks, "8, or as many as a launcher starts")->check(CLI::Range(1, kMaxRanks));
  app.add_option("--tokens", tokens, "Tokens a rank: 4096 for ht, 128 for ll, 64 on the emulator. Takes 1,16 and 1..4K")
      ->delimiter(',');
  app.add_option("--max-tokens", shape.tokens, "Tokens that the group is sized for, if more")
      ->check(CLI::Range(1, kMaxTokens));
  app.add_option("--sms", sms, "SMs a rank; NCCL_EP_COMM_SMS beats it. Takes lists and ranges")->delimiter(',');
  app.add_option("--skew", skews, "The n-th most popular expert is drawn with weight 1/n^SKEW; 0 is even. Takes lists")
      ->delimiter(',');
  app.add_option("--algorithm", algorithm, "High throughput or low latency")
      ->check(CLI::IsMember({"ht", "ll"}))
      ->capture_default_str();
  app.add_option("--layout", layout, "How received rows lie: flat for ht and rank-major for ll, unless given")
      ->check(CLI::IsMember({"flat", "rank-major", "expert-major", "packed"}));
  app.add_option("--replicas", replicas, "Place the experts by a table, with this many spare slots a rank for replicas")
      ->check(CLI::Range(0, kMaxSlots));
  app.add_option("--sum", sum, "How an expert-major combine adds: invariant with replicas, else by-rank, unless given")
      ->check(CLI::IsMember({"invariant", "by-rank"}));
  app.add_flag("--send-only", chosen.sendOnly, "ll: split each call in two with ncclEpComplete");
  app.add_flag("--masks", chosen.masks, "ll: enable masks");
  addFormatFlags(app, chosen.shape.quantization,
                 {{"--fp8", LANEWAY_QUANT_FP8_BLOCK128, "Quantize to FP8 in blocks of 128 in dispatch"},
                  {"--ue8m0", LANEWAY_QUANT_FP8_BLOCK128_UE8M0, "The same with UE8M0 scales, four to an int32"},
                  {"--mxfp8", LANEWAY_QUANT_MXFP8, "Quantize to MXFP8 in dispatch"},
                  {"--nvfp4-dispatch", LANEWAY_QUANT_NVFP4, "Quantize to NVFP4 in dispatch"}});
  app.add_option("--dtype", dtype, "Of the tokens")
      ->check(CLI::IsMember({"bf16", "fp16", "fp32"}))
      ->capture_default_str();
  app.add_option("--seed", chosen.seed, "Of the routing and the data")->capture_default_str();
  app.add_flag("--json", json, "Print a line of JSON for each case in place of a table");
}

void CaseOptions::declareTracesIn(CLI::App& app) {
  const CLI::Validator named([](const std::string& path) { return path.empty() ? "the path is empty" : ""; }, "");
  app.add_option("--routing", routing, "A trace of expert ids in place of a seeded routing: CSV, JSON or .npy")
      ->check(named)
      ->excludes("--skew");
  app.add_option("--fit", fit, "Choose the table for this trace, and not for the routing that it is judged on")
      ->check(named)
      ->needs("--replicas")
      ->needs("--routing");
  app.add_option("--id-columns", idColumns, "The traces' columns of ids, by name or by number from 1, as in e0,e1")
      ->delimiter(',')
      ->needs("--routing");
}

void CaseOptions::readTraces(bool quiet) {
  for (const auto& [path, into] : {std::pair(routing, &chosen.trace), {fit, &chosen.fit}}) {
    if (path.empty()) continue;
    const Trace& trace = *(*into = std::make_shared<Trace>(readTrace(path, idColumns)));
    if (quiet) continue;
    printTo(stderr, "Read {} tokens at top-{}, with ids below {}, from {}.\n", trace.tokens(), trace.topk,
            trace.experts,
            trace.columns.empty() ? "all columns" : formatted("the columns {}", fmt::join(trace.columns, ", ")));
  }
}

void CaseOptions::declareMachineIn(CLI::App& app) {
  app.add_option("--team-size", teamSize, "Ranks in an NVLink domain: 8, or the most below that which fit")
      ->check(CLI::Range(1, kMaxRanks));
  app.add_option("--gpu-sms", gpuSms, "SMs that a GPU has")->check(CLI::Range(1, 1024))->capture_default_str();
}

int CaseOptions::modelledTeamSize(int ranks) const {
  int size = teamSize != 0 ? teamSize : kUsualRanks;
  while (ranks % size != 0) --size;
  return size;
}

std::vector<Case> CaseOptions::cases(bool emulated, bool quiet, const std::function<void(Case&)>& adjust) const {
  std::vector<Case> named{chosen};
  named[0].preset = kPresets[0].name;
  multiply<std::string>(named, std::ranges::count(presets, "all") != 0 ? presetNames() : presets,
                        [](Case& one, std::string name) { one.preset = std::move(name); });
  multiply<double>(named, skews, [](Case& one, double skew) { one.shape.skew = skew; });
  multiply<double>(named, links, [](Case& one, double link) { one.link = link; });
  multiply<double>(named, latencies, [](Case& one, double us) { one.pacing.addedLatencyUs = us; });
  multiply<int>(named, numbersIn(sms, "--sms", kLargest), [](Case& one, int count) { one.sms = count; });
  multiply<int>(named, numbersIn(tokens, "--tokens", kMaxTokens), [](Case& one, int count) { one.tokens = count; });
  std::vector<Case> kept;
  std::vector<std::string> notes;
  std::string firstFailure;
  for (const Case& one : named) {
    try {
      Case ready = completed(one, *this, emulated);
      adjust(ready);
      kept.push_back(ready);
    } catch (const Error& error) {
      if (notes.empty()) firstFailure = error.what();
      notes.push_back(formatted("laneway: leaving out {}{}{}: {}\n", one.preset,
                                one.tokens == 0 ? "" : formatted(", {} tokens", one.tokens),
                                one.sms == 0 ? "" : formatted(", {} SMs", one.sms), error.what()));
    }
  }
  require(!kept.empty(), "{}", firstFailure);
  for (const std::string& note : notes) printTo(stderr, "{}", quiet ? "" : note);
  return kept;
}

}  // namespace laneway
