#include "tools/workload/backend.h"

#include <dlfcn.h>

#include <array>
#include <cstdlib>

#include "runtime/error.h"

namespace laneway {
namespace {

constexpr const char* kEmulatorProbe = "lanewayEmulatorSetSeed";

std::filesystem::path programFolder() { return std::filesystem::read_symlink("/proc/self/exe").parent_path(); }

// A build has the file at `built` from the program, and an installation or a pack at `installed`.
std::filesystem::path ownFile(const char* name, const char* built, const char* installed) {
  const auto inBuild = (programFolder() / built / name).lexically_normal();
  return exists(inBuild) ? inBuild : (programFolder() / installed / name).lexically_normal();
}

}  // namespace

std::filesystem::path topFolder() { return programFolder().parent_path(); }

std::filesystem::path libraryFile() { return ownFile("libnccl_ep.so.0", "..", LANEWAY_LIB_DIR); }
std::filesystem::path emulatorFile() {
  return ownFile("liblaneway_emulator.so", "../emulator", LANEWAY_LIB_DIR "/laneway");
}
std::filesystem::path pythonSiteFolder() { return ownFile("site", "../python/laneway", LANEWAY_PACKAGE_DIR); }

void useEmulator() {
  if (dlopen(emulatorFile().c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr) {
    fail(ncclSystemError, "cannot load the emulator: {}.", dlerror());
  }
}

bool onEmulator() { return deviceName(0) == "Laneway emulator"; }

bool hasGpu() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr || dlsym(library, kEmulatorProbe) != nullptr) return false;
  const auto init = reinterpret_cast<decltype(&cuInit)>(dlsym(library, "cuInit"));
  return init != nullptr && init(0) == CUDA_SUCCESS;
}

int deviceCount() {
  int count = 0;
  check(programApi().cuDeviceGetCount(&count), "count the GPUs");
  return count;
}

int ranksPerDevice(int ranks) { return (ranks + deviceCount() - 1) / deviceCount(); }

std::string deviceName(int device) {
  std::array<char, 256> name{};
  check(programApi().cuDeviceGetName(name.data(), name.size(), device), "name the GPU");
  return name.data();
}

size_t freeDeviceBytes() {
  size_t free = 0;
  size_t total = 0;
  check(programApi().cuMemGetInfo(&free, &total), "measure device memory");
  return free;
}

void prepareRanks(bool oneMachine, bool fewCtas) {
  if (oneMachine) setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);
  if (fewCtas) setenv("NCCL_MAX_CTAS", "4", /*overwrite=*/0);
  // Ranks that share a GPU need a hardware queue each, and cannot use multicast.
  for (const auto& [name, value] : {std::pair("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
                                    {"CUDA_DEVICE_MAX_CONNECTIONS", "32"},
                                    {"NCCL_NVLS_ENABLE", "0"}}) {
    setenv(name, value, /*overwrite=*/0);
  }
}

const ProgramApi& programApi() {
  static const ProgramApi api;
  return api;
}

const EmulatorApi& emulatorApi() {
  static const EmulatorApi api;
  return api;
}

}  // namespace laneway
