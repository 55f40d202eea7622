#include <laneway/inspect.h>
#include <laneway/placement.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <set>

#include "tests/catch.h"

namespace laneway {
namespace {

using Counts = std::vector<int64_t>;
using Table = std::vector<int32_t>;

Table chosen(const Counts& tokens, int ranks, int spareSlots, int minReplicas = 1) {
  const int experts = static_cast<int>(tokens.size());
  Table table(static_cast<size_t>(ranks) * ((experts + ranks - 1) / ranks + spareSlots), -2);
  REQUIRE(lanewayChoosePlacement(tokens.data(), nullptr, experts, experts, ranks, spareSlots, minReplicas,
                                 table.data()) == ncclSuccess);
  return table;
}

// [expert]: the ranks of its replicas, in their order.
std::vector<std::vector<int>> replicasIn(const Table& table, size_t experts, int ranks) {
  const size_t slots = table.size() / ranks;
  std::vector<std::vector<int>> replicas(experts);
  for (size_t number = 0; number < slots; ++number) {
    for (int rank = 0; rank < ranks; ++rank) {
      if (const int expert = table[rank * slots + number]; expert != -1) replicas.at(expert).push_back(rank);
    }
  }
  return replicas;
}

// The n-th expert has about 1/n of the first one's tokens, plus a base.
Counts skewed(int experts) {
  Counts tokens;
  for (int place = 1; place <= experts; ++place) tokens.push_back(100'000 + 1'000'000 / place);
  return tokens;
}

bool keepsItsPromises(const Counts& tokens, int ranks, int spareSlots, bool twiceIfRoom = true) {
  const int experts = static_cast<int>(tokens.size());
  const bool twice = twiceIfRoom && ranks > 1 && ranks * ((experts + ranks - 1) / ranks + spareSlots) >= 2 * experts;
  const Table table = chosen(tokens, ranks, spareSlots, twice ? 2 : 1);
  std::vector<int> firsts(ranks);
  size_t used = 0;
  for (const std::vector<int>& on : replicasIn(table, experts, ranks)) {
    if (on.size() < (twice ? 2 : 1) || std::set(on.begin(), on.end()).size() != on.size()) return false;
    ++firsts[on[0]];
    used += on.size();
  }
  for (int rank = 0; rank < ranks; ++rank) {
    if (firsts[rank] != (experts + ranks - 1 - rank) / ranks) return false;
  }
  return used == (spareSlots != 0 || twice ? std::min(table.size(), tokens.size() * ranks) : tokens.size());
}

}  // namespace

TEST_CASE("a chosen table has every expert, none twice on a rank, and each on two ranks on request") {
  for (int round = 0; round < 3000; ++round) {
    std::mt19937_64 random(round);
    Counts tokens(1 + random() % 24);
    for (int64_t& count : tokens) count = round % 10 == 0 ? 0 : static_cast<int64_t>(random() >> (40 + random() % 24));
    const auto ranks = static_cast<int>(1 + random() % 9);
    const auto spareSlots = static_cast<int>(random() % 10);
    CAPTURE(round, ranks, spareSlots);
    REQUIRE(keepsItsPromises(tokens, ranks, spareSlots, round % 3 != 0));
  }
  CHECK(keepsItsPromises(skewed(16384), 1024, 8));
  CHECK(keepsItsPromises({std::numeric_limits<int64_t>::max() - 1, 1, 0}, 2, 1));
}

TEST_CASE("a chosen table's first replicas balance the ranks, and one spare slot joins them in a ring") {
  constexpr int kRanks = 8;
  const Counts tokens = skewed(250);
  const auto replicas = replicasIn(chosen(tokens, kRanks, 1), tokens.size(), kRanks);
  Counts loads(kRanks);
  std::vector<int> next(kRanks, -1);
  for (size_t expert = 0; expert < tokens.size(); ++expert) {
    loads[replicas[expert][0]] += tokens[expert];
    if (expert < kRanks) CHECK(replicas[expert].size() >= 2);
  }
  CHECK(std::ranges::max(loads) * kRanks < std::reduce(loads.begin(), loads.end()) * 11 / 10);

  for (const std::vector<int>& on : replicasIn(chosen(Counts(32, 7), kRanks, 1), 32, kRanks)) {
    if (on.size() > 1) next[on[0]] = on[1];
  }
  std::set<int> reached;
  for (int rank = 0; rank >= 0 && reached.insert(rank).second;) rank = next[rank];
  CHECK(reached.size() == kRanks);
}

TEST_CASE("counts by slot give the table of their experts' sums") {
  const Counts bySlot{5, 90, -7, 20, 30, 1};
  const Table counted{0, 1, -1, 2, 0, 3};
  Table table(6);
  REQUIRE(lanewayChoosePlacement(bySlot.data(), counted.data(), counted.size(), 4, 2, 1, 1, table.data()) ==
          ncclSuccess);
  CHECK(table == chosen({35, 90, 20, 1}, 2, 1));
  CHECK(table != chosen({5, 20, 90, 1}, 2, 1));
}

TEST_CASE("choosing a table refuses bad input with its cause, and writes nothing") {
  const Counts tokens{1, 2};
  const Counts negative{1, -2};
  const Counts huge{std::numeric_limits<int64_t>::max(), 1};
  const Table beyond{0, 2};
  Table table(4, -2);
  const auto refuses = [](ncclResult_t result, const char* words) {
    CHECK(result == ncclInvalidArgument);
    CHECK_THAT(lanewayGetLastError(), contains(words));
  };
  refuses(lanewayChoosePlacement(nullptr, nullptr, 2, 2, 2, 1, 1, table.data()), "tokens is NULL");
  refuses(lanewayChoosePlacement(tokens.data(), nullptr, 2, 2, 2, 1, 1, nullptr), "table is NULL");
  refuses(lanewayChoosePlacement(tokens.data(), nullptr, 1, 2, 2, 1, 1, table.data()), "count is 1");
  refuses(lanewayChoosePlacement(tokens.data(), nullptr, 0, 0, 2, 1, 1, table.data()), "num_experts is 0");
  refuses(lanewayChoosePlacement(tokens.data(), nullptr, 2, 2, 0, 1, 1, table.data()), "ranks is 0");
  refuses(lanewayChoosePlacement(tokens.data(), nullptr, 2, 2, 2, -1, 1, table.data()), "spare_slots is -1");
  refuses(lanewayChoosePlacement(tokens.data(), nullptr, 2, 2, 2, std::numeric_limits<int>::max(), 1, table.data()),
          "leaves room for");
  refuses(lanewayChoosePlacement(tokens.data(), nullptr, 2, 2, 2, 0, 2, table.data()), "needs 2 ranks and 4 slots");
  refuses(lanewayChoosePlacement(tokens.data(), nullptr, 2, 2, 2, 1, 3, table.data()), "min_replicas is 3");
  refuses(lanewayChoosePlacement(negative.data(), nullptr, 2, 2, 2, 1, 1, table.data()), "tokens[1] is -2");
  refuses(lanewayChoosePlacement(huge.data(), nullptr, 2, 2, 2, 1, 1, table.data()), "more than an int64");
  refuses(lanewayChoosePlacement(tokens.data(), beyond.data(), 2, 2, 2, 1, 1, table.data()), "experts[1] is 2");
  CHECK(table == Table(4, -2));
}

}  // namespace laneway
