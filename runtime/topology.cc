#include "runtime/topology.h"

#include <algorithm>

#include "runtime/error.h"

namespace laneway {

Topology topologyOf(ncclComm_t comm) {
  ncclCommProperties_t properties{};
  properties.size = sizeof(properties);
  properties.magic = NCCL_API_MAGIC;
  properties.version = NCCL_VERSION_CODE;
  check(nccl().ncclCommQueryProperties(comm, &properties), "query the communicator");
  return {{.ranks = properties.nRanks,
           .teamSize = properties.nRanks / std::max(properties.nLsaTeams, 1),
           .fullGin = properties.ginType,
           .railGin = properties.railedGinType},
          properties.rank,
          properties.cudaDev,
          properties.commHash,
          properties.deviceApiSupport};
}

void requireDeviceApi(const Topology& topology) {
  requireUsage(
      topology.teams() == 1 || topology.fullGin != NCCL_GIN_TYPE_NONE || topology.railGin != NCCL_GIN_TYPE_NONE,
      "the ranks form {} LSA teams of {}, but NCCL has no GIN to connect them. It needs a NIC with GPUDirect "
      "RDMA and NCCL_GIN_ENABLE left on; NCCL_DEBUG=INFO shows what it found.",
      topology.teams(), topology.teamSize);
  requireUsage(topology.hasDeviceApi,
               "the communicator does not support NCCL's device API. It needs GPUs with peer access, "
               "NCCL_CUMEM_ENABLE left on and, across hosts, GIN.");
}

}  // namespace laneway
