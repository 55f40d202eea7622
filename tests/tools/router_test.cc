#include "tools/workload/router.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "tests/catch.h"

namespace laneway {
namespace {

std::vector<int64_t> draw(const Shape& shape) {
  std::mt19937_64 random(shape.tokens);
  return Router(shape, random).nextBatch();
}

}  // namespace

TEST_CASE("a skewed routing draws the n-th expert with weight 1/n^skew, and the next among the rest") {
  constexpr int kTokens = 100'000;
  const std::vector<int64_t> ids = draw({.tokens = kTokens, .experts = 3, .topk = 2, .skew = 1});
  std::vector<double> pairs(9);
  for (size_t at = 0; at < ids.size(); at += 2) pairs[ids[at] * 3 + ids[at + 1]] += 1.0 / kTokens;
  std::ranges::sort(pairs, std::greater());
  // The weights are 6, 3 and 2 elevenths.
  const std::vector wanted{6. / 11 * 3 / 5, 6. / 11 * 2 / 5, 3. / 11 * 6 / 8,
                           2. / 11 * 6 / 9, 3. / 11 * 2 / 8, 2. / 11 * 3 / 9};
  for (size_t index = 0; index < wanted.size(); ++index) CHECK(std::abs(pairs[index] - wanted[index]) < 0.005);
}

TEST_CASE("a token's experts are distinct under any skew") {
  const std::vector<int64_t> ids = draw({.tokens = 1, .experts = 256, .topk = 256, .skew = GENERATE(0.0, 0.5, 8.0)});
  CHECK(std::set(ids.begin(), ids.end()).size() == 256);
}

}  // namespace laneway
