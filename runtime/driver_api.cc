#include "runtime/driver_api.h"

#include "runtime/error.h"

namespace laneway {
namespace {

[[noreturn]] void failWith(const DriverApi& api, CUresult result, std::string_view action) {
  const char* text = nullptr;
  api.cuGetErrorString(result, &text);
  fail(ncclUnhandledCudaError, "cannot {}: {} (CUDA error {}).", action, text == nullptr ? "unknown error" : text,
       static_cast<int>(result));
}

}  // namespace

std::string cudaVersionText(int version) { return formatted("{}.{}", version / 1000, version / 10 % 100); }

int DriverApi::usableVersion(const SharedLibrary& library) {
  constexpr int kOldest = 13000;
  int version = 0;
  library.find<decltype(cuDriverGetVersion)>("cuDriverGetVersion")(&version);
  requireUsage(version >= kOldest,
               "the driver supports CUDA {}, but Laneway needs {} or newer. Install driver 580 or later.",
               cudaVersionText(version), cudaVersionText(kOldest));
  return version;
}

const DriverApi& driver() {
  static const DriverApi api = [] {
    const DriverApi loaded;
    if (const CUresult result = loaded.cuInit(0); result != CUDA_SUCCESS) failWith(loaded, result, "start CUDA");
    return loaded;
  }();
  return api;
}

void check(CUresult result, std::string_view action) {
  if (result != CUDA_SUCCESS) failWith(driver(), result, action);
}

}  // namespace laneway
