#include "tools/trace/table.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ranges>
#include <regex>

#include "jit_templates/parameters.h"

namespace laneway {
namespace {

constexpr const char* kAdvice = "Give each token one line of ids, or name their columns with --id-columns.";

std::vector<bool> matching(const Cells& names, const std::string& pattern) {
  const std::regex regex(pattern, std::regex::icase);
  std::vector<bool> matches;
  // A search takes stack for each letter.
  for (const std::string& name : names) matches.push_back(std::regex_search(name.substr(0, 200), regex));
  return matches;
}

bool any(const std::vector<bool>& flags) { return std::ranges::count(flags, true) != 0; }

}  // namespace

std::optional<Numbers> numbersIn(std::string_view cell) {
  const std::string_view between = cell.starts_with('[') ? " [],;|\t\n\r" : " ";
  Numbers numbers;
  for (size_t at = 0; (at = cell.find_first_not_of(between, at)) != std::string_view::npos;) {
    const auto [end, error] = std::from_chars(&cell[at], cell.data() + cell.size(), numbers.emplace_back());
    at = end - cell.data();
    if (error != std::errc() || (at != cell.size() && between.find(*end) == std::string_view::npos))
      return std::nullopt;
  }
  return numbers;
}

// The first rule that any column meets decides. A bare top_k is mostly the number of ids.
void Table::name(const Cells& names) {
  header = names;
  chosen.assign(names.size(), false);
  for (const std::string& given : wanted) {
    size_t column = std::ranges::find(names, given) - names.begin();
    if (column == names.size() && matching({given}, "^[1-9][0-9]{0,8}$")[0]) column = std::stoul(given) - 1;
    require(column < names.size(), "it has no column '{}' for --id-columns.", given);
    chosen[column] = true;
  }
  for (const char* rule : {declared ? ".*(expert|top_?k)" : ".*(expert|top_?k.)", ".*top_?k",
                           "(?!.*(token|layer|rank|step|index|pos|row|unnamed))."}) {
    if (!any(chosen)) chosen = matching(names, formatted("^(?!.*(weight|score|prob|logit|num|count)){}", rule));
  }
  trace.columns.clear();
  for (size_t column = 0; column < names.size(); ++column) {
    if (chosen[column]) trace.columns.push_back(names[column].empty() ? std::to_string(column + 1) : names[column]);
  }
}

void Table::add(const Cells& cells, size_t place) {
  if (header.empty() && !wanted.empty()) name(Cells(cells.size()));
  Numbers numbers;
  for (size_t column = 0; column < cells.size(); ++column) {
    if (column < chosen.size() && !chosen[column]) continue;
    const std::optional<Numbers> found = numbersIn(cells[column]);
    if (!found)
      fail(ncclInvalidArgument, "{} {} has '{:.40}' in place of an expert id. {}", unit, place, cells[column], kAdvice);
    numbers.insert(numbers.end(), found->begin(), found->end());
  }
  add(numbers, place);
  if (trace.tokens() == 1) firstRow = cells;
  if (trace.tokens() != 2 || trace.topk != 1 || !wanted.empty()) return;
  require(declared || !any(matching(header, "count|load|freq")), "it looks like a table of the experts' loads. {}",
          kAdvice);
  const std::vector<bool> keys = matching(header, "token|layer|pos");
  bool same = any(matching(header, "token"));
  for (size_t column = 0; column < std::min({keys.size(), cells.size(), firstRow.size()}); ++column)
    same = same && (!keys[column] || cells[column] == firstRow[column]);
  require(!same, "it has one id on each line, and several lines for a token. {}", kAdvice);
}

void Table::add(const Numbers& numbers, size_t place) {
  require(!numbers.empty() && numbers.size() <= kMaxTopk, "{} {} has {} expert ids, but a token takes 1 to {}. {}",
          unit, place, numbers.size(), kMaxTopk, kAdvice);
  if (trace.ids.empty()) trace.topk = static_cast<int>(numbers.size());
  require(std::ssize(numbers) == trace.topk, "{} {} has {} ids, but those before it have {}. Write -1 for no expert.",
          unit, place, numbers.size(), trace.topk);
  for (const double number : numbers) {
    require(number == std::trunc(number) && std::abs(number) < kMaxExperts,
            "{} {} has {}, but an expert id is a whole number below {}. {}", unit, place, number, kMaxExperts, kAdvice);
    trace.ids.push_back(std::max<int64_t>(static_cast<int64_t>(number), -1));
    if (trace.ids.back() < trace.experts) continue;
    trace.experts = static_cast<int>(trace.ids.back()) + 1;
    trace.largestAt = formatted("{} {}", unit, place);
  }
}

// Other tables of small whole numbers show in a column that counts, or in tokens that name an expert twice.
Trace Table::finish() && {
  require(trace.experts != 0, "it has no expert ids. Give it a line for each token.");
  const auto tokens = std::views::iota(0, static_cast<int>(trace.tokens()));
  const auto rowOf = [&](size_t token) { return std::span(trace.ids).subspan(token * trace.topk, trace.topk); };
  const bool guessed = wanted.empty() && trace.topk > 1;
  const auto counts = [&](int token) { return rowOf(token)[0] == trace.ids[0] + token; };
  require(!guessed || tokens.size() < 4 || (declared && std::ranges::count(chosen, false) != 0) ||
              !std::ranges::all_of(tokens, counts),
          "its first column counts the lines. {}", kAdvice);
  if (declared) return std::move(trace);
  // The last column may be a shared expert, or padding.
  for (int column = 0; guessed && tokens.size() >= 8 && column + 1 < trace.topk; ++column) {
    const auto idOf = [&](int token) { return rowOf(token)[column]; };
    require(idOf(0) < 0 || !std::ranges::is_sorted(tokens, {}, idOf),
            "number {} of its tokens never falls, as if it counted tokens or layers. {}", column + 1, kAdvice);
  }
  const size_t repeating = std::ranges::count_if(tokens, [&](int token) {
    return std::ranges::any_of(rowOf(token),
                               [&](int64_t id) { return id >= 0 && std::ranges::count(rowOf(token), id) > 1; });
  });
  require(2 * repeating <= tokens.size(),
          "most of its tokens name an expert twice, as a 0/1 map or loads would. Save the ids of the top-k, or if "
          "these are they, save them as text under the line '{}1'.",
          kVersionComment);
  return std::move(trace);
}

}  // namespace laneway
