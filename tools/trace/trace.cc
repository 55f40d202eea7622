#include "tools/trace/trace.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "tools/trace/table.h"

namespace laneway {
namespace {

constexpr size_t kLargestFile = size_t{1} << 30;

// The file may be a pipe.
std::string contentOf(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  std::array<char, 1 << 16> block{};
  while (file.read(block.data(), block.size()) || file.gcount() != 0) {
    bytes.append(block.data(), file.gcount());
    require(bytes.size() <= kLargestFile, "it is larger than the limit of 1 GiB. Keep its first tokens.");
  }
  require(file.eof(), "{}.", std::strerror(errno));
  return bytes;
}

// Spreadsheets and PowerShell write UTF-16 behind a byte-order mark.
std::string asUtf8(std::string bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return bytes.substr(3);
  if (!bytes.starts_with("\xFF\xFE") && !bytes.starts_with("\xFE\xFF")) return bytes;
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  require(unread == 0, "its UTF-16 is damaged. Save it as UTF-8.");
  text.resize(text.size() - room);
  return text;
}

void read(std::string bytes, Table& table) {
  if (bytes.starts_with("\x93NUMPY")) return readNpy(bytes, table);
  std::string text = asUtf8(std::move(bytes));
  require(text.find('\0') == std::string::npos,
          "it is neither text nor a .npy file. Save it as CSV, or with numpy.save.");
  const char first = text[std::min(text.find_first_not_of(" \t\r\n"), text.size())];
  const bool json = first == '{' || (first == '[' ? nlohmann::json::accept(text) : text.find("\n{\"") != text.npos);
  json ? readJson(std::move(text), table) : readCsv(text, table);
}

}  // namespace

Trace readTrace(const std::filesystem::path& path, const Cells& idColumns) {
  try {
    Table table{.wanted = idColumns};
    table.trace.name = path.filename();
    read(contentOf(path), table);
    return std::move(table).finish();
  } catch (const Error& error) {
    fail(error.code(), "cannot read {}: {}", path.string(), error.what());
  }
}

}  // namespace laneway
