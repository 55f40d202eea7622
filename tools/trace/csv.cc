// A table of expert ids as text, with a line for each token.
#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <span>

#include "runtime/error.h"
#include "tools/trace/trace.h"

namespace laneway {
namespace {

using Cells = std::vector<std::string_view>;
using Numbers = std::vector<double>;
constexpr auto kNowhere = std::string_view::npos;

struct Line {
  size_t number;
  std::string_view text;
  // A spreadsheet's errors, such as #N/A and #REF!, start like a comment.
  bool isComment() const {
    const std::string_view word = text.substr(0, text.find_first_of(" \t,;|"));
    return text.starts_with('#') && word != "#N/A" && !word.ends_with('!') && !word.ends_with('?');
  }
};

std::string_view trimmed(std::string_view text, std::string_view padding) {
  text.remove_prefix(std::min(text.find_first_not_of(padding), text.size()));
  return text.substr(0, text.find_last_not_of(padding) + 1);
}

// Those that hold more than separators.
std::vector<Line> linesOf(std::string_view text) {
  std::vector<Line> lines;
  for (size_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(std::min(text.size(), line.size() + (text.substr(line.size()).starts_with("\r\n") ? 2 : 1)));
    if (!trimmed(line, " \t,;|\"[]").empty()) lines.push_back({number, trimmed(line, " ")});
  }
  return lines;
}

// A separator counts only outside quotes and brackets, and a run of spaces is one.
Cells split(std::string_view line, char separator) {
  Cells cells;
  bool quoted = false;
  int depth = 0;
  size_t start = 0;
  for (size_t at = 0; at <= line.size(); ++at) {
    if (at < line.size()) {
      quoted = quoted != (line[at] == '"');
      if (!quoted) depth += (line[at] == '[' ? 1 : 0) - (line[at] == ']' ? 1 : 0);
      if (quoted || (depth > 0 && line.find(']', at) != kNowhere) || line[at] != separator) continue;
    }
    if (separator != ' ' || at != start) cells.push_back(trimmed(line.substr(start, at - start), " \t\"'"));
    start = at + 1;
  }
  return cells;
}

char separatorIn(std::string_view line) {
  for (const char separator : {'\t', ';', ',', '|'}) {
    if (split(line, separator).size() > 1) return separator;
  }
  return ' ';
}

// A cell holds nothing, a number or a list. Outside brackets a comma might be a decimal one, so it makes no list.
std::optional<Numbers> numbersIn(std::string_view cell) {
  const std::string_view between = cell.starts_with('[') ? " []," : " ";
  Numbers numbers;
  for (std::string_view rest = trimmed(cell, between); !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find_first_of(between));
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), numbers.emplace_back());
    if (error != std::errc() || end != word.data() + word.size()) return std::nullopt;
    rest = trimmed(rest.substr(word.size()), between);
  }
  return numbers;
}

// Numbers with commas count too, so that their line is refused and not taken for a title.
bool holdsNumbers(const Cells& cells) {
  return std::ranges::any_of(cells, [](std::string_view cell) {
    return !numbersIn(cell).value_or(Numbers()).empty() || (!cell.empty() && trimmed(cell, "0123456789,").empty());
  });
}

// The header that pandas gives to columns without names, after that of its index if it writes one.
bool numbersTheColumns(std::span<const std::string_view> cells) {
  const bool indexed = cells.size() > 1 && cells[0].empty() && cells[1] == "0";
  const std::span names = cells.subspan(indexed ? 1 : 0);
  for (size_t column = 0; column < names.size(); ++column) {
    if (names[column] != std::to_string(column)) return false;
  }
  return indexed || names.size() > 2;
}

// Whether a line above the cells can be their header, and not a title.
bool holdsNames(const Cells& header, const Cells& cells) {
  return header.size() == cells.size() && header.size() > 1 && !header[1].empty();
}

bool mentions(std::string_view name, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view word) {
    return !std::ranges::search(name, word, {}, [](unsigned char letter) { return std::tolower(letter); }).empty();
  });
}

