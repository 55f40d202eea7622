#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/tools/command.h"

namespace laneway {
namespace {

std::string benchAgainstSecondLibrary(std::string_view more) {
  return formatted("bench --json --ranks 4 --sms 2 --hidden 1032 --experts 8 --topk 3 --against {} {}",
                   (topFolder() / "tests/libfaulty_library.so").string(), more);
}

// Each is checked by the command, which fails at the first wrong row.
std::vector<nlohmann::json> resultsInEveryLayout(std::string_view where) {
  const char* layout = GENERATE("--window", "--layout expert-major --alignment 4 --dtype fp32",
                                "--algorithm ll --dtype fp16", "--algorithm ll --layout expert-major");
  INFO(layout);
  auto results = resultsOf(
      laneway(benchAgainstSecondLibrary(formatted("--baselines --tokens 1,19 --skew 2 {} {}", layout, where))));
  REQUIRE(results.size() == 2);
  for (const auto& result : results) {
    for (const char* key : {"against", "all_to_all", "one_sided", "floor"})
      CHECK(result["baselines"][key]["verified"] == true);
  }
  return results;
}

}  // namespace

TEST_CASE("every baseline moves the reference's rows in every layout") {
  CHECK(resultsInEveryLayout("--emulate")[0]["baselines"]["floor"].count("dispatch") == 0);
}

TEST_CASE("every baseline has times on a GPU", "[gpu]") {
  if (!hasGpu()) return skip("there is no GPU");
  const auto results = resultsInEveryLayout("--rounds 2 --calls 2");
  for (const auto& baseline : results[1]["baselines"]) CHECK(baseline["combine"]["median_us"] > 0);
}

TEST_CASE("a library that waits for its stream is timed too, and marked", "[gpu]") {
  if (!hasGpu()) return skip("there is no GPU");
  const auto result =
      resultsOf(laneway(benchAgainstSecondLibrary("--tokens 19 --rounds 2 --calls 2"), {"LANEWAY_TEST_FAULT=blocks"}))
          .at(0);
  CHECK(result["baselines"]["against"]["combine"]["blocks_host"] == true);
  CHECK(result["baselines"]["against"]["combine"]["median_us"] > 0);
}

TEST_CASE("another library's wrong results fail the benchmark, which names it") {
  for (const auto& [fault, words] : {std::pair("skips-dispatch", "is no token that belongs there"),
                                     {"global-ids", "has wrong ids or weights"},
                                     {"skips-combine", "of combined token 0"}}) {
    const Finished bench =
        laneway(benchAgainstSecondLibrary("--emulate --tokens 9"), {formatted("LANEWAY_TEST_FAULT={}", fault)});
    CHECK(bench.status == 1);
    CHECK_THAT(bench.output, contains("libnccl_ep 9.8.7: ") && contains(words));
  }
}

TEST_CASE("a baseline that cannot run a case is left out, and the others run") {
  const auto baselines = resultsOf(laneway(benchAgainstSecondLibrary("--emulate --tokens 9 --team-size 2 --baselines"),
                                           {"LANEWAY_TEST_FAULT=refuses"}))
                             .at(0)["baselines"];
  CHECK(baselines["against"]["refusal"] == "its ncclEpInitHandle returned 5");
  CHECK(baselines["one_sided"]["verified"] == false);
  CHECK(baselines["all_to_all"]["verified"] == true);
}

TEST_CASE("baselines follow a table, but for a library that has none") {
  const auto result = resultsOf(laneway(benchAgainstSecondLibrary(
                                    "--emulate --tokens 19 --skew 2 --baselines --replicas 1 --layout expert-major")))
                          .at(0);
  CHECK(result["imbalance"] < result["imbalance_before"]);
  CHECK(result["baselines"]["against"]["refusal"] == "nccl_ep.h has no call for a placement table");
  for (const char* key : {"all_to_all", "one_sided", "floor"}) CHECK(result["baselines"][key]["verified"] == true);
}

TEST_CASE("the all-to-alls run on their own over a range of sizes") {
  const auto results =
      resultsOf(laneway("bench --emulate --json --ranks 3 --sms 2 --one-sided --all-to-all --bytes 16,8K..20K"));
  std::vector<int> sizes;
  for (const auto& result : results) {
    sizes.push_back(result["bytes"]);
    CHECK(result["baselines"]["one_sided"]["verified"] == true);
    CHECK(result["baselines"]["all_to_all"]["verified"] == true);
  }
  CHECK(sizes == std::vector{16, 8192, 16384, 20480});
}

}  // namespace laneway
