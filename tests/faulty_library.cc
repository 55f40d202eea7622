// A libnccl_ep.so for `laneway bench --against`. It is Laneway, but for the fault that LANEWAY_TEST_FAULT names.
#include <dlfcn.h>
#include <nccl_ep.h>

#include <cstdlib>
#include <string_view>

namespace {

constexpr int kVersion = 90807;
// Keeps the link to Laneway, through which the benchmark finds the other functions.
[[gnu::used]] const auto kLink = &ncclEpCreateGroup;

bool hasFault(std::string_view name) {
  const char* fault = std::getenv("LANEWAY_TEST_FAULT");
  return fault != nullptr && fault == name;
}

template <class Function>
Function* laneways(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

template <class Function>
Function* drivers(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name));
}

void awaitUnlessCaptured(CUstream stream) {
  CUstreamCaptureStatus status{};
  drivers<decltype(cuStreamIsCapturing)>("cuStreamIsCapturing")(stream, &status);
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) drivers<decltype(cuStreamSynchronize)>("cuStreamSynchronize")(stream);
}

}  // namespace

ncclResult_t ncclEpGetVersion(int* version) {
  *version = kVersion;
  return ncclSuccess;
}

ncclResult_t ncclEpInitHandle(ncclEpHandle_t* handle, ncclEpGroup_t group, ncclEpLayout_t layout,
                              const ncclEpHandleConfig_t* config, int topk, const ncclEpTensor_t* memory) {
  // A library's calls to its own functions must reach them.
  if (int version = 0; ncclEpGetVersion(&version) != ncclSuccess || version != kVersion) return ncclInternalError;
  if (hasFault("refuses")) return ncclInvalidUsage;
  return laneways<decltype(ncclEpInitHandle)>("ncclEpInitHandle")(handle, group, layout, config, topk, memory);
}

ncclResult_t ncclEpDispatch(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                            const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* info,
                            const ncclEpDispatchConfig_t* config, cudaStream_t stream) {
  if (hasFault("skips-dispatch")) return ncclSuccess;
  ncclEpLayoutInfo_t changed = info == nullptr ? NCCL_EP_LAYOUT_INFO_INIT : *info;
  if (hasFault("global-ids")) changed.recv_topk_idx_kind = NCCL_EP_EXPERT_ID_GLOBAL;
  return laneways<decltype(ncclEpDispatch)>("ncclEpDispatch")(handle, inputs, outputs, &changed, config, stream);
}

ncclResult_t ncclEpCombine(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                           const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                           cudaStream_t stream) {
  if (hasFault("skips-combine")) return ncclSuccess;
  if (hasFault("blocks")) awaitUnlessCaptured(stream);
  return laneways<decltype(ncclEpCombine)>("ncclEpCombine")(handle, inputs, outputs, config, stream);
}
