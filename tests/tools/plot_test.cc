#include <fstream>

#include "emulator/scratch_folder.h"
#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/tools/command.h"

namespace laneway {
namespace {

using Json = nlohmann::json;

std::string script() { return topFolder() / "tests/plot_results.py"; }

// A pack has no script.
bool canPlot() {
  return std::filesystem::exists(script()) && runCommand({"env", "python3", "-c", "import matplotlib"}).status == 0;
}

// The emulator's results, with made-up times where a GPU's have real ones.
std::vector<Json> timedResults(const std::string& options, const std::vector<const char*>& steps) {
  const auto addTimes = [&](Json& score) {
    for (const char* step : steps) score[step]["median_us"] = 50;
  };
  auto results = resultsOf(laneway("bench --emulate --json --ranks 2 " + options));
  for (Json& result : results) {
    result.update({{"emulated", false}, {"ranks_share_gpu", true}, {"graph", false}});
    if (result.contains("name")) addTimes(result);
    for (Json& baseline : result["baselines"]) addTimes(baseline);
  }
  return results;
}

std::vector<Json> sweep() {
  return timedResults("--sms 2 --hidden 64 --experts 2 --topk 2 --tokens 1,20 --skew 0,2 --floor",
                      {"dispatch", "combine"});
}

std::string asLines(const std::vector<Json>& results) {
  std::string lines;
  for (const Json& result : results) lines += result.dump() + "\n";
  return lines;
}

// The SVG's text, or what the script said as it refused.
Finished plot(const std::string& lines) {
  const ScratchFolder folder;
  std::ofstream(folder.path() / "runs.jsonl") << lines;
  const Finished finished = runCommand({"env", "python3", script(), folder.path() / "runs.jsonl"});
  std::ifstream picture(folder.path() / "runs.svg");
  CHECK(picture.is_open() == (finished.status == 0));
  return picture ? Finished{0, {std::istreambuf_iterator(picture), {}}} : finished;
}

}  // namespace

TEST_CASE("a plot has a panel for each case and step, and says that the ranks shared a GPU") {
  if (!canPlot()) return skip("there is no plot script or no matplotlib");
  auto results = sweep();
  for (Json& result : results) result["baselines"]["floor"]["name"] = "$a$ <b>";
  const std::string picture = plot("a line of progress\n" + asLines(results)).output;
  for (const char* words : {"tokens a rank", "skew: 0: dispatch", "skew: 2: combine", "Laneway", "$a$ &lt;b&gt;",
                            "HT flat bf16<", "The ranks shared one GPU"}) {
    CHECK_THAT(picture, contains(words));
  }
  CHECK(plot(asLines(results)).output == picture);
  CHECK_THAT(plot(asLines(timedResults("--sms 2 --one-sided --bytes 1K..4K", {"exchange"}))).output,
             contains("bytes to each rank") && contains(">4K<"));
}

TEST_CASE("a plot of the scale model runs along the latency, and says that it is modelled") {
  if (!canPlot()) return skip("there is no plot script or no matplotlib");
  auto results = timedResults("--scale-model --hidden 64 --nvlink 370 --latency 0,3", {"dispatch", "combine"});
  results.push_back({{"format_version", 1}, {"failure", "a report may end like this"}});
  CHECK_THAT(plot(asLines(results)).output, contains(">added round trip, us<") && contains("at 370 GB/s") &&
                                                contains("the link's floor") && contains("These times are modelled"));
}

TEST_CASE("a plot shows each rank's load before and after a table, with times or without") {
  if (!canPlot()) return skip("there is no plot script or no matplotlib");
  const auto planned = resultsOf(laneway("plan --json --tokens 64 --skew 1,2 --replicas 1"));
  const std::string picture = plot(asLines(planned)).output;
  for (const Json& result : planned) {
    CHECK_THAT(picture, contains(formatted("in order: {:.2f}<", result["imbalance_before"].get<double>())) &&
                            contains(formatted("placed: {:.2f}<", result["imbalance"].get<double>())));
  }
  CHECK_THAT(picture, !contains("microseconds"));
  auto timed = sweep();
  for (const char* key : {"replicas", "rank_rows", "rank_rows_before"}) timed[0][key] = planned[0][key];
  CHECK_THAT(plot(asLines(timed)).output, contains("microseconds") && contains("replicas=1") && contains("placed: "));
}

TEST_CASE("results that cannot be drawn are refused with the reason") {
  if (!canPlot()) return skip("there is no plot script or no matplotlib");
  const auto results = sweep();
  const auto changed = [&](const Json& patch) {
    auto copy = results;
    copy.back().merge_patch(patch);
    return asLines(copy);
  };
  std::vector many(66, results[0]);
  for (size_t at = 0; at < many.size(); ++at) many[at].update({{"tokens", 1 + at % 2}, {"skew", at / 2}});
  for (const auto& [lines, words] : {std::pair(std::string(), "it has no results"),
                                     {asLines(results) + "{\"format_", "line 5 is not whole JSON"},
                                     {changed({{"format_version", 2}}), "later than version 1"},
                                     {changed({{"emulated", true}}), "without times"},
                                     {changed({{"device", "another"}}), "mixes kinds of GPU"},
                                     {changed({{"layout", nullptr}}), "lacks 'layout'"},
                                     {changed({{"dispatch", 5}}), "wrong type"},
                                     {asLines(many), "the limit is 32"}}) {
    const Finished finished = plot(lines);
    CHECK(finished.status == 1);
    CHECK_THAT(finished.output, contains(words) && !contains("Traceback"));
  }
}

}  // namespace laneway
