#include "tools/baselines/loose_checks.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string_view>

#include "tools/workload/owners.h"

namespace laneway {
namespace {

std::string_view asText(std::span<const char> bytes) { return {bytes.data(), bytes.size()}; }

// Equal for the rows that may trade places.
size_t blockOf(const Shape& shape, size_t index, const ReceivedRow& row) {
  if (shape.lowLatency) return index / shape.blockRows();
  return shape.expertMajor ? row.maker : index;
}

}  // namespace

std::vector<ReceivedRow> checkRowsLoosely(const DeviceTensor& tokens, const Workload& workload,
                                          const std::vector<ReceivedRow>& wanted) {
  std::multimap<std::pair<size_t, std::string_view>, const ReceivedRow*> missing;
  for (size_t index = 0; index < wanted.size(); ++index) {
    const ReceivedRow& row = wanted[index];
    if (!row.real()) continue;
    missing.insert({{blockOf(workload.shape(), index, row), asText(workload.token(row.home, row.token).bytes)}, &row});
  }
  std::vector<ReceivedRow> found = wanted;
  tokens.readRows([&](size_t index, std::span<const char> bytes) {
    if (index >= wanted.size()) return;
    if (!wanted[index].written) return expect(isPoison(bytes), "unused row {} was written", index);
    if (!wanted[index].real())
      return expect(std::ranges::count(bytes, 0) == std::ssize(bytes), "padding row {} is not zero", index);
    const auto match = missing.find({blockOf(workload.shape(), index, wanted[index]), asText(bytes)});
    expect(match != missing.end(), "received row {} is no token that belongs there", index);
    found[index] = *match->second;
    missing.erase(match);
  });
  expect(missing.empty(), "{} rows did not arrive", missing.size());
  expect(tokens.guardsIntact(), "memory beside the received tokens was written");
  return found;
}

void checkSumsLoosely(const DeviceTensor& combined, const Reference& reference, int home) {
  const Shape& shape = reference.workload().shape();
  const ElementType type(shape.dtype);
  // Each side may round its ranks' sums, its teams' and the whole, and adds each term in fp32.
  const float relative = 3 * type.epsilon() + 2 * static_cast<float>(shape.topk) * ElementType(ncclFloat32).epsilon();
  const float absolute = 2 * static_cast<float>(shape.topk) * type.smallest();
  combined.readRows([&](size_t token, std::span<const char> bytes) {
    const std::vector<float> wanted = reference.combined(home, static_cast<int>(token), {});
    const std::vector<float> sizes = reference.combinedSizes(home, static_cast<int>(token));
    for (size_t index = 0; index < wanted.size(); ++index) {
      const float found = type.read(&bytes[index * type.bytes()]);
      expect(std::abs(found - wanted[index]) <= relative * sizes[index] + absolute,
             "element {} of combined token {} is {}, not {}", index, token, found, wanted[index]);
    }
  });
  expect(combined.guardsIntact(), "memory beside the combined tokens was written");
}

}  // namespace laneway
