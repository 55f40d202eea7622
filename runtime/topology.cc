#include "runtime/topology.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/settings.h"

namespace laneway {
namespace {

// An older NCCL gives no hash. Ranks must then know each other only if they may share a GPU.
uint64_t hashOf(ncclComm_t comm, const auto& properties) {
  if constexpr (requires { properties.commHash; }) {
    if (properties.commHash != 0) return properties.commHash;
  }
  return Settings().flag("NCCL_MULTI_RANK_GPU_ENABLE", false) ? properties.nRanks : reinterpret_cast<uintptr_t>(comm);
}

}  // namespace

Topology topologyOf(const Communicator& communicator) {
  communicator.settle("query the communicator");
  ncclComm_t comm = communicator.get();
  ncclCommProperties_t properties{};
  properties.size = nccl().headers.propertiesBytes;
  properties.magic = NCCL_API_MAGIC;
  properties.version = nccl().headers.version;
  check(nccl().ncclCommQueryProperties(comm, &properties), "query the communicator");
  return {{.ranks = properties.nRanks,
           .teamSize = properties.nRanks / std::max(properties.nLsaTeams, 1),
           .fullGin = static_cast<GinBackend>(properties.ginType),
           .railGin = static_cast<GinBackend>(properties.railedGinType),
           .ncclVersion = nccl().version},
          properties.rank,
          properties.cudaDev,
          hashOf(comm, properties),
          properties.deviceApiSupport};
}

void requireDeviceApi(const Topology& topology) {
  requireUsage(topology.teams() == 1 || topology.fullGin != GinBackend::kNone || topology.railGin != GinBackend::kNone,
               "the ranks form {} LSA teams of {}, but NCCL has no GIN to connect them. It needs a NIC with GPUDirect "
               "RDMA and NCCL_GIN_ENABLE left on; NCCL_DEBUG=INFO shows what it found.",
               topology.teams(), topology.teamSize);
  requireUsage(topology.hasDeviceApi,
               "the communicator does not support NCCL's device API. It needs GPUs with peer access, "
               "NCCL_CUMEM_ENABLE left on and, across hosts, GIN.");
}

}  // namespace laneway
