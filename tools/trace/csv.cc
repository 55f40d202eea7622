// A table as text, with a line for each token.
#include <csv.h>

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <utility>

#include "tools/trace/table.h"

namespace laneway {
namespace {

constexpr char kHidden = '\0';  // which no text holds
constexpr const char* kStrayQuote = R"(line {} has a stray quote. Write it as """", or start with the line '{}1'.)";

std::string_view trimmed(std::string_view text, std::string_view padding) {
  text.remove_prefix(std::min(text.find_first_not_of(padding), text.size()));
  return text.substr(0, text.find_last_not_of(padding) + 1);
}

bool hasDigit(std::string_view text) { return text.find_first_of("0123456789") != text.npos; }

struct Record {
  char separator;
  size_t line = 1;
  bool startsLikeComment = false;
  bool ended = true;
  bool spansTokens = false;  // a cell holds a line break and a separator
  Cells cells{};

  // A run of spaces is one separator. libcsv gives null for an empty field without quotes.
  void add(const char* field, size_t size) {
    if (separator == ' ' && field == nullptr) return;
    const std::string_view cell(field, size);
    spansTokens = spansTokens || (cell.find('\n') != cell.npos && cell.find(separator) != cell.npos);
    std::ranges::replace(cells.emplace_back(trimmed(cell, " \t\"'")), kHidden, separator);
  }
};

// A list is one cell, which CSV does not know. A token's text may be a lone bracket, so only pairs make one.
// In version 1 of the format a quote may also begin in the middle of a cell.
void hideSeparators(std::string& line, char separator, bool quoted, bool declared) {
  std::vector<char*> separators;
  std::array<std::vector<size_t>, 2> opened;  // outside quotes and inside: how many separators precede each bracket
  for (char& letter : line) {
    std::vector<size_t>& open = opened[quoted ? 1 : 0];
    if (letter == separator) separators.push_back(&letter);
    if (letter == separator && quoted && declared) letter = kHidden;
    if (letter == '[') open.push_back(separators.size());
    if (letter == '"' && std::exchange(quoted, !quoted)) open.clear();
    if (letter != ']' || open.empty()) continue;
    for (; separators.size() > open.back(); separators.pop_back()) *separators.back() = kHidden;
    open.pop_back();
  }
}

// Leaves out blank lines and Markdown's fences. A token's text may hold line breaks, unless the file is `declared`.
void split(std::string_view text, Record& record, bool declared, const std::function<void()>& visit) {
  csv_parser parser{};
  csv_init(&parser, CSV_REPALL_NL | CSV_EMPTY_IS_NULL);
  const std::unique_ptr<csv_parser, decltype(&csv_free)> owner(&parser, csv_free);
  csv_set_delim(&parser, record.separator);
  const auto take = [](void* field, size_t size, void* to) {
    static_cast<Record*>(to)->add(static_cast<char*>(field), size);
  };
  const auto end = [](int /*last*/, void* to) { static_cast<Record*>(to)->ended = true; };
  for (size_t number = 1, bytes = 0; !text.empty(); ++number) {
    const std::string_view whole = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(std::min(text.size(), whole.size() + (text.substr(whole.size()).starts_with("\r\n") ? 2 : 1)));
    std::string line = std::string(trimmed(whole, " ")) + '\n';
    bytes = (record.ended ? 0 : bytes) + line.size();
    require(bytes <= 1 << 20, "line {} is above the limit of 1 MiB, or has a stray quote. Give each token a line.",
            record.ended ? number : record.line);
    const bool continued = !record.ended;
    if (!continued) {
      if (trimmed(line, " \t,;|\"[]\n").empty() && (declared || line != "\"\n")) continue;
      if (line.starts_with("```") && !hasDigit(line)) continue;
      // A spreadsheet's errors, such as #N/A and #REF!, are no comments.
      const std::string word = line.substr(0, line.find_first_of(" \t,;|\n"));
      const bool comment = word.starts_with('#') && word != "#N/A" && !word.ends_with('!') && !word.ends_with('?');
      record = {record.separator, number, comment, false};
    }
    hideSeparators(line, record.separator, continued, declared);
    csv_set_quote(&parser, declared || record.startsLikeComment ? '\r' : '"');  // no line holds a \r
    csv_parse(&parser, line.data(), line.size(), take, end, &record);
    if (record.ended) visit();
  }
}

// Numbers with commas count too, so that their line is refused and not taken for a title.
bool isNumeric(const std::string& cell) {
  return !numbersIn(cell).value_or(Numbers()).empty() || (!cell.empty() && trimmed(cell, "0123456789,").empty());
}

// A title or a token's text may hold any of them, so it has to split the last line near the top, and most others
// with a digit.
char separatorIn(std::string_view text, bool declared) {
  for (const char separator : {'\t', ';', ',', '|'}) {
    Record record{separator};
    Cells last;
    int votes = declared ? 4 : 0;  // version 1 allows more titles than tokens
    split(text.substr(0, text.find_first_of("\r\n", 1 << 16)), record, declared, [&] {
      if (!record.startsLikeComment || last.empty()) last = record.cells;
      if (!record.startsLikeComment && std::ranges::any_of(record.cells, hasDigit))
        votes += record.cells.size() > 1 ? 1 : -1;
    });
    if (last.size() < 2 || votes <= 0) continue;
    if (declared || last[0].find('"') == last[0].npos || std::ranges::any_of(last, isNumeric)) return separator;
  }
  return ' ';
}

// The header that pandas gives to columns without names, after that of its index if it writes one.
bool numbersTheColumns(const Cells& cells, bool declared) {
  const size_t first = cells.size() > 1 && cells[0].empty() && cells[1] == "0" ? 1 : 0;
  for (size_t column = first; column < cells.size(); ++column) {
    if (cells[column] != std::to_string(column - first)) return false;
  }
  const bool sure = first == 1 || cells.size() > 2;
  require(sure || declared,
          "its first line may be a token or pandas' header. Save it with header=False, under the line '{}1'.",
          kVersionComment);
  return sure;
}

}  // namespace

void readCsv(std::string_view text, Table& table) {
  if (const size_t at = text.find(kVersionComment); at != text.npos) {
    const std::string_view version = text.substr(at + kVersionComment.size());
    require(trimmed(version.substr(0, version.find_first_of("\r\n")), " ,;\t\"") == "1",
            "it names a later version of the format than 1. Update Laneway.");
    table.declared = true;
  }
  Record record{separatorIn(text, table.declared)};
  Cells header;
  split(text, record, table.declared, [&] {
    const Cells& cells = record.cells;
    require(!record.spansTokens, kStrayQuote, record.line, kVersionComment);
    const bool numeric = std::ranges::any_of(cells, isNumeric);
    // Otherwise the line above is a title.
    const bool named = header.size() == cells.size() && header.size() > 1 && !header[1].empty();
    const bool headed = named || (header.size() == 1 && cells.size() == 1);
    // A token's text may start with # too.
    const std::string first(trimmed(cells.empty() ? "" : std::string_view(cells[0]), "# "));
    const bool comment =
        record.startsLikeComment && (table.declared || !numeric || !named ||
                                     (isNumeric(first) && (table.firstRow.empty() || isNumeric(table.firstRow[0]))));
    if (table.firstRow.empty() && (comment || !numeric || (!headed && numbersTheColumns(cells, table.declared)))) {
      header = cells;
      // NumPy writes its header as a comment.
      if (comment && record.separator == ' ' && first.empty())
        header.erase(header.begin());
      else if (comment)
        header[0] = first;
    } else if (!comment) {
      if (table.firstRow.empty()) named ? table.name(header) : header.clear();
      table.add(cells, record.line);
    }
  });
  require(record.ended, kStrayQuote, record.line, kVersionComment);
}

}  // namespace laneway
