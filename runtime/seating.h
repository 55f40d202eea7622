// The order in which the library takes the ranks.
//
// NCCL forms teams from runs of consecutive ranks on one host, so a launcher that deals ranks round-robin over the
// hosts would leave NVLink unused. A rank's seat is its number in a communicator whose hosts are such runs.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/mailbox.h"
#include "runtime/settings.h"

namespace laneway {

// Equal in two processes that NCCL takes to be on one host.
uint64_t hostId(Settings& settings);

// Whether each host's ranks are consecutive, in any order of hosts.
bool groupedByHost(std::span<const uint64_t> hosts);

// Each rank's seat. Hosts come in the order of their first ranks, and each keeps the order of its own.
std::vector<int> seatsByHost(std::span<const uint64_t> hosts);

class Seating {
 public:
  // Collective and blocking. It keeps the caller's communicator unless another order gives larger teams.
  Seating(const Communicator& comm, const Topology& topology, Mailbox& mailbox);

  const Communicator& comm() const { return own_ ? *own_ : callers_; }
  // Of that communicator, so its `rank` is this rank's seat.
  const Topology& topology() const { return topology_; }
  std::span<const int> seats() const { return seats_; }
  bool reordered() const { return own_ != nullptr; }

 private:
  struct DestroyComm {
    void operator()(Communicator* comm) const { std::unique_ptr<Communicator>(comm)->destroy(); }
  };

  Communicator callers_;
  std::unique_ptr<Communicator, DestroyComm> own_;
  Topology topology_;
  std::vector<int> seats_;
};

}  // namespace laneway
