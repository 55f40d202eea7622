// Running the `laneway` command.
#pragma once

#include <nlohmann/json.hpp>
#include <sstream>

#include "tests/catch.h"
#include "tests/harness/process.h"
#include "tools/workload/backend.h"

namespace laneway {

// `variables` are NAME=value.
inline Finished laneway(const std::string& arguments, std::vector<std::string> variables = {},
                        const std::filesystem::path& top = topFolder()) {
  variables.insert(variables.begin(), "env");
  variables.push_back(top / "tools/laneway");
  std::istringstream words(arguments);
  for (std::string word; words >> word;) variables.push_back(word);
  return runCommand(variables);
}

// The command must end with an error of its own, not by a signal, and name the cause.
inline void checkRefused(const std::string& arguments, const std::string& cause) {
  const Finished finished = laneway(arguments);
  INFO(arguments);
  CHECK(finished.status != 0);
  CHECK(finished.status < 128);
  CHECK_THAT(finished.output, contains(cause));
}

// The lines of JSON among what a command printed.
inline std::vector<nlohmann::json> resultsOf(const Finished& finished) {
  INFO(finished.output);
  REQUIRE(finished.status == 0);
  std::vector<nlohmann::json> results;
  std::istringstream lines(finished.output);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('{')) results.push_back(nlohmann::json::parse(line));
  }
  return results;
}

}  // namespace laneway
