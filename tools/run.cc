#include "tools/run.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cstring>

#include "runtime/error.h"
#include "tools/workload/backend.h"

namespace laneway {
namespace {

namespace fs = std::filesystem;

void prepend(const char* variable, const std::vector<std::string>& entries) {
  if (entries.empty()) return;
  const char* before = std::getenv(variable);
  const std::string rest = before == nullptr || *before == '\0' ? "" : std::string(":") + before;
  setenv(variable, formatted("{}{}", fmt::join(entries, ":"), rest).c_str(), /*overwrite=*/1);
}

// LD_PRELOAD cannot hold a blank, but LD_LIBRARY_PATH can. Neither has a way to quote the loader's other signs.
void preload(const std::vector<fs::path>& files) {
  std::vector<std::string> names;
  std::vector<std::string> folders;
  for (const fs::path& file : files) {
    const std::string text = file.string();
    require(is_regular_file(file), "{} is missing. Install Laneway again.", text);
    require(text.find_first_of(":;$") == std::string::npos,
            "the loader cannot preload {}, whose path has one of : ; $. Move it.", text);
    const bool blanks = text.find(' ') != std::string::npos;
    names.push_back(blanks ? file.filename() : file);
    if (blanks) folders.push_back(file.parent_path());
  }
  prepend("LD_PRELOAD", names);
  prepend("LD_LIBRARY_PATH", folders);
}

// `given` may be the library, its folder, an installation, or the target of a pip install.
fs::path ncclIn(const fs::path& given) {
  if (is_regular_file(given)) return absolute(given);
  for (const char* folder : {"", "lib", "lib64", "nvidia/nccl/lib"}) {
    if (const fs::path file = given / folder / "libnccl.so.2"; is_regular_file(file)) return absolute(file);
  }
  fail(ncclInvalidArgument, "--nccl is {}, which is no file and holds no libnccl.so.2.", given.string());
}

// Transformer Engine opens the library by its path, and looks in $NCCL_EP_HOME/lib first. Where the library's folder
// has another name, the emulator's has a link to it.
fs::path homeOf(const fs::path& library) {
  return (library.parent_path().filename() == "lib" ? library.parent_path() : emulatorFile()).parent_path();
}

}  // namespace

RunCommand::RunCommand(CLI::App& app) {
  CLI::Option* nccl =
      app.add_option("--nccl", nccl_, "A libnccl.so.2, or a folder with one, in place of the program's own NCCL");
  app.add_flag("--emulate", emulate_, "Run the kernels on the CPU, on tensors in host memory")->excludes(nccl);
  app.add_option("program", command_, "The program and its arguments, after --")->required();
  app.positionals_at_end();
}

int RunCommand::run() {
  std::vector<fs::path> files{libraryFile()};
  if (!nccl_.empty()) files.push_back(ncclIn(nccl_));
  if (emulate_) {
    files.push_back(emulatorFile());
    setenv("LANEWAY_EMULATOR_HOST_MEMORY", "1", /*overwrite=*/0);
    setenv("TRITON_INTERPRET", "1", /*overwrite=*/0);
  }
  preload(files);
  setenv("NCCL_EP_HOME", homeOf(libraryFile()).c_str(), /*overwrite=*/1);
  if (const fs::path site = pythonSiteFolder(); is_directory(site)) prepend("PYTHONPATH", {site});
  std::vector<char*> words;
  words.reserve(command_.size() + 1);
  for (std::string& word : command_) words.push_back(word.data());
  words.push_back(nullptr);
  execvp(words[0], words.data());
  const int cause = errno;
  printTo(stderr, "laneway: cannot run {}: {}.\n", command_[0], std::strerror(cause));
  constexpr int kNotRunnable = 126;
  constexpr int kNotFound = 127;
  return cause == ENOENT ? kNotFound : kNotRunnable;
}

}  // namespace laneway
