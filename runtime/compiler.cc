#include "runtime/compiler.h"

#include <fmt/ranges.h>
#include <nvrtc.h>

#include <memory>
#include <vector>

#include "runtime/embedded_sources.h"
#include "runtime/error.h"
#include "runtime/format.h"
#include "runtime/settings.h"
#include "runtime/shared_library.h"

namespace laneway {
namespace {

std::vector<std::string> nvrtcFiles() {
  const std::string name = "libnvrtc.so.13";
  std::vector<std::string> files{name};
  Settings settings;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto toolkit = settings.text(variable)) files.push_back(*toolkit + "/lib64/" + name);
  }
  files.push_back("/usr/local/cuda/lib64/" + name);
  return files;
}

struct NvrtcApi {
  SharedLibrary library{"nvrtcVersion", nvrtcFiles(),
                        "Install CUDA 13's NVRTC and put its folder on LD_LIBRARY_PATH, or set CUDA_HOME."};
  LANEWAY_IMPORT(nvrtcVersion);
  LANEWAY_IMPORT(nvrtcGetErrorString);
  LANEWAY_IMPORT(nvrtcCreateProgram);
  LANEWAY_IMPORT(nvrtcDestroyProgram);
  LANEWAY_IMPORT(nvrtcCompileProgram);
  LANEWAY_IMPORT(nvrtcGetProgramLogSize);
  LANEWAY_IMPORT(nvrtcGetProgramLog);
  LANEWAY_IMPORT(nvrtcGetCUBINSize);
  LANEWAY_IMPORT(nvrtcGetCUBIN);

  std::string version() const {
    int major = 0;
    int minor = 0;
    nvrtcVersion(&major, &minor);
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

// The entries of a program are optimized on up to six threads.
std::vector<std::string> optionsFor(const Program& program) {
  return {formatted("--gpu-architecture=sm_{}", program.architecture), "--std=c++20",
          "--device-as-default-execution-space", "--no-source-include", "--split-compile=6"};
}

struct DestroyProgram {
  void operator()(nvrtcProgram program) const { nvrtc().nvrtcDestroyProgram(&program); }
};
using OwnedProgram = std::unique_ptr<std::remove_pointer_t<nvrtcProgram>, DestroyProgram>;

OwnedProgram createProgram(const Program& program) {
  std::vector<const char*> names{"spec.h"};
  std::vector<const char*> texts{program.spec.c_str()};
  for (const SourceFile& file : embeddedSources().files) {
    names.push_back(file.name);
    texts.push_back(file.text);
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

std::string cacheKey(const Program& program) {
  return formatted("sources {}\nNVRTC {}\n{}\n{}\n{}", embeddedSources().digest, nvrtc().version(),
                   fmt::join(optionsFor(program), " "), fmt::join(program.files, " and "), program.spec);
}

std::string compile(const Program& program) {
  const NvrtcApi& api = nvrtc();
  const OwnedProgram owned = createProgram(program);
  const std::vector<std::string> options = optionsFor(program);
  std::vector<const char*> arguments;
  arguments.reserve(options.size());
  for (const std::string& option : options) arguments.push_back(option.c_str());
  if (api.nvrtcCompileProgram(owned.get(), static_cast<int>(arguments.size()), arguments.data()) != NVRTC_SUCCESS) {
    const std::string log = fetch(owned, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
    fail(ncclInternalError, "NVRTC {} cannot compile {} for sm_{}:\n{}", api.version(),
         fmt::join(program.files, " and "), program.architecture, log.substr(0, log.find('\0')));
  }
  return fetch(owned, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN);
}

}  // namespace laneway
