#include <cstdlib>
#include <nlohmann/json.hpp>

#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/tools/command.h"

namespace laneway {
namespace {

nlohmann::json resultOf(const std::string& arguments, std::vector<std::string> variables = {}) {
  const Finished command = laneway(arguments + " --json", std::move(variables));
  INFO(arguments << ": " << command.output);
  REQUIRE(command.status == 0);
  return nlohmann::json::parse(command.output);
}

double meanOf(const nlohmann::json& links, std::initializer_list<const char*> keys, double ranks) {
  double total = 0;
  for (const auto& link : links) {
    for (const char* key : keys) total += link[key].get<double>();
  }
  return total / ranks;
}

// With `lean`, the network may carry 3% more than the rows.
void checkAgainstEmulator(const std::string& options, bool lean, bool efa = false) {
  INFO(options);
  const nlohmann::json plan = resultOf(formatted("plan --gin {} {}", efa ? "efa" : "gdaki", options));
  const nlohmann::json run =
      resultOf("bench --emulate --link 370 " + options, {efa ? "NCCL_GIN_TYPE=5" : "NCCL_GIN_TYPE=3"});
  CHECK(plan["buffer_bytes"] == run["buffer_bytes"]);
  for (const char* key : {"team_size", "imbalance", "rank_rows", "rank_rows_before"})
    CHECK(plan.at(key) == run.at(key));
  double network = 0;
  double rows = 0;
  for (const char* operation : {"route", "dispatch", "combine"}) {
    INFO(operation);
    REQUIRE(plan.contains(operation) == run.contains(operation));
    if (!plan.contains(operation)) continue;
    const nlohmann::json& links = run[operation]["links"];
    CHECK(std::abs(meanOf(links, {"loaded_bytes", "stored_bytes"}, run["ranks"]) -
                   plan[operation]["nvlink_bytes"].get<double>()) < 1e-3);
    CHECK(std::abs(meanOf(links, {"put_bytes"}, run["ranks"]) - plan[operation]["network_bytes"].get<double>()) < 1e-3);
    for (const char* key : {"messages", "atomics"}) {
      INFO(key);
      CHECK(std::abs(meanOf(links, {key}, run["ranks"]) - plan[operation][formatted("network_{}", key)].get<double>()) <
            1e-3);
    }
    CHECK(meanOf(links, {"polls"}, run["ranks"]) == 0);
    // Each message counts as a word too.
    network += meanOf(links, {"put_bytes"}, run["ranks"]) + 8 * meanOf(links, {"messages"}, run["ranks"]);
    rows += plan[operation]["network_row_bytes"].get<double>();
  }
  if (lean) CHECK(network <= 1.03 * rows);
}

}  // namespace

TEST_CASE("the plan has the emulator's bytes, messages and buffers, and the network carries little but rows") {
  std::vector<std::string> clusters{"--ranks 4 --team-size 2"};
  if (std::getenv("LANEWAY_FULL_TESTS") != nullptr) {
    clusters.insert(clusters.end(), {"--ranks 4 --team-size 4", "--ranks 8 --team-size 2", "--ranks 64 --team-size 8",
                                     "--ranks 40 --team-size 1 --experts 240"});
  }
  for (const std::string& cluster : clusters) {
    const std::string shape = cluster + " --tokens 16 --sms 3 ";
    checkAgainstEmulator(shape, /*lean=*/true);
    checkAgainstEmulator(shape + "--layout expert-major --fp8", /*lean=*/false);
    checkAgainstEmulator(shape + "--algorithm ll", /*lean=*/true);
    checkAgainstEmulator(shape + "--algorithm ll --layout expert-major --send-only --mxfp8", /*lean=*/false);
    for (const char* algorithm : {"ht", "ll"})
      checkAgainstEmulator(shape + "--algorithm " + algorithm, /*lean=*/true, /*efa=*/true);
  }
}

TEST_CASE("the plan has the emulator's bytes and loads with replicas, on ranks that do not divide the experts") {
  const std::string shape = "--ranks 4 --team-size 2 --tokens 16 --sms 3 --experts 10 --topk 4 --skew 1 --replicas 1 ";
  checkAgainstEmulator(shape + "--layout expert-major", /*lean=*/false);
  if (std::getenv("LANEWAY_FULL_TESTS") == nullptr) return;
  for (const char* mode : {"", "--layout expert-major --sum by-rank", "--algorithm ll",
                           "--algorithm ll --layout expert-major --send-only"})
    checkAgainstEmulator(shape + mode, /*lean=*/false);
}

TEST_CASE("the plan answers for 1024 ranks, and says that it is a model") {
  const Finished plan = laneway("plan --ranks 1024 --experts 16384 --sms 24 --network 100");
  CHECK(plan.status == 0);
  CHECK_THAT(plan.output, contains("1024 ranks in 128 teams of 8") && contains("LSA barrier sessions: 25") &&
                              contains("GIN: 24 contexts") && contains("This is a model") &&
                              contains("100 GB/s of network"));
}

TEST_CASE("at 64 ranks, few rows take an atomic") {
  const nlohmann::json plan = resultOf("plan --ranks 64 --team-size 8");
  CHECK(plan["buffer_bytes"] <= 256 << 20);
  for (const char* operation : {"dispatch", "combine"})
    CHECK(plan[operation]["network_atomics"] < 0.3 * plan[operation]["network_rows"].get<double>());
}

TEST_CASE("128 ranks fit EFA's signals, and more are told what would") {
  const std::string options = "plan --gin efa --team-size 8 --tokens 8 --experts 1024 ";
  for (const char* algorithm : {"ht", "ll"}) {
    const nlohmann::json plan = resultOf(options + "--ranks 128 --algorithm " + algorithm);
    CHECK(plan["gin_contexts"].get<int>() * plan["gin_signals"].get<int>() <= 512);
    checkRefused(options + "--ranks 144 --algorithm " + algorithm, "at most 136 ranks");
    CHECK(resultOf(options + "--ranks 136 --algorithm " + algorithm)["ranks"] == 136);
    CHECK(resultOf(options + "--ranks 256 --algorithm " + algorithm, {"LANEWAY_EFA_SIGNALS=1024"})["ranks"] == 256);
  }
  checkRefused(options + "--ranks 256", "or at most 8 SMs");
  CHECK(resultOf(options + "--ranks 256 --sms 8")["dispatch_sms"] == 8);
}

TEST_CASE("the plan's times are its bytes over the given speeds") {
  const nlohmann::json combine = resultOf("plan --ranks 2 --team-size 1 --experts 2 --topk 2 --network 25")["combine"];
  CHECK(combine["network_bytes"] == 4096 * 7168 * 2);
  CHECK(combine["network_us"] == 4096 * 7168 * 2 / 25.0 / 1000);
  CHECK(combine["nvlink_us"] == 0);
}

TEST_CASE("a combine has tags for at most four tokens an SM") {
  const auto tokenBytes = [](int tokens, int sms) {
    const std::string shape = formatted("--preset llama4-maverick --algorithm ll --tokens {} --sms {}", tokens, sms);
    return resultOf("plan " + shape)["combine"]["nvlink_bytes"].get<double>() / tokens;
  };
  const double plain = 5120 * 2 * 7 / 8.0;
  CHECK(tokenBytes(64, 16) == Approx(1.25 * plain).epsilon(0.03));
  CHECK(tokenBytes(128, 16) == Approx(plain).epsilon(0.03));
  CHECK(tokenBytes(128, 32) == Approx(1.25 * plain).epsilon(0.03));
}

TEST_CASE("the plan keeps a link busy in teams of any size") {
  for (const int ranks : {4, 8, 16, 64}) {
    const auto combine = resultOf(formatted("plan --ranks {0} --team-size {0} --latency 3", ranks))["combine"];
    CHECK(combine["predicted_us"] < 1.2 * combine["nvlink_us"].get<double>());
  }
}

TEST_CASE("the plan refuses what the library would") {
  for (const auto& [options, words] : {std::pair("--ranks 1024 --replicas 24", "leaves room for 23"),
                                       {"--ranks 1025", "--ranks"},
                                       {"--ranks 64 --team-size 7", "does not divide"},
                                       {"--network 0", "--network"},
                                       {"--nvlink nan", "not a number"},
                                       {"--latency -1", "--latency"},
                                       {"--sms 133", "the device has 132 SMs"},
                                       {"--algorithm ll --tokens 65536 --hidden 1048576", "the limit is"}}) {
    checkRefused(formatted("plan {}", options), words);
  }
}

}  // namespace laneway
