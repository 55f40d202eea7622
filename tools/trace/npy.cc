// NumPy's .npy: a header that is a Python dict, and then the elements.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <regex>

#include "runtime/error.h"
#include "tools/trace/table.h"

namespace laneway {
namespace {

struct Element {
  size_t bytes;
  double (*read)(const char* at, bool bigEndian);
};

template <class Number>
constexpr Element elementOf() {
  return {sizeof(Number), [](const char* at, bool bigEndian) {
            std::array<char, sizeof(Number)> bytes{};
            std::memcpy(bytes.data(), at, bytes.size());
            if (bigEndian) std::ranges::reverse(bytes);
            return static_cast<double>(std::bit_cast<Number>(bytes));
          }};
}

Element elementNamed(std::string_view dtype) {
  const std::map<std::string_view, Element> elements{{"i1", elementOf<int8_t>()},   {"i2", elementOf<int16_t>()},
                                                     {"i4", elementOf<int32_t>()},  {"i8", elementOf<int64_t>()},
                                                     {"u1", elementOf<uint8_t>()},  {"u2", elementOf<uint16_t>()},
                                                     {"u4", elementOf<uint32_t>()}, {"u8", elementOf<uint64_t>()},
                                                     {"f4", elementOf<float>()},    {"f8", elementOf<double>()}};
  const auto found = elements.find(dtype.substr(std::min<size_t>(1, dtype.size())));
  require(found != elements.end(), "its elements are not plain numbers. Save it after astype('int32').");
  return found->second;
}

std::string valueOf(const std::string& header, const std::string& key, const char* pattern) {
  std::smatch match;
  require(std::regex_search(header, match, std::regex(formatted("'{}': *{}", key, pattern))),
          "its header has no {}. Save it again with numpy.save.", key);
  return match[1];
}

// Where the element with a row-major index lies in a column-major array.
size_t transposed(size_t index, const std::vector<size_t>& sizes) {
  size_t place = 0;
  for (size_t axis = sizes.size(); axis-- > 0; index /= sizes[axis]) place = place * sizes[axis] + index % sizes[axis];
  return place;
}

}  // namespace

void readNpy(std::string_view bytes, Table& table) {
  require(table.wanted.empty(), "an array has no columns for --id-columns. Save only the ids.");
  const size_t headerEnd = bytes.find('\n', bytes.find("'shape'"));
  require(headerEnd < 1024, "its header is cut short or too long. Save a plain array with numpy.save.");
  const std::string header(bytes.substr(0, headerEnd));
  const std::string_view data = bytes.substr(headerEnd + 1);
  const std::string dtype = valueOf(header, "descr", ".([^']*)");
  const Element element = elementNamed(dtype);
  const bool columnMajor = valueOf(header, "fortran_order", "(.)") == "T";
  const Numbers sizes = numbersIn("[" + valueOf(header, "shape", "[(]([0-9, ]*)")).value_or(Numbers());

  double count = 1;
  for (const double size : sizes) count *= size;
  require(count * static_cast<double>(element.bytes) == static_cast<double>(data.size()),
          "its shape has {} elements, but it holds {}. Save one array with numpy.save.", count,
          data.size() / element.bytes);
  if (data.empty()) return;
  const std::vector<size_t> axes(sizes.begin(), sizes.end());
  table.unit = "row";
  Numbers row(axes.size() < 2 ? 1 : axes.back());
  for (size_t index = 0; index < data.size() / element.bytes; ++index) {
    const size_t place = columnMajor ? transposed(index, axes) : index;
    row[index % row.size()] = element.read(&data[place * element.bytes], dtype[0] == '>');
    if ((index + 1) % row.size() == 0) table.add(row, index / row.size());
  }
}

}  // namespace laneway
