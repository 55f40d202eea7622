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

int versionOf(const SharedLibrary& library) {
  int version = 0;
  library.find<decltype(cuDriverGetVersion)>("cuDriverGetVersion")(&version);
  return version;
}

}  // namespace

SharedLibrary DriverApi::load() {
  return {"cuInit", {"libcuda.so.1"}, "Laneway needs an NVIDIA driver for CUDA 12.8 or newer."};
}

std::optional<int> installedDriverVersion() {
  try {
    // The toolkit's stub of the driver gives 0.
    const int version = versionOf(DriverApi::load());
    return version == 0 ? std::nullopt : std::optional(version);
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::string cudaVersionText(int version) { return formatted("{}.{}", version / 1000, version / 10 % 100); }

int DriverApi::usableVersion(const SharedLibrary& library) {
  constexpr int kOldest = 12080;
  const int version = versionOf(library);
  requireUsage(version >= kOldest,
               "the driver supports CUDA {}, but Laneway needs {} or newer. Install driver 570 or later.",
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