// The columns that are named for experts or, if none is, those that are named for nothing else.
std::vector<bool> idColumns(const Cells& header) {
  const auto isOtherNumber = [](std::string_view name) {
    return mentions(name, {"weight", "score", "prob", "logit", "num", "count"});
  };
  const auto namesExperts = [&](std::string_view name) {
    return mentions(name, {"expert", "topk", "top_k"}) && !isOtherNumber(name);
  };
  const bool named = std::ranges::any_of(header, namesExperts);
  std::vector<bool> chosen;
  for (const std::string_view name : header) {
    const bool other = name.empty() || isOtherNumber(name) ||
                       mentions(name, {"token", "layer", "rank", "step", "index", "pos", "row", "unnamed"});
    chosen.push_back(named ? namesExperts(name) : !other);
  }
  return chosen;
}

void checkVersion(const Line& line) {
  constexpr std::string_view kWords = "# laneway routing trace, version ";
  require(!line.text.starts_with(kWords) || trimmed(line.text.substr(kWords.size()), ",;\t") == "1",
          "line {} names a later version of the format than 1. Update Laneway.", line.number);
}

// `columns` is empty if all hold ids.
void addToken(Trace& trace, size_t line, const Cells& cells, const std::vector<bool>& columns) {
  const size_t before = trace.ids.size();
  for (size_t column = 0; column < cells.size(); ++column) {
    if (column < columns.size() && !columns[column]) continue;
    const std::optional<Numbers> numbers = numbersIn(cells[column]);
    if (!numbers) {
      fail(ncclInvalidArgument,
           "line {} has '{:.40}' in place of an expert id. Start the line with #, or name the columns of ids expert0, "
           "expert1 and so on.",
           line, cells[column]);
    }
    for (const double number : *numbers) trace.add(number, "line", line);
  }
  const auto count = static_cast<int>(trace.ids.size() - before);
  require(count != 0, "line {} has no expert id. Name the columns of ids expert0, expert1 and so on.", line);
  if (before == 0) trace.topk = count;
  require(count == trace.topk, "line {} has {} ids, but those before it have {}. Write -1 for no expert.", line, count,
          trace.topk);
}

// Whether the header has columns that name the token and its layer, and two lines agree in all of them.
bool sameToken(const Cells& header, const Cells& one, const Cells& other) {
  bool named = false;
  for (size_t column = 0; column < std::min({header.size(), one.size(), other.size()}); ++column) {
    named = named || mentions(header[column], {"token"});
    if (mentions(header[column], {"token", "layer", "pos"}) && one[column] != other[column]) return false;
  }
  return named;
}

void refuseRowNumbers(const Trace& trace) {
  constexpr size_t kFewestToTell = 4;
  if (trace.topk < 2 || trace.tokens() < kFewestToTell) return;
  for (size_t token = 1; token < trace.tokens(); ++token) {
    if (trace.ids[token * trace.topk] != trace.ids[0] + static_cast<int64_t>(token)) return;
  }
  fail(ncclInvalidArgument,
       "its first column counts the lines. Remove it, or name the columns of ids expert0, expert1 and so on.");
}

}  // namespace

Trace parseCsv(std::string_view text) {
  const std::vector<Line> lines = linesOf(text);
  const auto last = std::find_if(lines.rbegin(), lines.rend(), [](const Line& line) { return !line.isComment(); });
  Trace trace;
  if (last == lines.rend()) return trace;
  const char separator = separatorIn(last->text);
  Cells header;
  std::vector<bool> columns;
  Cells first;
  bool tokenRepeats = false;
  for (const Line& line : lines) {
    checkVersion(line);
    // NumPy writes its header as a comment.
    const Cells cells = split(line.isComment() ? trimmed(line.text, "# ") : line.text, separator);
    if (trace.ids.empty()) {
      if (line.isComment() || !holdsNumbers(cells) || (!holdsNames(header, cells) && numbersTheColumns(cells))) {
        header = cells;
        continue;
      }
      if (holdsNames(header, cells)) columns = idColumns(header);
    }
    if (line.isComment()) continue;
    addToken(trace, line.number, cells, columns);
    if (trace.tokens() == 1) first = cells;
    if (trace.tokens() == 2) tokenRepeats = sameToken(header, first, cells);
  }
  if (std::ranges::count(columns, false) == 0) refuseRowNumbers(trace);
  require(trace.topk != 1 || !tokenRepeats,
          "it has one id on each line, and several lines for a token. Give it one line for each token.");
  return trace;
}

}  // namespace laneway
