#include "runtime/nccl_api.h"

#include "runtime/error.h"

namespace laneway {

std::string ncclVersionText(int version) {
  return formatted("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

const NcclHeaders& ncclHeadersFor(int version) {
  const std::span<const NcclHeaders> known = embeddedSources().nccls;
  for (const NcclHeaders& headers : known) {
    if (headers.version <= version) return headers;
  }
  fail(
      ncclInvalidUsage,
      "the process uses NCCL {}, but this build needs {} or newer. Install a newer NCCL, and if the program brings its "
      "own, start it with `laneway run --nccl FOLDER`.",
      ncclVersionText(version), ncclVersionText(known.back().version));
}

SharedLibrary NcclApi::load() {
  return {"ncclGetVersion", {"libnccl.so.2"}, "Install NCCL, and put its lib folder on LD_LIBRARY_PATH."};
}

int NcclApi::versionOf(const SharedLibrary& library) {
  int version = 0;
  library.find<decltype(ncclGetVersion)>("ncclGetVersion")(&version);
  return version;
}

const NcclApi& nccl() {
  static const NcclApi api;
  return api;
}

void check(ncclResult_t result, std::string_view action) {
  if (result != ncclSuccess) fail(result, "cannot {}: {}.", action, nccl().ncclGetErrorString(result));
}

}  // namespace laneway
