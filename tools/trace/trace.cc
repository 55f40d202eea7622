#include "tools/trace/trace.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <fstream>

#include "jit_templates/parameters.h"
#include "runtime/error.h"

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

Trace parse(std::string bytes) {
  if (bytes.starts_with(kNpyMagic)) return parseNpy(bytes);
  const std::string text = asUtf8(std::move(bytes));
  require(text.find('\0') == std::string::npos,
          "it is neither text nor a .npy file. Save it as CSV, or with numpy.save.");
  return parseCsv(text);
}

}  // namespace

void Trace::add(double number, const char* unit, size_t place) {
  if (number != std::trunc(number) || std::abs(number) >= kMaxExperts) {
    fail(ncclInvalidArgument, "{} {} has {}, but an expert id is a whole number below {}. Keep only the ids.", unit,
         place, number, kMaxExperts);
  }
  ids.push_back(std::max<int64_t>(static_cast<int64_t>(number), -1));
  if (ids.back() < experts) return;
  experts = static_cast<int>(ids.back()) + 1;
  largestAt = formatted("{} {}", unit, place);
}

Trace readTrace(const std::filesystem::path& path) {
  try {
    Trace trace = parse(contentOf(path));
    require(trace.experts != 0, "it has no expert ids. Give it a line for each token.");
    require(trace.topk <= kMaxTopk, "it has {} ids for each token, but the limit is {}. Give it a line for each token.",
            trace.topk, kMaxTopk);
    trace.name = path.filename();
    return trace;
  } catch (const Error& error) {
    fail(error.code(), "cannot read {}: {}", path.string(), error.what());
  }
}

}  // namespace laneway
