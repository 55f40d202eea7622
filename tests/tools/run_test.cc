#include "emulator/scratch_folder.h"
#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/tools/command.h"

namespace laneway {

namespace fs = std::filesystem;

TEST_CASE("a program that is run gets Laneway first, and its arguments and status stay its own") {
  const std::string other = topFolder() / "tests/libfaulty_library.so";
  const Finished run = runCommand({"env", "LD_PRELOAD=" + other, topFolder() / "tools/laneway", "run", "--", "sh", "-c",
                                   "echo \"$LD_PRELOAD|$1|$2\"; exit 7", "sh", "--help", "a $b; [c,d]"});
  CHECK(run.status == 7);
  CHECK(run.output == formatted("{}:{}|--help|a $b; [c,d]\n", libraryFile().string(), other));
}

TEST_CASE("another NCCL is preloaded from its file or any usual folder, also with blanks in the path") {
  const ScratchFolder scratch;
  const fs::path target = scratch.path() / "a folder";
  const fs::path file = target / "nvidia/nccl/lib/libnccl.so.2";
  fs::create_directories(file.parent_path());
  fs::copy_file(emulatorFile(), file);
  for (const fs::path& given : {target, target / "nvidia/nccl", file.parent_path(), file}) {
    CHECK_THAT(runCommand({topFolder() / "tools/laneway", "run", "--nccl", given, "cat", "/proc/self/maps"}).output,
               contains(file.string()) && contains("libnccl_ep.so"));
  }
}

TEST_CASE("what cannot be run is refused with its cause") {
  const ScratchFolder scratch;
  fs::copy_file(emulatorFile(), scratch.path() / "a:b");
  for (const auto& [arguments, status, words] :
       {std::tuple(std::string("-- no-such-program"), 127, "cannot run no-such-program"),
        {"-- /dev/null", 126, "cannot run /dev/null"},
        {"--nccl nowhere -- true", 1, "holds no libnccl.so.2"},
        {formatted("--nccl {}/a:b -- true", scratch.path().string()), 1, "cannot preload"}}) {
    const Finished run = laneway("run " + arguments);
    CHECK(run.status == status);
    CHECK_THAT(run.output, contains(words));
  }
}

}  // namespace laneway
