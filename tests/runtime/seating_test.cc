#include "runtime/seating.h"

#include "tests/catch.h"

namespace laneway {

using Hosts = std::vector<uint64_t>;

TEST_CASE("ranks are grouped if each host's are consecutive, whatever the hosts are called") {
  for (const Hosts& hosts : {Hosts{7}, {7, 7, 7}, {1, 1, 2, 2}, {9, 9, 0, 0, 4}, {3, 2, 1}})
    CHECK(groupedByHost(hosts));
  for (const Hosts& hosts : {Hosts{1, 2, 1, 2}, {1, 1, 2, 2, 1}}) CHECK_FALSE(groupedByHost(hosts));
}

TEST_CASE("seats follow each host's first rank, and keep the order within a host") {
  CHECK(seatsByHost(Hosts{9, 1, 5, 9, 1, 5}) == std::vector{0, 2, 4, 1, 3, 5});
  CHECK(seatsByHost(Hosts{9, 1, 9, 9}) == std::vector{0, 3, 1, 2});
}

}  // namespace laneway
