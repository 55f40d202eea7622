// NumPy's .npy: a header that is a Python dict, and then the elements.
#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <map>

#include "runtime/error.h"
#include "tools/trace/trace.h"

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

// What stands between `open` and `close` after a key.
std::string_view valueOf(std::string_view header, std::string_view key, char open, char close) {
  const size_t at = header.find(key);
  const size_t begin = at == std::string_view::npos ? at : header.find(open, at + key.size());
  const size_t end = begin == std::string_view::npos ? begin : header.find(close, begin + 1);
  require(end != std::string_view::npos, "its header has no {}. Save it again with numpy.save.", key);
  return header.substr(begin + 1, end - begin - 1);
}

std::vector<size_t> sizesIn(std::string_view tuple) {
  std::vector<size_t> sizes;
  for (const char* at = tuple.data(); at != tuple.data() + tuple.size();) {
    size_t size = 0;
    const char* after = std::from_chars(at, tuple.data() + tuple.size(), size).ptr;
    if (after != at) sizes.push_back(size);
    at = std::max(after, at + 1);
  }
  return sizes;
}

// Where the element with a row-major index lies in a column-major array.
size_t transposed(size_t index, const std::vector<size_t>& sizes) {
  size_t place = 0;
  for (size_t axis = sizes.size(); axis-- > 0; index /= sizes[axis]) place = place * sizes[axis] + index % sizes[axis];
  return place;
}

}  // namespace

Trace parseNpy(std::string_view bytes) {
  const size_t headerEnd = bytes.find('\n', bytes.find("'shape'"));
  require(headerEnd != std::string_view::npos, "its header is cut short. Save it again with numpy.save.");
  const std::string_view header = bytes.substr(0, headerEnd);
  const std::string_view data = bytes.substr(headerEnd + 1);
  const std::string_view dtype = valueOf(header, "'descr'", '\'', '\'');
  const Element element = elementNamed(dtype);
  const std::vector<size_t> sizes = sizesIn(valueOf(header, "'shape'", '(', ')'));
  const bool columnMajor = valueOf(header, "'fortran_order'", ':', ',').ends_with("True");

  double count = 1;
  for (const size_t size : sizes) count *= static_cast<double>(size);
  require(count * static_cast<double>(element.bytes) == static_cast<double>(data.size()),
          "its shape has {} elements, but it holds {}. Save one array with numpy.save.", count,
          data.size() / element.bytes);
  Trace trace;
  trace.topk = sizes.size() < 2 ? 1 : static_cast<int>(std::min(sizes.back(), data.size()));
  for (size_t index = 0; index < data.size() / element.bytes; ++index) {
    const size_t place = columnMajor ? transposed(index, sizes) : index;
    trace.add(element.read(&data[place * element.bytes], dtype[0] == '>'), "row", index / trace.topk);
  }
  return trace;
}

}  // namespace laneway
