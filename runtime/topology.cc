#include "runtime/topology.h"

#include <algorithm>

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

}  // namespace laneway
