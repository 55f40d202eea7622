// A table as text, with a line for each token.
#include <csv.h>

#include <algorithm>
#include <memory>
#include <span>

#include "runtime/error.h"
#include "tools/trace/table.h"

namespace laneway {
namespace {

std::string_view trimmed(std::string_view text, std::string_view padding) {
  text.remove_prefix(std::min(text.find_first_not_of(padding), text.size()));
  return text.substr(0, text.find_last_not_of(padding) + 1);
}

// A spreadsheet's errors, such as #N/A and #REF!, start like a comment.
bool isComment(std::string_view line) {
  const std::string_view word = line.substr(0, line.find_first_of(" \t,;|"));
  return line.starts_with('#') && word != "#N/A" && !word.ends_with('!') && !word.ends_with('?');
}

// A run of spaces is one separator, and a list in brackets is one cell. There are none if a quote is left open.
Cells split(std::string_view record, char separator) {
  csv_parser parser{};
  csv_init(&parser, 0);
  const std::unique_ptr<csv_parser, decltype(&csv_free)> owner(&parser, csv_free);
  csv_set_delim(&parser, separator);
  csv_set_blk_size(&parser, record.size() + 1);
  const auto take = [](void* text, size_t size, void* to) {
    static_cast<Cells*>(to)->emplace_back(trimmed({static_cast<char*>(text), size}, " \t\"'"));
  };
  Cells fields;
  csv_parse(&parser, record.data(), record.size(), take, nullptr, &fields);
  csv_set_opts(&parser, CSV_STRICT | CSV_STRICT_FINI);
  if (csv_fini(&parser, take, nullptr, &fields) != 0) return {};
  if (separator == ' ') std::erase(fields, "");
  Cells cells;
  for (auto field = fields.begin(); field != fields.end(); ++field) {
    cells.push_back(*field);
    if (!field->starts_with('[') || field->find(']') != std::string::npos) continue;
    const auto last = std::find_if(field + 1, fields.end(), [](const std::string& text) {
      return text.starts_with('[') || text.find(']') != std::string::npos;
    });
    while (last != fields.end() && !last->starts_with('[') && field != last) cells.back() += "," + *++field;
  }
  return cells;
}

// It has only separators, or is Markdown's fence.
bool isBlank(std::string_view line) {
  return trimmed(line, " \t,;|\"[]").empty() ||
         (line.starts_with("```") && line.find_first_of("0123456789") == line.npos);
}

std::vector<std::string_view> linesOf(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(std::min(text.size(), line.size() + (text.substr(line.size()).starts_with("\r\n") ? 2 : 1)));
    require(line.size() <= 1 << 20, "line {} is above the limit of 1 MiB. Give each token a line.", lines.size() + 1);
    lines.push_back(trimmed(line, " "));
  }
  return lines;
}

char separatorIn(std::span<const std::string_view> lines) {
  const auto last =
      std::find_if(lines.rbegin(), lines.rend(), [](auto line) { return !isBlank(line) && !isComment(line); });
  for (const char separator : {'\t', ';', ',', '|'}) {
    // The line may be the end of a quoted cell.
    if (last != lines.rend() && split(last->substr(last->starts_with("\",") ? 1 : 0), separator).size() > 1)
      return separator;
  }
  return ' ';
}

// Numbers with commas count too, so that their line is refused and not taken for a title.
bool isNumeric(const std::string& cell) {
  return !numbersIn(cell).value_or(Numbers()).empty() || (!cell.empty() && trimmed(cell, "0123456789,").empty());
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

// Whether a line above the cells can be their header, and not a title.
bool holdsNames(const Cells& header, const Cells& cells) {
  return header.size() == cells.size() && header.size() > 1 && !header[1].empty();
}

// The cells of the record that starts at `index`, which moves to its last line. A token's text may hold line breaks.
Cells nextRecord(std::span<const std::string_view> lines, size_t& index, char separator) {
  constexpr size_t kMostLines = 64;
  std::string record;
  for (size_t last = index; last < std::min(lines.size(), index + kMostLines); ++last) {
    const Cells cells = split(record.append(lines[last]), separator);
    if (cells.empty() && record.find('"') != std::string::npos) {
      record += '\n';
      continue;
    }
    // Then two stray quotes have met.
    if (std::ranges::any_of(cells, [&](const std::string& cell) {
          return cell.find('\n') != cell.npos && cell.find(separator) != cell.npos;
        }))
      break;
    index = last;
    return cells;
  }
  return split(std::string(lines[index]) + '"', separator);
}

}  // namespace

void readCsv(std::string_view text, Table& table) {
  const std::vector<std::string_view> lines = linesOf(text);
  const char separator = separatorIn(lines);
  Cells header;
  for (size_t index = 0; index < lines.size(); ++index) {
    const std::string_view line = lines[index];
    if (line.starts_with(kVersionComment)) {
      require(trimmed(line.substr(kVersionComment.size()), ",;\t") == "1",
              "line {} names a later version of the format than 1. Update Laneway.", index + 1);
      table.declared = true;
    }
    const size_t number = index + 1;
    const Cells cells = isComment(line) ? split(line, separator) : nextRecord(lines, index, separator);
    if (index + 1 == number && isBlank(line)) continue;
    const bool numeric = std::ranges::any_of(cells, isNumeric);
    // A token's text may start with # too.
    const bool comment =
        isComment(line) &&
        (table.declared || !numeric || !holdsNames(header, cells) ||
         (isNumeric(std::string(trimmed(cells[0], "# "))) && (table.firstRow.empty() || isNumeric(table.firstRow[0]))));
    if (table.firstRow.empty()) {
      if (comment || !numeric || (!holdsNames(header, cells) && numbersTheColumns(cells, table.declared))) {
        // NumPy writes its header as a comment.
        header = comment ? split(trimmed(line, "# "), separator) : cells;
        continue;
      }
      if (holdsNames(header, cells))
        table.name(header);
      else
        header.clear();
    }
    if (!comment) table.add(cells, number);
  }
}

}  // namespace laneway
