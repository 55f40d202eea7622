// NVRTC's calls, served by the host compiler. It gets the same sources and spec, with the hardware layer replaced.
#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <span>
#include <sstream>
#include <utility>

#include "emulator/module.h"
#include "emulator/scratch_folder.h"
#include "emulator/variables.h"
#include "runtime/embedded_sources.h"
#include "runtime/format.h"

namespace fs = std::filesystem;

struct _nvrtcProgram {  // NOLINT(bugprone-reserved-identifier): NVRTC's name
  std::map<std::string, std::string> files;
  std::string log;
  std::string image;
};

namespace {

constexpr const char* kMainFile = "main.cc";

std::string readFile(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

// The kernel calls back into this library.
std::string ownPath() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&ownPath), &info);
  return fs::absolute(info.dli_fname);
}

std::string kernelFlags() {
  return laneway::formatted("{} -DLANEWAY_WARP_WIDTH={}", LANEWAY_KERNEL_FLAGS, laneway::emulator::warpWidth());
}

std::vector<std::string> commandIn(const fs::path& folder, std::span<const char* const> options) {
  const char* compiler = std::getenv("LANEWAY_EMULATOR_CXX");
  std::vector<std::string> words{compiler == nullptr ? LANEWAY_HOST_COMPILER : compiler};
  std::istringstream flags(kernelFlags());
  for (std::string flag; flags >> flag;) words.push_back(flag);
  for (const std::string_view option : options) {
    if (option.starts_with("-D")) words.emplace_back(option);
  }
  words.insert(words.end(), {"-I", folder, folder / kMainFile, ownPath(), "-o", folder / "kernel.so"});
  return words;
}

bool succeeds(std::vector<std::string> command, const fs::path& log) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw std::system_error(
        error, std::generic_category(),
        laneway::formatted("cannot run {}; LANEWAY_EMULATOR_CXX names another compiler", command[0]));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

bool build(_nvrtcProgram& program, std::span<const char* const> options) {
  const laneway::ScratchFolder folder;
  for (const auto& [name, text] : program.files) {
    fs::create_directories((folder.path() / name).parent_path());
    std::ofstream(folder.path() / name) << text;
  }
  const bool built = succeeds(commandIn(folder.path(), options), folder.path() / "log");
  program.log = readFile(folder.path() / "log");
  if (built) program.image = laneway::emulator::imageOf(readFile(folder.path() / "kernel.so"));
  return built;
}

}  // namespace

// The minor number stands for this emulator's headers and flags. It keeps its programs apart from NVRTC's, and from
// those of other builds, in the kernel cache.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  constexpr int kFirst = 1'000'000'000;
  *major = laneway::emulator::numberIn("LANEWAY_EMULATOR_NVRTC", 13);
  const size_t hash =
      std::hash<std::string>()(laneway::formatted("{} {}", laneway::embeddedSources().digest, kernelFlags()));
  *minor = kFirst + static_cast<int>(hash % kFirst);
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "the emulator refused the call"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/, int headerCount,
                               const char* const* headers, const char* const* headerNames) {
  *program = new _nvrtcProgram;
  auto& files = (*program)->files;
  files[kMainFile] = source;
  for (int index = 0; index < headerCount; ++index) {
    const std::string name = headerNames[index];
    if (name == "spec.h" || name.starts_with("jit_templates/") || name.starts_with("tools/") ||
        name.starts_with("laneway/"))
      files[name] = headers[index];
  }
  for (const laneway::SourceFile& file : laneway::embeddedSources().files) files.try_emplace(file.name, file.text);
  for (const char* layer : {"hardware.cuh", "lsa.cuh", "gin.cuh"}) {
    files[laneway::formatted("jit_templates/hw/{}", layer)] = laneway::formatted("#include \"emulator/{}\"\n", layer);
  }
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete std::exchange(*program, nullptr);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int optionCount, const char* const* options) {
  try {
    if (build(*program, {options, static_cast<size_t>(optionCount)})) return NVRTC_SUCCESS;
  } catch (const std::exception& error) {
    program->log = error.what();
  }
  return NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  *size = program->log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  log[program->log.copy(log, program->log.size())] = '\0';
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  *size = program->image.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  program->image.copy(cubin, program->image.size());
  return NVRTC_SUCCESS;
}
