// Another libnccl_ep.so, loaded beside this one.
#pragma once

#include <filesystem>
#include <memory>

#include "tools/baselines/contender.h"
#include "tools/workload/layer.h"

namespace laneway {

// The calls that the benchmark makes. They leave out ncclEpCreateHandle, which may make further calls by their public
// names and so reach Laneway.
struct OtherLibrary {
  explicit OtherLibrary(const std::filesystem::path& file);

  std::string version() const;

  SharedLibrary library;
  LANEWAY_IMPORT(ncclEpGetVersion);
  LANEWAY_IMPORT(ncclEpCreateGroup);
  LANEWAY_IMPORT(ncclEpGroupDestroy);
  LANEWAY_IMPORT(ncclEpInitHandle);
  LANEWAY_IMPORT(ncclEpUpdateHandle);
  LANEWAY_IMPORT(ncclEpHandleDestroy);
  LANEWAY_IMPORT(ncclEpDispatch);
  LANEWAY_IMPORT(ncclEpCombine);
  LANEWAY_IMPORT(ncclEpComplete);
};

// Collective. Makes a group and a handle, and the first of each call, with the layer's tensors. In high
// throughput the counters go to the Update, or to the dispatch, which lets a library fuse the two.
std::unique_ptr<Contender> runWith(const OtherLibrary& library, const Rank& rank, Layer& layer,
                                   const ncclEpGroupConfig_t& config, bool countersInDispatch);

}  // namespace laneway
