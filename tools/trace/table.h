// Decides which numbers of a file are expert ids, and whether they can be a routing.
#pragma once

#include <optional>

#include "runtime/error.h"
#include "tools/trace/trace.h"

namespace laneway {

constexpr std::string_view kVersionComment = "# laneway routing trace, version ";

using Numbers = std::vector<double>;
// A cell holds nothing, a number or a list. Outside brackets a comma might be a decimal one, so it makes no list.
std::optional<Numbers> numbersIn(std::string_view cell);

struct Table {
  // Chooses the columns of ids.
  void name(const Cells& names);
  // These append a token. Its `place` is counted in `unit`.
  void add(const Cells& cells, size_t place);
  void add(const Numbers& numbers, size_t place);
  Trace finish() &&;

  Cells wanted;  // by --id-columns
  const char* unit = "line";
  bool declared = false;  // by the version comment, so it is a routing even where it looks like something else
  Cells header{};
  std::vector<bool> chosen{};
  Cells firstRow{};
  Trace trace{};
};

void readCsv(std::string_view text, Table& table);
void readJson(std::string text, Table& table);
void readNpy(std::string_view bytes, Table& table);

}  // namespace laneway
