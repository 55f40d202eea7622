#include <fstream>
#include <set>

#include "emulator/scratch_folder.h"
#include "tests/catch.h"
#include "tests/tools/command.h"

namespace laneway {

TEST_CASE("a report is one file with every case and the versions, and no path") {
  const ScratchFolder folder;
  const std::string path = folder.path() / "report.jsonl";
  const Finished bench = laneway("bench --emulate --ranks 2 --report " + path);
  INFO(bench.output);
  REQUIRE(bench.status == 0);
  std::ifstream file(path);
  const std::string text{std::istreambuf_iterator(file), {}};
  CHECK_THAT(text, !contains(folder.path().string()) && !contains(topFolder().string()));
  const auto results = resultsOf({0, text});
  const std::string version = laneway("--version").output;
  std::set<std::string> layouts;
  for (const auto& result : results) {
    CHECK(result["verified"] == true);
    CHECK(result["report"]["cases"] == results.size());
    CHECK(result["report"]["laneway"].get<std::string>() + "\n" == version);
    layouts.insert(result["algorithm"].get<std::string>() + " " + result["layout"].get<std::string>());
  }
  CHECK(layouts == std::set<std::string>{"ht flat", "ht expert-major", "ll rank-major", "ll expert-major"});
}

TEST_CASE("a report that cannot be written, or is given a shape, is refused") {
  for (const auto& [options, words] : {std::pair("/none/report.jsonl", "cannot write /none/report.jsonl"),
                                       {"/dev/full", "No space left"},
                                       {"report.jsonl --hidden 64", "excludes"}}) {
    checkRefused(std::string("bench --emulate --ranks 1 --report ") + options, words);
  }
}

}  // namespace laneway
