#include "runtime/compiler.h"

#include <fmt/ranges.h>
#include <nvrtc.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "runtime/driver_api.h"
#include "runtime/embedded_sources.h"
#include "runtime/error.h"
#include "runtime/format.h"
#include "runtime/nccl_api.h"
#include "runtime/settings.h"
#include "runtime/shared_library.h"

namespace laneway {
namespace {

constexpr int kNewestMajor = 13;
constexpr std::pair kOldestVersion{12, 8};

std::vector<std::string> nvrtcFiles(int major) {
  const std::string name = formatted("libnvrtc.so.{}", major);
  std::vector<std::string> files{name};
  Settings settings;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto toolkit = settings.text(variable)) files.push_back(*toolkit + "/lib64/" + name);
  }
  files.push_back("/usr/local/cuda/lib64/" + name);
  return files;
}

std::pair<int, int> versionOf(const SharedLibrary& library) {
  std::pair<int, int> version;
  library.find<decltype(nvrtcVersion)>("nvrtcVersion")(&version.first, &version.second);
  return version;
}

// A driver loads no cubin from a later major version than its own. Of the others the latest knows the most GPUs. The
// process may have another NVRTC for its own use, and this one then loads beside it.
SharedLibrary loadNvrtc() {
  constexpr const char* kAdvice =
      "Install the NVRTC of the driver's CUDA and put its folder on LD_LIBRARY_PATH, or set CUDA_HOME.";
  const int wanted =
      std::clamp(installedDriverVersion().value_or(1000 * kNewestMajor) / 1000, kOldestVersion.first, kNewestMajor);
  std::vector<std::string> files = nvrtcFiles(wanted);
  std::ranges::copy(nvrtcFiles(wanted == kNewestMajor ? kOldestVersion.first : kNewestMajor),
                    std::back_inserter(files));
  const auto suits = [&](const SharedLibrary& library) {
    return versionOf(library) >= kOldestVersion && versionOf(library).first <= wanted;
  };
  const SharedLibrary found("nvrtcVersion", files, kAdvice);
  const auto [major, minor] = versionOf(found);
  if (major == wanted && suits(found)) return found;
  for (const std::string& file : files) {
    const auto beside = found.replacedBy({file});
    if (beside && suits(*beside) && (!suits(found) || versionOf(*beside).first > major)) return *beside;
  }
  requireUsage(suits(found), "found NVRTC {}.{}, but Laneway needs one from {}.{} to {}.x. {}", major, minor,
               kOldestVersion.first, kOldestVersion.second, wanted, kAdvice);
  return found;
}

struct NvrtcApi {
  SharedLibrary library = loadNvrtc();
  LANEWAY_IMPORT(nvrtcGetErrorString);
  LANEWAY_IMPORT(nvrtcCreateProgram);
  LANEWAY_IMPORT(nvrtcDestroyProgram);
  LANEWAY_IMPORT(nvrtcCompileProgram);
  LANEWAY_IMPORT(nvrtcGetProgramLogSize);
  LANEWAY_IMPORT(nvrtcGetProgramLog);
  LANEWAY_IMPORT(nvrtcGetCUBINSize);
  LANEWAY_IMPORT(nvrtcGetCUBIN);

  std::string version() const {
    const auto [major, minor] = versionOf(library);
    return formatted("{}.{}", major, minor);
  }
};

const NvrtcApi& nvrtc() {
  static const NvrtcApi api = [] {
    const NvrtcApi loaded;
    // NVRTC opens this by its bare name, which fails if its own folder is not on the loader's path.
    loaded.library.loadNeighbour("libnvrtc-builtins.so." + loaded.version());
    return loaded;
  }();
  return api;
}

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) fail(ncclInternalError, "NVRTC failed: {}.", nvrtc().nvrtcGetErrorString(result));
}

// The entries of a program are optimized on up to six threads. From Blackwell on, FP4 needs a target for one GPU alone.
std::vector<std::string> optionsFor(const Program& program) {
  std::vector<std::string> options{
      formatted("--gpu-architecture=sm_{}{}", program.architecture, program.architecture >= 100 ? "a" : ""),
      "--std=c++20",
      "--device-as-default-execution-space",
      "--no-source-include",
      "--split-compile=6",
      formatted("-DLANEWAY_ARCH={}", program.actsAs.value_or(program.architecture))};
  // Its own cache would start CUDA, and keep a second copy of each program.
  if (versionOf(nvrtc().library) >= std::pair(12, 9)) options.emplace_back("--no-cache");
  options.insert(options.end(), program.options.begin(), program.options.end());
  return options;
}

struct DestroyProgram {
  void operator()(nvrtcProgram program) const { nvrtc().nvrtcDestroyProgram(&program); }
};
using OwnedProgram = std::unique_ptr<std::remove_pointer_t<nvrtcProgram>, DestroyProgram>;

OwnedProgram createProgram(const Program& program) {
  std::vector<const char*> names{"spec.h"};
  std::vector<const char*> texts{program.spec.c_str()};
  for (const auto files :
       {embeddedSources().files, ncclHeadersFor(program.ncclVersion).files, std::span(program.ownFiles)}) {
    for (const SourceFile& file : files) {
      names.push_back(file.name);
      texts.push_back(file.text);
    }
  }
  std::string source;
  for (const std::string& file : program.files) source += formatted("#include \"{}\"\n", file);
  nvrtcProgram created = nullptr;
  check(nvrtc().nvrtcCreateProgram(&created, source.c_str(), "laneway.cu", static_cast<int>(names.size()), texts.data(),
                                   names.data()));
  return OwnedProgram(created);
}

template <class GetSize, class Get>
std::string fetch(const OwnedProgram& program, GetSize getSize, Get get) {
  size_t size = 0;
  check(getSize(program.get(), &size));
  std::string bytes(size, '\0');
  check(get(program.get(), bytes.data()));
  return bytes;
}

}  // namespace

CompilerInfo compilerInfo() { return {nvrtc().version(), nvrtc().library.file()}; }

std::string cacheKey(const Program& program) {
  std::string key = formatted("sources {}\nNCCL {}\nNVRTC {}\n{}\n{}\n{}", embeddedSources().digest,
                              ncclHeadersFor(program.ncclVersion).version, nvrtc().version(),
                              fmt::join(optionsFor(program), " "), fmt::join(program.files, " and "), program.spec);
  for (const SourceFile& file : program.ownFiles) key += formatted("\n{}\n{}", file.name, file.text);
  return key;
}

std::string compile(const Program& program) {
  const NvrtcApi& api = nvrtc();
  const OwnedProgram owned = createProgram(program);
  const std::vector<std::string> options = optionsFor(program);
  std::vector<const char*> arguments;
  arguments.reserve(options.size());
  for (const std::string& option : options) arguments.push_back(option.c_str());
  const nvrtcResult result = api.nvrtcCompileProgram(owned.get(), static_cast<int>(arguments.size()), arguments.data());
  requireUsage(result != NVRTC_ERROR_INVALID_OPTION,
               "NVRTC {} does not know sm_{}. Install one that is as new as the GPU.", api.version(),
               program.architecture);
  if (result != NVRTC_SUCCESS) {
    const std::string log = fetch(owned, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
    fail(ncclInternalError, "NVRTC {} cannot compile {} for sm_{}:\n{}", api.version(),
         fmt::join(program.files, " and "), program.architecture, log.substr(0, log.find('\0')));
  }
  return fetch(owned, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN);
}

}  // namespace laneway
