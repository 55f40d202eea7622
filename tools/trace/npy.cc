// NumPy's .npy: a header that is a Python dict, and then the elements.
#include <bit>
#include <regex>

#include "tools/trace/table.h"

namespace laneway {
namespace {

// A dtype such as <i8 has the order of the bytes, the kind and the size.
double numberIn(std::string_view bytes, std::string_view dtype) {
  const size_t size = bytes.size();
  uint64_t bits = 0;
  for (size_t at = 0; at < size; ++at) bits = bits << 8 | (bytes[dtype[0] == '>' ? at : size - 1 - at] & 0xFF);
  if (dtype[1] == 'f')
    return size == 8 ? std::bit_cast<double>(bits) : std::bit_cast<float>(static_cast<uint32_t>(bits));
  const size_t unused = 64 - 8 * size;
  return dtype[1] == 'u' ? static_cast<double>(bits)
                         : static_cast<double>(static_cast<int64_t>(bits << unused) >> unused);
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
  require(std::regex_match(dtype, std::regex(".([iu][1248]|f[48])")),
          "its elements are not plain numbers. Save it after astype('int32').");
  const size_t size = dtype[2] - '0';
  const bool columnMajor = valueOf(header, "fortran_order", "(.)") == "T";
  const Numbers sizes = numbersIn("[" + valueOf(header, "shape", "[(]([0-9, ]*)")).value_or(Numbers());

  double count = 1;
  for (const double extent : sizes) count *= extent;
  require(count * static_cast<double>(size) == static_cast<double>(data.size()),
          "its shape has {} elements, but it holds {}. Save one array with numpy.save.", count, data.size() / size);
  if (data.empty()) return;
  const std::vector<size_t> axes(sizes.begin(), sizes.end());
  table.unit = "row";
  Numbers row(axes.size() < 2 ? 1 : axes.back());
  for (size_t index = 0; index < data.size() / size; ++index) {
    const size_t place = columnMajor ? transposed(index, axes) : index;
    row[index % row.size()] = numberIn(data.substr(place * size, size), dtype);
    if ((index + 1) % row.size() == 0) table.add(row, index / row.size());
  }
}

}  // namespace laneway
