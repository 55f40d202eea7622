#include "runtime/seating.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <numeric>
#include <set>
#include <string>

namespace laneway {

// Containers on different machines may share a name, but not a boot.
uint64_t hostId(Settings& settings) {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return std::hash<std::string>()(settings.text("NCCL_HOSTID").value_or(name.data() + boot));
}

bool groupedByHost(std::span<const uint64_t> hosts) {
  std::set<uint64_t> seen;
  for (size_t rank = 0; rank < hosts.size(); ++rank) {
    if (!seen.insert(hosts[rank]).second && hosts[rank] != hosts[rank - 1]) return false;
  }
  return true;
}

std::vector<int> seatsByHost(std::span<const uint64_t> hosts) {
  std::map<uint64_t, int> firstRanks;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) firstRanks.try_emplace(hosts[rank], rank);
  std::vector<int> ranks(hosts.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::sort(ranks, {}, [&](int rank) { return std::pair(firstRanks[hosts[rank]], rank); });
  std::vector<int> seats(hosts.size());
  for (int seat = 0; seat < std::ssize(ranks); ++seat) seats[ranks[seat]] = seat;
  return seats;
}

Seating::Seating(const Communicator& comm, const Topology& topology, Mailbox& mailbox)
    : callers_(comm), topology_(topology), seats_(topology.ranks) {
  std::iota(seats_.begin(), seats_.end(), 0);
  if (topology.teams() == 1) return;
  Settings settings;
  const std::vector<uint64_t> hosts = mailbox.exchange(hostId(settings));
  if (groupedByHost(hosts)) return;

  std::vector<int> seats = seatsByHost(hosts);
  const auto split = std::make_shared<ncclComm_t>();
  comm.run("order the ranks by host", [split, seat = seats[topology.rank]](ncclComm_t known) {
    return nccl().ncclCommSplit(known, 0, seat, split.get(), nullptr);
  });
  own_.reset(new Communicator(comm.child(*split)));
  const Topology grouped = topologyOf(*own_);
  // One NVLink domain may span several hosts, and then the caller's order may be the better one.
  if (grouped.teamSize <= topology.teamSize) {
    own_.reset();
    return;
  }
  topology_ = grouped;
  seats_ = std::move(seats);
}

}  // namespace laneway
