#include "emulator/scratch_folder.h"
#include "runtime/device.h"
#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/tools/command.h"

namespace laneway {
namespace {

constexpr const char* kShape =
    "--ranks 2 --tokens 20 --hidden 64 --experts 2 --topk 2 --algorithm ll --masks --sms 3 --replicas 1";

// `command` warms, and `where` says where the benchmark then runs.
void checkWarming(const std::string& command, const char* where) {
  const ScratchFolder cache;
  const std::string variable = "NCCL_EP_JIT_CACHE_DIR=" + cache.path().string();
  const auto warm = [&] { return laneway(formatted("{} {}", command, kShape), {variable, "CUDA_VISIBLE_DEVICES="}); };
  CHECK_THAT(warm().output, contains(formatted("compiled {} programs", 2 * embeddedSources().nccls.size())));
  CHECK_THAT(warm().output, contains("compiled 0 programs"));
  CHECK(resultsOf(laneway(formatted("bench --json {} {}", kShape, where), {variable})).at(0)["compiled_programs"] == 0);
}

}  // namespace

TEST_CASE("after warming, a group compiles nothing") {
  checkWarming(formatted("run --emulate -- {} warm", (topFolder() / "tools/laneway").string()), "--emulate");
}

TEST_CASE("after warming without a GPU, a group on one compiles nothing", "[gpu]") {
  if (!hasGpu()) return skip("there is no GPU");
  checkWarming(formatted("warm --arch {}", Device(0).limits().architecture), "--rounds 1");
}

TEST_CASE("warming fails if the kernels do not fit the disk") {
  const ScratchFolder cache;
  const Finished warm =
      runCommand({"env", "NCCL_EP_JIT_CACHE_DIR=" + cache.path().string(), "sh", "-c",
                  formatted("trap '' XFSZ; ulimit -f 16; exec \"$0\" warm {}", kShape), topFolder() / "tools/laneway"});
  CHECK(warm.status == 1);
  CHECK_THAT(warm.output, contains("could not be stored") && !contains("The kernels for"));
}

TEST_CASE("warming refuses what it cannot do") {
  for (const auto& [options, variable, words] : {std::tuple("", "NCCL_EP_JIT_CACHE_DIR=/dev/null", "cannot be opened"),
                                                 {"--arch 75", "A=", "needs sm_80"},
                                                 {"--arch 999", "A=", "does not know sm_999"},
                                                 {"--replicas 24000", "A=", "spare_slots is 24000"}}) {
    const Finished warm = laneway(formatted("warm {}", options), {variable});
    CHECK(warm.status == 1);
    CHECK_THAT(warm.output, contains(words));
  }
}

}  // namespace laneway
