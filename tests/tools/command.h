// Running the `laneway` command.
#pragma once

#include <sstream>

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

}  // namespace laneway
