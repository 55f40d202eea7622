// The entry points of nccl_ep.h. An out-pointer is written only on success.
#pragma GCC visibility push(default)
#include <nccl_ep.h>
#pragma GCC visibility pop

#include <memory>

#include "engine/api/boundary.h"
#include "engine/api/compatibility.h"
#include "engine/ht/algorithm.h"
#include "engine/ll/algorithm.h"

namespace laneway {
namespace {

constexpr unsigned kMaxDimensions = 64;

// The ranks that may make a call.
enum class Caller : uint8_t { kAny, kAttention, kExpert };

Handle& handleFor(ncclEpHandle_t given, Caller caller) {
  Handle& handle = required(given);
  if (caller == Caller::kAny) return handle;
  const Group& group = handle.group();
  requireUsage(group.config().attentionRanks != 0, "this call needs a group with num_attn_ranks.");
  requireUsage(group.hasExperts() == (caller == Caller::kExpert),
               "this call is for {} ranks, but rank {} is none: num_attn_ranks is {}.",
               caller == Caller::kExpert ? "expert" : "attention", group.peers().rank, group.config().attentionRanks);
  return handle;
}

ncclResult_t dispatchAs(const char* call, Caller caller, ncclEpHandle_t given, const ncclEpDispatchInputs_t* inputs,
                        const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layoutInfo,
                        const ncclEpDispatchConfig_t* config, CUstream stream) {
  return guarded(call, Operation::kDispatch, given, [&] {
    Handle& handle = handleFor(given, caller);
    handle.dispatch(withRecipe({inputs, outputs, layoutInfo, config}, handle.group().config()), stream);
  });
}

ncclResult_t combineAs(const char* call, Caller caller, ncclEpHandle_t given, const ncclEpCombineInputs_t* inputs,
                       const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config, CUstream stream) {
  return guarded(call, Operation::kCombine, given, [&] {
    Handle& handle = handleFor(given, caller);
    handle.combine(withRecipe(CombineArguments(inputs, outputs, config), handle.group().config()), stream);
  });
}

Group& maskedGroup(ncclEpGroup_t given) {
  Group& group = required(given, "ep_group");
  requireUsage(group.config().masks, "this call needs a low-latency group with enable_mask.");
  return group;
}

}  // namespace

void createGroup(ncclEpGroup_t* made, ncclComm_t comm, const ncclEpGroupConfig_t* config,
                 const lanewayGroupOptions_t* options) {
  const auto readRequest = [&] {
    required(made, "ep_group");
    return GroupRequest{readStruct(config, "config", NCCL_EP_GROUP_CONFIG_V1_SIZE),
                        options == nullptr ? lanewayGroupOptions_t{} : sized(options, "options")};
  };
  if (comm == nullptr) readRequest();
  require(comm != nullptr, "comm is NULL, but it is required.");
  auto group = std::make_unique<ncclEpGroup>(comm, readRequest, algorithmFor);
  *made = group.release();
}

}  // namespace laneway

using namespace laneway;  // NOLINT(google-build-using-namespace): the entry points must be global

ncclResult_t ncclEpGetVersion(int* version) {
  return guarded(__func__, [&] { required(version, "version") = NCCL_EP_VERSION_CODE; });
}

ncclResult_t ncclEpTensorAlloc(ncclEpTensor_t** tensor, unsigned int ndim, ncclDataType_t datatype, const size_t* sizes,
                               const ncclEpTensorAllocConfig_t* config) {
  return guarded(__func__, [&] {
    readOptionalStruct(config, "config", NCCL_EP_TENSOR_ALLOC_CONFIG_V1_SIZE);
    ncclEpTensor_t*& made = required(tensor, "tensor");
    require(ndim >= 1 && ndim <= kMaxDimensions, "ndim is {}, but it must be from 1 to the limit of {}.", ndim,
            kMaxDimensions);
    made = allocateDescriptor(readEnum(datatype, "datatype", ncclFloat4x2), {&required(sizes, "sizes"), ndim});
  });
}

ncclResult_t ncclEpTensorDestroy(ncclEpTensor_t* tensor) {
  return guarded(__func__, [&] {
    if (tensor != nullptr) destroyDescriptor(tensor);
  });
}

ncclResult_t ncclEpCreateGroup(ncclEpGroup_t* ep_group, ncclComm_t comm, const ncclEpGroupConfig_t* config) {
  return guarded(__func__, [&] { createGroup(ep_group, comm, config, nullptr); });
}

ncclResult_t ncclEpGroupDestroy(ncclEpGroup_t ep_group) {
  return guarded(__func__, [&] {
    if (ep_group != nullptr) ep_group->leave();
    delete ep_group;
  });
}

ncclResult_t ncclEpHandleMemSize(ncclEpGroup_t ep_group, ncclEpLayout_t layout, const ncclEpHandleConfig_t* config,
                                 size_t* size_out, int num_topk) {
  return guarded(__func__, [&] {
    const Group& group = required(ep_group, "ep_group");
    const HandleShape shape = resolveHandleShape(group.config(), layout, config, num_topk);
    required(size_out, "size_out") = group.algorithm().handleBytes(shape);
  });
}

ncclResult_t ncclEpInitHandle(ncclEpHandle_t* handle, ncclEpGroup_t ep_group, ncclEpLayout_t layout,
                              const ncclEpHandleConfig_t* config, int num_topk, const ncclEpTensor_t* handle_mem) {
  return guarded(__func__, [&] {
    ncclEpHandle_t& made = required(handle, "handle");
    Group& group = required(ep_group, "ep_group");
    const HandleShape shape = resolveHandleShape(group.config(), layout, config, num_topk);
    made = opaque(group.algorithm().makeHandle(group, shape, handle_mem));
  });
}

