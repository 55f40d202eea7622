// The test program. With --serve-ranks it is one process of a cluster instead.
#define CATCH_CONFIG_RUNNER

#include <cstdlib>
#include <map>
#include <optional>

#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/harness/server.h"
#include "tests/scenario_tests.h"

namespace laneway {
namespace {

struct Tally {
  int passed = 0;
  int failed = 0;
  std::map<std::string, int> skipped;
  std::optional<std::string> skipping;
};

Tally& tally() {
  static Tally counts;
  return counts;
}

struct Counter : TestListener {
  using TestListener::TestListener;
  void testCaseEnded(const Catch::TestCaseStats& stats) override {
    const auto reason = std::exchange(tally().skipping, std::nullopt);
    if (stats.totals.assertions.failed != 0) {
      ++tally().failed;
    } else {
      ++(reason ? tally().skipped[*reason] : tally().passed);
    }
  }
};

// The tests set these themselves.
void resetVariables() {
  for (const char* name : {"NCCL_EP_COMM_SMS", "NCCL_EP_DISPATCH_SMS", "NCCL_EP_COMBINE_SMS",
                           "NCCL_EP_DISPATCH_BWD_SMS", "NCCL_EP_COMBINE_BWD_SMS", "NCCL_EP_TIMEOUT_MS",
                           "LANEWAY_LINK_GBPS", "LANEWAY_PACE_GBPS", "LANEWAY_PACE_LATENCY_US"}) {
    unsetenv(name);
  }
  setenv("LANEWAY_CLIP", "0", /*overwrite=*/1);
  setenv("TSAN_OPTIONS", "halt_on_error=1", /*overwrite=*/0);
  setenv("UBSAN_OPTIONS", "halt_on_error=1:print_stacktrace=1", /*overwrite=*/0);
}

int run(int count, char** words) {
  if (count > 1 && words[1] == std::string_view(kServeFlag)) return serveRanks({words + 2, words + count});
  resetVariables();
  addScenarioTests();
  const int status = Catch::Session().run(count, words);
  const Tally& counts = tally();
  for (const auto& [reason, tests] : counts.skipped) printTo(stdout, "{} skipped: {}\n", tests, reason);
  printTo(stdout, "{} passed, {} failed\n", counts.passed, counts.failed);
  return status == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace

void skip(const std::string& reason) { tally().skipping = reason; }

}  // namespace laneway

using laneway::Counter;
CATCH_REGISTER_LISTENER(Counter)

int main(int count, char** words) {
  try {
    return laneway::run(count, words);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "laneway_tests: %s\n", error.what());
    return EXIT_FAILURE;
  }
}
