// Routing that was recorded from a model. docs/benchmark.md describes the files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace laneway {

struct Trace {
  std::string name;
  int topk = 0;
  std::vector<int64_t> ids;  // [token][column]; -1 names no expert
  int experts = 0;           // that the ids need
  std::string largestAt;     // where the largest id stands, in words

  size_t tokens() const { return ids.size() / topk; }

  // Appends an id, or fails if the number is none. `place` is that of its token, counted in `unit`.
  void add(double number, const char* unit, size_t place);
};

// The content decides between the formats. Fails with a message that names the file, the place and the fix.
Trace readTrace(const std::filesystem::path& path);

Trace parseCsv(std::string_view text);
Trace parseNpy(std::string_view bytes);
constexpr std::string_view kNpyMagic = "\x93NUMPY";

}  // namespace laneway
