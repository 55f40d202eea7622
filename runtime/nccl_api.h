// The NCCL calls that the library makes.
#pragma once

#include <string>
#include <string_view>

#include "runtime/embedded_sources.h"
#include "runtime/nccl_device_host.h"
#include "runtime/shared_library.h"

namespace laneway {

// "2.30.7" for 23007.
std::string ncclVersionText(int version);

// The newest embedded headers that this NCCL serves. Fails if it is older than all.
const NcclHeaders& ncclHeadersFor(int version);

struct NcclApi {
  static SharedLibrary load();
  static int versionOf(const SharedLibrary& library);

  SharedLibrary library = load();
  int version = versionOf(library);
  // Before the imports, which an older NCCL lacks.
  const NcclHeaders& headers = ncclHeadersFor(version);
  LANEWAY_IMPORT(ncclGetErrorString);
  LANEWAY_IMPORT(ncclCommGetAsyncError);
  LANEWAY_IMPORT(ncclCommQueryProperties);
  LANEWAY_IMPORT(ncclCommSplit);
  LANEWAY_IMPORT(ncclCommDestroy);
  LANEWAY_IMPORT(ncclAllGather);
  LANEWAY_IMPORT(ncclMemAlloc);
  LANEWAY_IMPORT(ncclMemFree);
  LANEWAY_IMPORT(ncclCommWindowRegister);
  LANEWAY_IMPORT(ncclCommWindowDeregister);
  LANEWAY_IMPORT(ncclWinGetUserPtr);
  LANEWAY_IMPORT(ncclGetLsaDevicePointer);
  LANEWAY_IMPORT(ncclDevCommCreate);
  LANEWAY_IMPORT(ncclDevCommDestroy);
};

const NcclApi& nccl();

// Fails with NCCL's code and words unless `result` is success. `action` completes "cannot ...".
void check(ncclResult_t result, std::string_view action);

}  // namespace laneway