ncclResult_t ncclEpImportHandle(ncclEpHandle_t* handle, ncclEpGroup_t ep_group, ncclEpLayout_t layout,
                                const ncclEpHandleConfig_t* config, const ncclEpHandleState_t* state,
                                const ncclEpTensor_t* handle_mem) {
  return guarded(__func__, [&] {
    ncclEpHandle_t& made = required(handle, "handle");
    Group& group = required(ep_group, "ep_group");
    const auto saved = readStruct(state, "state", NCCL_EP_HANDLE_STATE_V1_SIZE);
    required(handle_mem, "handle_mem");
    requireUsage(!group.config().lowLatency, "only a high-throughput handle can be imported.");
    const Routing routing = importedRouting(saved, group.config());
    auto owned = std::make_unique<ht::Handle>(group, resolveHandleShape(group.config(), layout, config, saved.num_topk),
                                              handle_mem);
    owned->setRouting(routing);
    made = opaque(std::move(owned));
  });
}

ncclResult_t ncclEpUpdateHandle(ncclEpHandle_t handle, const ncclEpTensor_t* topk_idx,
                                const ncclEpLayoutInfo_t* layout_info, cudaStream_t stream) {
  return guarded(__func__, Operation::kRoute, handle, [&] {
    const ncclEpLayoutInfo_t info = readLayoutInfo(layout_info);
    const Tensor ids = readRouting(topk_idx);
    required(handle).update(ids, info, stream);
  });
}

ncclResult_t ncclEpCreateHandle(ncclEpHandle_t* handle, ncclEpGroup_t ep_group, ncclEpLayout_t layout,
                                const ncclEpTensor_t* topk_idx, const ncclEpLayoutInfo_t* layout_info,
                                const ncclEpHandleConfig_t* config, cudaStream_t stream) {
  const ncclResult_t result = guarded(__func__, [&] {
    const ncclEpLayoutInfo_t info = readLayoutInfo(layout_info);
    ncclEpHandle_t& made = required(handle, "handle");
    Group& group = required(ep_group, "ep_group");
    const Tensor ids = readRouting(topk_idx);
    const HandleShape shape = resolveHandleShape(group.config(), layout, config, static_cast<int64_t>(ids.columns()));
    auto owned = group.algorithm().makeHandle(group, shape, nullptr);
    owned->update(ids, info, stream);
    made = opaque(std::move(owned));
  });
  if (result != ncclSuccess && ep_group != nullptr) ep_group->departure().noteRefusal(Operation::kRoute);
  return result;
}

ncclResult_t ncclEpHandleDestroy(ncclEpHandle_t handle) {
  return guarded(__func__, [&] {
    if (handle == nullptr) return;
    requireUsage(!required(handle).hasPendingCall(), "the handle has a call pending. Call ncclEpComplete first.");
    delete handleBehind(handle);
  });
}

ncclResult_t ncclEpDispatch(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                            const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                            const ncclEpDispatchConfig_t* config, cudaStream_t stream) {
  return dispatchAs(__func__, Caller::kAny, handle, inputs, outputs, layout_info, config, stream);
}

ncclResult_t ncclEpAfDispatch(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                              const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                              const ncclEpDispatchConfig_t* config, cudaStream_t stream) {
  return dispatchAs(__func__, Caller::kAttention, handle, inputs, outputs, layout_info, config, stream);
}

ncclResult_t ncclEpAfRecv(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                          const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                          const ncclEpDispatchConfig_t* config, cudaStream_t stream) {
  return dispatchAs(__func__, Caller::kExpert, handle, inputs, outputs, layout_info, config, stream);
}

ncclResult_t ncclEpCombine(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                           const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                           cudaStream_t stream) {
  return combineAs(__func__, Caller::kAny, handle, inputs, outputs, config, stream);
}

ncclResult_t ncclEpAfCombine(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                             const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                             cudaStream_t stream) {
  return combineAs(__func__, Caller::kAttention, handle, inputs, outputs, config, stream);
}

ncclResult_t ncclEpAfReturn(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                            const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                            cudaStream_t stream) {
  return combineAs(__func__, Caller::kExpert, handle, inputs, outputs, config, stream);
}

ncclResult_t ncclEpComplete(ncclEpHandle_t handle, const ncclEpCompleteConfig_t* config, cudaStream_t stream) {
  return guarded(__func__, [&] {
    readOptionalStruct(config, "config", NCCL_EP_COMPLETE_CONFIG_V1_SIZE);
    required(handle).complete(stream);
  });
}

ncclResult_t ncclEpMaskQuery(ncclEpGroup_t ep_group, int* mask_status, cudaStream_t stream) {
  return guarded(__func__, [&] {
    const Group& group = maskedGroup(ep_group);
    ll::queryMask(group, &required(mask_status, "mask_status"), stream);
  });
}

ncclResult_t ncclEpMaskUpdate(ncclEpGroup_t ep_group, const int* mask, cudaStream_t stream) {
  return guarded(__func__, [&] {
    const Group& group = maskedGroup(ep_group);
    ll::updateMask(group, &required(mask, "mask"), stream);
  });
}

ncclResult_t ncclEpMaskClean(ncclEpGroup_t ep_group, cudaStream_t stream) {
  return guarded(__func__, [&] { ll::cleanMask(maskedGroup(ep_group), stream); });
}

ncclResult_t ncclEpGetAsyncError(ncclEpGroup_t ep_group, int* error_out) {
  return guarded(__func__,
                 [&] { required(error_out, "error_out") = maskedGroup(ep_group).watcher().hasMasked() ? 1 : 0; });
}

ncclResult_t ncclEpErrorClear(ncclEpGroup_t ep_group) {
  return guarded(__func__, [&] { maskedGroup(ep_group).watcher().forgetMasked(); });
}
