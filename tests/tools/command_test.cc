#include <dlfcn.h>

#include <nlohmann/json.hpp>

#include "emulator/scratch_folder.h"
#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/tools/command.h"

namespace laneway {
namespace {

namespace fs = std::filesystem;

std::string smallBench(const char* more) {
  return std::string("bench --ranks 2 --tokens 20 --hidden 64 --experts 2 --topk 2 ") + more;
}

}  // namespace

TEST_CASE("the demo checks a layer and says where it ran") {
  const Finished demo = laneway("demo --emulate");
  CHECK(demo.status == 0);
  CHECK_THAT(demo.output, contains("on the emulator") && contains("All 256 tokens match"));
}

TEST_CASE("an emulated benchmark gives traffic and no times") {
  const Finished bench = laneway(smallBench("--emulate --json"));
  INFO(bench.output);
  REQUIRE(bench.status == 0);
  const auto result = nlohmann::json::parse(bench.output);
  CHECK(result["format_version"] == 1);
  CHECK(result["emulated"] == true);
  CHECK(result["dispatch"].count("median_us") == 0);
  // Every token goes to both ranks.
  CHECK(result["combine"]["links"][0]["stored_bytes"] == 20 * 64 * 2);
  CHECK_THAT(laneway(smallBench("--emulate")).output, contains("there are no times"));
}

TEST_CASE("the benchmark verifies each mode, and its result names the mode") {
  using Keys = std::vector<const char*>;
  for (const auto& [options, keys] : {std::pair("--window --weighted --fp8", Keys{"window", "weighted", "fp8"}),
                                      {"--backward --mxfp8 --eager", Keys{"backward", "mxfp8", "eager"}},
                                      {"--nvfp4-dispatch --nvfp4", Keys{"nvfp4_dispatch", "nvfp4"}},
                                      {"--algorithm ll --ue8m0 --column-major-scales --mxfp8-combine",
                                       Keys{"ue8m0", "column_major_scales", "mxfp8_combine"}},
                                      {"--backward --weighted --mxfp8-combine --layout expert-major",
                                       Keys{"backward", "weighted", "mxfp8_combine"}}}) {
    const Finished bench = laneway(
        std::string("bench --emulate --json --ranks 2 --tokens 20 --hidden 128 --experts 4 --topk 2 ") + options);
    INFO(options << ": " << bench.output);
    REQUIRE(bench.status == 0);
    const auto result = nlohmann::json::parse(bench.output);
    for (const char* key : keys) CHECK(result[key] == true);
  }
}

TEST_CASE("the benchmark verifies calls with signals, and names their granularities") {
  const std::string command = "bench --emulate --json --ranks 2 --sms 3 --tokens 8 --hidden 512 --experts 8 ";
  const auto results =
      resultsOf(laneway(command + "--layout expert-major --window --signal-rows 4 --signal-columns 256"));
  REQUIRE(results.size() == 1);
  CHECK(results[0]["verified"] == true);
  CHECK(results[0]["signal_rows"] == 4);
  CHECK(results[0]["signal_columns"] == 256);
  checkRefused(command + "--signal-rows 4", "--layout expert-major");
}

TEST_CASE("a benchmark on a GPU gives times", "[gpu]") {
  if (!hasGpu()) return skip("there is no GPU");
  const Finished bench =
      laneway(smallBench(GENERATE("--json", "--json --graph", "--json --graph --replays 2", "--json --eager")));
  INFO(bench.output);
  REQUIRE(bench.status == 0);
  CHECK(nlohmann::json::parse(bench.output)["dispatch"]["median_us"] > 0);
}

TEST_CASE("a sweep runs every combination that it can, and shows its progress") {
  const Finished sweep = laneway(
      "bench --emulate --json --ranks 2 --preset granite3-1b,mixtral-8x7b,qwen3-30b --topk 9 --tokens 1..3 --skew 0,1");
  std::vector<std::string> cases;
  for (const auto& result : resultsOf(sweep))
    cases.push_back(formatted("{} {} {}", result["hidden"].dump(), result["skew"].dump(), result["tokens"].dump()));
  REQUIRE(cases.size() == 12);
  CHECK(cases[5] == "1024 1.0 3");
  CHECK(cases[7] == "2048 0.0 2");
  CHECK_THAT(sweep.output, contains("[12/12] 3 tokens") && contains("leaving out mixtral-8x7b, 1 tokens: --topk"));
  CHECK_THAT(laneway(smallBench("--emulate --sms 1,16")).output,
             contains("64, 2 of 2           0   16      20  Laneway"));
}

TEST_CASE("a bad variable gives one warning, however many ranks read it") {
  const Finished bench = laneway(smallBench("--emulate"), {"NCCL_EP_COMM_SMS=lots"});
  CHECK(bench.status == 0);
  CHECK_THAT(bench.output, contains("NCCL_EP_COMM_SMS='lots'") && contains("Using 16"));
  CHECK(bench.output.find("warning") == bench.output.rfind("warning"));
}

TEST_CASE("bad options are refused with their cause") {
  for (const auto& [options, words] : {std::pair("--replicas 24000", "spare_slots is 24000"),
                                       {"--sum invariant", "needs --layout expert-major"},
                                       {"--algorithm ll --layout expert-major --sum by-rank", "always invariant"},
                                       {"--routing a.csv --fit b.csv", "--fit requires --replicas"},
                                       {"--hidden 7", "multiple of 16"},
                                       {"--preset unknown", "--preset"},
                                       {"--tokens 0", "--tokens"},
                                       {"--tokens 8..2", "must rise"},
                                       {"--sms 1,x", "--sms has 'x'"},
                                       {"--skew nan", "--skew"},
                                       {"--floor --weighted", "plain rows"},
                                       {"--against none.so", "--against takes the path"},
                                       {"--routing none.csv", "cannot read none.csv"},
                                       {"--bytes 1K", "needs --one-sided or --all-to-all"},
                                       {"--bytes 24 --one-sided", "multiples of 16"},
                                       {"--experts 8 --topk 9", "only 8 experts"},
                                       {"--algorithm ll --backward", "need --algorithm ht"},
                                       {"--weighted --backward", "needs --layout expert-major"},
                                       {"--team-size 3", "does not divide the 8 ranks"},
                                       {"--fp8 --hidden 2884", "a multiple of 8"},
                                       {"--root 127.0.0.1", "needs a launcher"},
                                       {"--eager --graph", "cannot run in a --graph"},
                                       {"--replays 2", "requires --graph"},
                                       {"--tokens 262144 --hidden 1048576", "Use fewer tokens"}}) {
    checkRefused(std::string("bench --emulate ") + options, words);
  }
}

TEST_CASE("whole numbers are decimal, or refused") {
  CHECK(resultsOf(laneway("plan --json --ranks 010 --experts 020 --tokens 0100")).at(0)["ranks"] == 10);
  for (const char* options :
       {"--ranks 0x8", "--seed -1", "--hidden 7,168", "--hidden 7168.5", "--seed 99999999999999999999"}) {
    INFO(options);
    CHECK(laneway(formatted("plan {}", options)).status != 0);
  }
}

TEST_CASE("a command whose output cannot be written fails") {
  for (const std::string& arguments : {smallBench("--emulate --json"), {"plan"}, {"demo --emulate"}, {"--help"}}) {
    const Finished finished = runCommand(
        {"env", "sh", "-c", formatted("exec \"$0\" {} >/dev/full", arguments), topFolder() / "tools/laneway"});
    INFO(arguments);
    CHECK(finished.status == 1);
    CHECK_THAT(finished.output, contains("cannot write the output: No space left"));
  }
}

TEST_CASE("the library runs after it has been moved, and LD_LIBRARY_PATH puts a program on the emulator") {
  const ScratchFolder moved;
  Dl_info library{};
  REQUIRE(dladdr(dlsym(RTLD_DEFAULT, "ncclEpDispatch"), &library) != 0);
  fs::create_directories(moved.path() / "tools");
  fs::copy_file(topFolder() / "tools/laneway", moved.path() / "tools/laneway");
  fs::copy_file(library.dli_fname, moved.path() / "libnccl_ep.so.0");
  fs::copy_file(emulatorFile(), moved.path() / "libcuda.so.1");
  for (const char* name : {"libnccl.so.2", "libnvrtc.so.13"}) fs::create_symlink("libcuda.so.1", moved.path() / name);
  const std::string folder = moved.path();
  const Finished bench = laneway(smallBench("--against ") + folder + "/libnccl_ep.so.0",
                                 {"LD_LIBRARY_PATH=" + folder, "NCCL_EP_JIT_CACHE_DIR=" + folder}, folder);
  CHECK(bench.status == 0);
  CHECK_THAT(bench.output, contains("on the emulator") && contains("Every row was checked"));
  CHECK_THAT(bench.output, contains("libnccl_ep 0.3.1   checked"));
}

}  // namespace laneway
