// Owners of the library's objects, and checks that throw.
#pragma once

#include <laneway/extensions.h>
#include <laneway/inspect.h>

#include <memory>

#include "runtime/error.h"
#include "tools/workload/rank.h"
#include "tools/workload/workload.h"

namespace laneway {

// Fails with the message unless the condition holds.
template <class... Args>
void expect(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) fail(ncclInternalError, format, std::forward<Args>(args)...);
}

inline void expectSuccess(ncclResult_t result) {
  if (result != ncclSuccess) throw Error(result, lanewayGetLastError());
}

// Destroying a group waits for the device and so for the peers, which a failing rank must not do before it reports.
struct DestroyGroup {
  void operator()(ncclEpGroup_t group) const {
    if (std::uncaught_exceptions() == 0) ncclEpGroupDestroy(group);
  }
};
using OwnedGroup = std::unique_ptr<ncclEpGroup, DestroyGroup>;

struct DestroyHandle {
  void operator()(ncclEpHandle_t handle) const { ncclEpHandleDestroy(handle); }
};
using OwnedHandle = std::unique_ptr<ncclEpHandle, DestroyHandle>;

inline OwnedGroup createGroup(const Rank& rank, const ncclEpGroupConfig_t& config) {
  ncclEpGroup_t group = nullptr;
  expectSuccess(ncclEpCreateGroup(&group, rank.comm(), &config));
  return OwnedGroup(group);
}

inline OwnedGroup createGroup(const Rank& rank, const ncclEpGroupConfig_t& config,
                              const lanewayGroupOptions_t& options) {
  ncclEpGroup_t group = nullptr;
  expectSuccess(lanewayCreateGroup(&group, rank.comm(), &config, &options));
  return OwnedGroup(group);
}

inline ncclEpHandleConfig_t handleConfigFor(const Shape& shape) {
  ncclEpHandleConfig_t config = NCCL_EP_HANDLE_CONFIG_INIT;
  config.dispatch_output_per_expert_alignment = shape.alignment;
  return config;
}

inline OwnedHandle initHandle(const OwnedGroup& group, const Shape& shape, const ncclEpTensor_t* memory = nullptr) {
  const ncclEpHandleConfig_t config = handleConfigFor(shape);
  ncclEpHandle_t handle = nullptr;
  const lanewayHandleOptions_t packed{.size = sizeof(packed), .max_tokens = 0, .source_columns = 0, .packed = 1};
  expectSuccess(shape.packed
                    ? lanewayInitHandle(&handle, group.get(), shape.layout(), &config, &packed, shape.topk, memory)
                    : ncclEpInitHandle(&handle, group.get(), shape.layout(), &config, shape.topk, memory));
  return OwnedHandle(handle);
}

inline lanewayGroupInfo_t infoOf(const OwnedGroup& group) {
  lanewayGroupInfo_t info{};
  info.size = sizeof(info);
  expectSuccess(lanewayGetGroupInfo(group.get(), &info));
  return info;
}

inline lanewayGroupStatus_t statusOf(const OwnedGroup& group) {
  lanewayGroupStatus_t status{};
  status.size = sizeof(status);
  expectSuccess(lanewayGetGroupStatus(group.get(), &status));
  return status;
}

}  // namespace laneway
