// How the ranks of a communicator are connected.
#pragma once

#include <cstdint>

#include "runtime/communicator.h"
#include "runtime/gin_backend.h"

namespace laneway {

// The part that is the same on all ranks.
struct Wiring {
  int ranks = 0;
  int teamSize = ranks;
  GinBackend fullGin = GinBackend::kNone;  // the backend that connects every pair of ranks
  GinBackend railGin = GinBackend::kNone;  // and those with the same place in their teams
  int ncclVersion = NCCL_VERSION_CODE;
  int gpus = ranks;  // fewer if ranks share them, which NCCL does not tell

  int teams() const { return ranks / teamSize; }
};

struct Topology : Wiring {
  int rank = 0;
  int device = 0;
  uint64_t commHash = 0;  // tells this communicator from the others of the process
  bool hasDeviceApi = false;
};

Topology topologyOf(const Communicator& communicator);

// Fails, with what is missing, unless kernels can reach every rank. All ranks get the same answer.
void requireDeviceApi(const Topology& topology);

}  // namespace laneway
