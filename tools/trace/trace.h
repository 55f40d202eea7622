// Routing that was recorded from a model. docs/benchmark.md describes the files.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace laneway {

using Cells = std::vector<std::string>;

struct Trace {
  std::string name;
  int topk = 0;
  std::vector<int64_t> ids;  // [token][column]; -1 names no expert
  int experts = 0;           // that the ids need
  std::string largestAt;     // where the largest id stands, in words
  Cells columns;             // that hold the ids, or none if all do

  size_t tokens() const { return ids.size() / topk; }
};

// The content decides between the formats. `idColumns` has names, or numbers from 1. Fails with a message that names
// the file, the place and the fix.
Trace readTrace(const std::filesystem::path& path, const Cells& idColumns = {});

}  // namespace laneway
