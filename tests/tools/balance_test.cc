#include <fstream>

#include "emulator/scratch_folder.h"
#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/tools/command.h"

namespace laneway {
namespace {

nlohmann::json planOf(const std::string& options) { return resultsOf(laneway("plan --json " + options)).at(0); }

std::string traceIn(const ScratchFolder& folder, const char* name, const char* lines) {
  std::ofstream(folder.path() / name) << "# laneway routing trace, version 1\n" << lines;
  return folder.path() / name;
}

}  // namespace

TEST_CASE("the plan counts each rank's rows of a trace, in order, by the table and with quotas") {
  const ScratchFolder folder;
  // The first batch has 8 rows: 4, 3, 1 and 0 for the experts. The second has 2 for each.
  const std::string judged =
      traceIn(folder, "judged", "0,1\n0,1\n1,0\n0,0\n2,-1\n-1,-1\n0,2\n1,3\n0,2\n1,3\n-1,-1\n-1,-1\n");
  const std::string options = "--ranks 2 --tokens 3 --routing " + judged;
  const auto plain = planOf(options);
  CHECK(plain["imbalance"] == 1.75);
  CHECK(plain["rank_rows"] == std::vector{7, 1});
  CHECK(plain["over_trace"]["batches"] == 2);
  CHECK(plain["over_trace"]["imbalance"] == (1.75 + 1) / 2);
  CHECK(!plain.contains("replicas"));
  CHECK(planOf(options + " --replicas 0")["rank_rows"] == std::vector{4, 4});

  // This one puts experts 0 and 2 on one rank, and gives 0 and 1 a replica.
  const std::string unseen =
      options + " --replicas 1 --fit " + traceIn(folder, "fit", "0\n0\n0\n0\n0\n1\n1\n1\n1\n3\n");
  const auto placed = planOf(unseen);
  CHECK(placed["fit"] == "fit");
  CHECK(placed["imbalance_before"] == 1.75);
  CHECK(placed["rank_rows_before"] == plain["rank_rows"]);
  CHECK(placed["imbalance_without_quotas"] == 1.25);
  CHECK(placed["imbalance"] == 1);
  CHECK(planOf(unseen + " --algorithm ll")["imbalance"] == 1.25);
  CHECK_THAT(laneway("plan " + unseen).output, contains("over 2 batches") && contains("with quotas           1.000"));

  CHECK(planOf("--ranks 2 --tokens 1 --routing " + traceIn(folder, "late", "-1\n-1\n1\n"))["imbalance"] == 1);
  checkRefused(formatted("plan {} --experts 4 --replicas 1 --fit {}", options, traceIn(folder, "wide", "0,9\n")),
               "of wide names expert 9");
}

TEST_CASE("the plan takes ranks that do not divide the experts") {
  const auto rows = planOf("--ranks 3 --experts 4 --topk 4 --tokens 10")["rank_rows"];
  CHECK(rows == std::vector{60, 30, 30});
  CHECK(planOf("--ranks 3 --experts 4 --topk 4 --tokens 10 --replicas 1")["rank_rows"] == std::vector{40, 40, 40});
}

TEST_CASE("in the plan every row of an invariant sum crosses the link") {
  const std::string options = "--ranks 2 --experts 8 --topk 8 --layout expert-major ";
  const auto plain = planOf(options);
  const auto invariant = planOf(options + "--sum invariant");
  CHECK(plain["sum"] == "by-rank");
  CHECK(invariant["combine"]["nvlink_bytes"] == 4 * plain["combine"]["nvlink_bytes"].get<double>());
  CHECK(invariant["combine"]["predicted_us"] > invariant["combine"]["nvlink_us"]);
  CHECK(invariant["dispatch"]["nvlink_bytes"] == plain["dispatch"]["nvlink_bytes"]);
  CHECK(planOf(options + "--replicas 1")["sum"] == "invariant");
  CHECK(planOf(options + "--replicas 1 --sum by-rank")["sum"] == "by-rank");
}

}  // namespace laneway
