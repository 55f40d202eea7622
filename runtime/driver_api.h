// The CUDA Driver API calls that the library makes.
#pragma once

#include <cuda.h>

#include <optional>
#include <string>
#include <string_view>

#include "runtime/shared_library.h"

namespace laneway {

struct DriverApi {
  static SharedLibrary load();
  // Fails for a driver that is too old, before the imports that it lacks.
  static int usableVersion(const SharedLibrary& library);

  SharedLibrary library = load();
  int version = usableVersion(library);
  LANEWAY_IMPORT(cuInit);
  LANEWAY_IMPORT(cuGetErrorString);
  LANEWAY_IMPORT(cuDeviceGet);
  LANEWAY_IMPORT(cuDeviceGetAttribute);
  LANEWAY_IMPORT(cuDeviceGetUuid);
  LANEWAY_IMPORT(cuDevicePrimaryCtxRetain);
  LANEWAY_IMPORT(cuDevicePrimaryCtxRelease);
  LANEWAY_IMPORT(cuCtxGetCurrent);
  LANEWAY_IMPORT(cuCtxSetCurrent);
  LANEWAY_IMPORT(cuCtxGetId);
  LANEWAY_IMPORT(cuCtxGetDevice);
  LANEWAY_IMPORT(cuGreenCtxGetDevResource);
  LANEWAY_IMPORT(cuCtxSynchronize);
  LANEWAY_IMPORT(cuMemAlloc);
  LANEWAY_IMPORT(cuMemFree);
  LANEWAY_IMPORT(cuMemCreate);
  LANEWAY_IMPORT(cuMemAddressReserve);
  LANEWAY_IMPORT(cuMemMap);
  LANEWAY_IMPORT(cuMemSetAccess);
  LANEWAY_IMPORT(cuMemHostAlloc);
  LANEWAY_IMPORT(cuMemFreeHost);
  LANEWAY_IMPORT(cuPointerGetAttribute);
  LANEWAY_IMPORT(cuMemcpyAsync);
  LANEWAY_IMPORT(cuMemsetD32Async);
  LANEWAY_IMPORT(cuStreamCreate);
  LANEWAY_IMPORT(cuStreamDestroy);
  LANEWAY_IMPORT(cuStreamSynchronize);
  LANEWAY_IMPORT(cuStreamQuery);
  LANEWAY_IMPORT(cuStreamGetGreenCtx);
  LANEWAY_IMPORT(cuStreamGetCaptureInfo);
  LANEWAY_IMPORT(cuStreamWaitEvent);
  LANEWAY_IMPORT(cuEventCreate);
  LANEWAY_IMPORT(cuEventDestroy);
  LANEWAY_IMPORT(cuEventRecord);
  LANEWAY_IMPORT(cuThreadExchangeStreamCaptureMode);
  LANEWAY_IMPORT(cuUserObjectCreate);
  LANEWAY_IMPORT(cuGraphRetainUserObject);
  LANEWAY_IMPORT(cuModuleLoadData);
  LANEWAY_IMPORT(cuModuleGetFunction);
  LANEWAY_IMPORT(cuFuncLoad);
  LANEWAY_IMPORT(cuFuncSetAttribute);
  LANEWAY_IMPORT(cuLaunchKernelEx);
};

inline CUdeviceptr devicePointer(const void* at) { return reinterpret_cast<CUdeviceptr>(at); }

// "13.0" for 13000.
std::string cudaVersionText(int version);

// That of the machine's driver, if it has one. It does not start CUDA.
std::optional<int> installedDriverVersion();

// Loads and initializes the driver at first use.
const DriverApi& driver();

// Fails with the driver's words unless `result` is success. `action` completes "cannot ...".
void check(CUresult result, std::string_view action);

}  // namespace laneway
