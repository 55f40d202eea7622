#include "tools/launcher.h"

#include <unistd.h>

#include <future>
#include <nlohmann/json.hpp>

#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/configs.h"
#include "tests/tools/command.h"

namespace laneway {
namespace {

using Variables = std::map<std::string, std::string>;

std::string launchedWith(const Variables& variables, const std::string& root = "") {
  Settings settings = settingsWith(variables);
  const auto launched = launchedAs(settings, root);
  if (!launched) return "threads";
  return formatted("{} of {}, local {}, at {}", launched->rank, launched->ranks, launched->localRank, launched->root);
}

Variables srun(const char* hosts) {
  return {{"SLURM_PROCID", "9"},
          {"SLURM_STEP_NUM_TASKS", "16"},
          {"SLURM_LOCALID", "1"},
          {"SLURM_STEP_TASKS_PER_NODE", "8(x2)"},
          {"SLURM_STEP_NODELIST", hosts}};
}

}  // namespace

TEST_CASE("each launcher gives the rank and where to meet") {
  Variables torchrun{{"RANK", "11"},           {"WORLD_SIZE", "16"},    {"LOCAL_RANK", "3"}, {"LOCAL_WORLD_SIZE", "8"},
                     {"MASTER_ADDR", "first"}, {"MASTER_PORT", "29500"}};
  CHECK(launchedWith(torchrun) == "11 of 16, local 3, at first:29501");
  CHECK(launchedWith(torchrun, "other:7") == "11 of 16, local 3, at other:7");
  CHECK(launchedWith(torchrun, "fd00::1") == "11 of 16, local 3, at [fd00::1]:29501");
  torchrun.merge(srun("second"));
  CHECK(launchedWith(torchrun) == "11 of 16, local 3, at first:29501");

  CHECK(launchedWith(srun("gpu[08-11,15]-ib,other")) == "9 of 16, local 1, at gpu08-ib:29600");
  CHECK(launchedWith(srun("a,b")) == "9 of 16, local 1, at a:29600");
  CHECK(launchedWith({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALRANKID", "1"}, {"MPI_LOCALNRANKS", "2"}}) ==
        "1 of 2, local 1, at 127.0.0.1:29600");

  const Variables mpirun{{"OMPI_COMM_WORLD_RANK", "5"},
                         {"OMPI_COMM_WORLD_SIZE", "8"},
                         {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
                         {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"}};
  CHECK(launchedWith(mpirun, "first") == "5 of 8, local 1, at first:29600");
  CHECK_THROWS_WITH(launchedWith(mpirun), contains("Add --root"));
  CHECK_THROWS_WITH(launchedWith(mpirun, "first:ssh"), contains("the port of --root is 'ssh'"));
}

TEST_CASE("one process, or a batch script, is no launch") {
  CHECK(launchedWith({}) == "threads");
  CHECK(launchedWith({{"SLURM_PROCID", "0"}, {"SLURM_LOCALID", "0"}, {"SLURM_NTASKS", "16"}}) == "threads");
  CHECK(launchedWith({{"RANK", "0"}, {"WORLD_SIZE", "1"}, {"LOCAL_RANK", "0"}}) == "threads");
  CHECK_THROWS_WITH(launchedWith({{"RANK", "2"}, {"WORLD_SIZE", "2"}, {"LOCAL_RANK", "0"}}), contains("RANK is '2'"));
}

TEST_CASE("the benchmark runs as a process for each rank, dealt over two hosts") {
  constexpr int kRanks = 4;
  const std::string options =
      formatted("bench --emulate --json --sms 3 --tokens 20 --hidden 64 --experts 8 --topk 2 --root 127.0.0.1:{}",
                1024 + getpid() % 60000);
  std::vector<std::future<Finished>> processes;
  for (int rank = 0; rank < kRanks; ++rank) {
    const std::vector variables{formatted("RANK={}", rank), formatted("WORLD_SIZE={}", kRanks),
                                formatted("LOCAL_RANK={}", rank / 2), formatted("NCCL_HOSTID={}", rank % 2)};
    processes.push_back(std::async(std::launch::async, [=] { return laneway(options, variables); }));
  }
  for (int rank = 0; rank < kRanks; ++rank) {
    const Finished bench = processes[rank].get();
    INFO(bench.output);
    REQUIRE(bench.status == 0);
    if (rank != 0) {
      CHECK(bench.output.empty());
      continue;
    }
    const auto result = nlohmann::json::parse(bench.output);
    CHECK((result["ranks"] == kRanks && result["team_size"] == 2 && result["reordered"] == true));
    // Rank 3's links came from its process. Its rail leads to rank 2.
    CHECK(result["combine"]["links"].back()["put_bytes"] > 0);
  }
}

}  // namespace laneway
