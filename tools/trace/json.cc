// JSON and JSON lines. A token is a list of numbers, or an object whose keys are columns.
#include <nlohmann/json.hpp>
#include <sstream>

#include "tools/trace/table.h"

namespace laneway {
namespace {

using Json = nlohmann::json;

bool isFlat(const Json& value) {
  return value.is_primitive() || (value.is_array() && std::ranges::all_of(value, &Json::is_primitive));
}

Cells keysOf(const Json& value) {
  Cells keys;
  for (const auto& item : value.items()) keys.push_back(item.key());
  return keys;
}

void addTokens(const Json& value, Table& table, size_t& tokens, int depth = 0) {
  require(depth < 8, "its lists are nested too deeply. Save one list for each token.");
  if (value.is_object()) {
    Cells cells;
    for (const Json& item : value) cells.push_back(isFlat(item) ? item.dump() : "{...}");
    if (const Cells keys = keysOf(value); keys != table.header) table.name(keys);
    const Cells& named = table.trace.columns;
    if (named.size() != 1 || !value.contains(named[0]) || !value[named[0]].is_array() || isFlat(value[named[0]]))
      return table.add(cells, ++tokens);
    addTokens(value[named[0]], table, tokens, depth + 1);
  } else if (isFlat(value)) {
    const std::optional<Numbers> numbers = numbersIn(value.dump());
    require(numbers.has_value(), "token {} has more than numbers. Write -1 for no expert.", tokens + 1);
    table.add(numbers.value_or(Numbers()), ++tokens);
  } else {
    for (const Json& item : value) addTokens(item, table, tokens, depth + 1);
  }
}

}  // namespace

void readJson(std::string text, Table& table) {
  std::istringstream stream(std::move(text));
  size_t tokens = 0;
  const auto next = [&] {
    Json value;
    try {
      if (!(stream >> std::ws).eof()) stream >> value;
    } catch (const Json::exception& error) {
      fail(ncclInvalidArgument, "its JSON is damaged after {} tokens: {:.200}. Save it again.", tokens, error.what());
    }
    return value;
  };
  table.unit = "token";
  const Json first = next();
  Json value = next();
  // A log may begin with a line that describes the run.
  if (value.is_null() || !first.is_object() || keysOf(first) == keysOf(value)) addTokens(first, table, tokens);
  for (; !value.is_null() || !stream.eof(); value = next()) addTokens(value, table, tokens);
  require(tokens > 1, "it has only one list of ids, which does not tell the top-k. Save a list for each token.");
}

}  // namespace laneway
