#include <cstdlib>

#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/tools/command.h"

namespace laneway {
namespace {

nlohmann::json emulated(const std::string& options) {
  return resultsOf(laneway("bench --emulate --json " + options)).at(0);
}

double bytesOf(const nlohmann::json& step) {
  double bytes = 0;
  for (const auto& link : step["links"])
    bytes += link["loaded_bytes"].get<double>() + link["stored_bytes"].get<double>();
  return bytes;
}

}  // namespace

TEST_CASE("the scale model runs an eighth of each rank, with or without pacing, and reports the whole") {
  const std::string shape = std::string("--ranks 4 --hidden 512 ") + GENERATE("", "--layout expert-major", "--window");
  const auto eighth = emulated(shape + " --tokens 16 --sms 2 --link 46.25");
  const std::string pacing = GENERATE("", " --nvlink 370 --latency 1.5");
  const auto model = emulated(shape + " --tokens 128 --scale-model" + pacing);
  CHECK(model["verified"] == true);
  CHECK(model["tokens"] == 128);
  CHECK(model["dispatch_sms"] == 16);
  CHECK(model["payload_bytes"] == 8 * eighth["payload_bytes"].get<double>());
  CHECK(model["buffer_bytes"] == eighth["buffer_bytes"]);
  for (const char* step : {"dispatch", "combine"}) CHECK(bytesOf(model[step]) == bytesOf(eighth[step]));
  CHECK(model["scale_model"]["added_latency_us"] == (pacing.empty() ? 0 : 1.5));
  CHECK(model.value("/baselines/link/verified"_json_pointer, false) == !pacing.empty());
}

TEST_CASE("the scale model on a GPU says that its times are modelled", "[gpu]") {
  if (!hasGpu()) return skip("there is no GPU");
  const Finished bench = laneway("bench --scale-model --ranks 2 --tokens 64 --hidden 64 --rounds 1");
  CHECK(bench.status == 0);
  CHECK_THAT(bench.output, contains("Every row was checked") && contains("These times are modelled"));
}

TEST_CASE("the scale model refuses what has no eighth, or cannot be paced") {
  for (const auto& [options, words] : {std::pair("--scale-model --sms 12", "multiples of 8"),
                                       {"--scale-model --tokens 100", "multiples of 8"},
                                       {"--scale-model --whole", "need --algorithm ll"},
                                       {"--scale-model --ranks 1", "2 or more ranks"},
                                       {"--scale-model --team-size 2", "--team-size"},
                                       {"--scale-model --nvlink 0", "--nvlink"},
                                       {"--scale-model --nvlink nan", "--nvlink"},
                                       {"--scale-model --latency 1,-1", "--latency"},
                                       {"--scale-model --latency nan", "--latency"},
                                       {"--scale-model --latency 1 --against none.so", "excludes"},
                                       {"--link nan", "--link"},
                                       {"--nvlink 370", "requires --scale-model"}}) {
    checkRefused(formatted("bench --emulate {}", options), words);
  }
  CHECK_THAT(laneway("bench --emulate --scale-model", {"NCCL_EP_COMM_SMS=16"}).output,
             contains("Unset NCCL_EP_COMM_SMS"));
}

TEST_CASE("routing and the walk over arrivals grow with the received rows, not with the ranks") {
  const bool full = std::getenv("LANEWAY_FULL_TESTS") != nullptr;
  const auto forEachRow = [&](int ranks) {
    const auto run = emulated(formatted("--hidden 8 --sms 2 --ranks {} --tokens {}", ranks, full ? 4096 : 256));
    const double rows = run["payload_bytes"].get<double>() / 16;
    std::vector bytes{bytesOf(run["route"]) / ranks / rows};
    for (const char* step : {"route", "dispatch", "combine"})
      bytes.push_back(run[step]["row_map_bytes"].get<double>() / rows);
    return bytes;
  };
  const std::vector few = forEachRow(8);
  const std::vector many = forEachRow(full ? 64 : 32);
  // Work for each pair of rank and token would be three times as much, and six with --full.
  for (size_t count = 0; count < few.size(); ++count) CHECK(many[count] < 1.5 * few[count]);
}

}  // namespace laneway
