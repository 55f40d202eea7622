// Whatever cannot work is named with the version found and the one needed, by the doctor and by the library.
#include "emulator/scratch_folder.h"
#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/tools/command.h"

namespace laneway {
namespace {

constexpr const char* kSmallBench = "bench --emulate --ranks 2 --tokens 20 --hidden 64 --experts 2 --topk 2";

Finished emulatedDoctor(std::vector<std::string> variables) {
  return laneway(formatted("run --emulate -- {} doctor", (topFolder() / "tools/laneway").string()),
                 std::move(variables));
}

}  // namespace

TEST_CASE("the doctor shows every part, and the variables in effect") {
  const ScratchFolder cache;
  const Finished doctor = emulatedDoctor({"NCCL_EP_JIT_CACHE_DIR=" + cache.path().string(), "NCCL_EP_COMBINE_SMS= 24",
                                          "LANEWAY_CLIP=maybe", "NCCL_EP_TOKENS_PER_CHUNK=64"});
  CHECK(doctor.status == 0);
  for (const char* words :
       {"Driver     CUDA 13.0", "sm_90, 132 SMs", "NCCL       2.32", "NVRTC      13.", "GIN        none",
        ", 0 programs", "16 SMs for dispatch and 24 for combine", "NCCL_EP_COMBINE_SMS= 24\n",
        "NCCL_EP_TOKENS_PER_CHUNK=64 (no effect)", "Warning: LANEWAY_CLIP='maybe'", "Laneway can run here"}) {
    CHECK_THAT(doctor.output, contains(words));
  }
  CHECK_THAT(emulatedDoctor({"NCCL_EP_JIT_CACHE_DIR=/dev/null"}).output,
             contains("Warning: the kernel cache") && contains("cannot be opened"));
}

TEST_CASE("the doctor finds a GPU in good health", "[gpu]") {
  if (!hasGpu()) return skip("there is no GPU");
  const Finished doctor = laneway("doctor", {"NCCL_SOCKET_IFNAME=lo"});
  CHECK(doctor.status == 0);
  CHECK_THAT(doctor.output, contains("GPUs       0: ") && contains("Laneway can run here"));
}

TEST_CASE("a part that is too old is named with both versions") {
  for (const auto& [variable, found, needed] :
       {std::tuple("LANEWAY_EMULATOR_NCCL=22809", "uses NCCL 2.28.9", "needs 2.3"),
        {"LANEWAY_EMULATOR_DRIVER=12060", "supports CUDA 12.6", "needs 12.8"},
        {"LANEWAY_EMULATOR_CAPABILITY=7", "is sm_70", "needs sm_80"}}) {
    for (const Finished& finished : {emulatedDoctor({variable}), laneway(kSmallBench, {variable})}) {
      CHECK(finished.status == 1);
      CHECK_THAT(finished.output, contains(found) && contains(needed));
    }
  }
}

TEST_CASE("the NVRTC is one whose cubins the driver loads, or is named if there is none") {
  CHECK_THAT(emulatedDoctor({"LANEWAY_EMULATOR_NVRTC=12"}).output, contains("NVRTC      13.0, "));
  const ScratchFolder only;
  for (const char* name : {"libnvrtc.so.12", "libnvrtc.so.13"})
    std::filesystem::create_symlink(emulatorFile(), only.path() / name);
  const auto withDriverFor12 = [&](const char* nvrtc) {
    return emulatedDoctor({"LANEWAY_EMULATOR_DRIVER=12080", nvrtc, "LD_LIBRARY_PATH=" + only.path().string()}).output;
  };
  CHECK_THAT(withDriverFor12("LANEWAY_EMULATOR_NVRTC=12"), contains("NVRTC      12.") && contains("can run here"));
  // The machine may have a toolkit of CUDA 12.
  CHECK_THAT(withDriverFor12("LANEWAY_EMULATOR_NVRTC=13"),
             (contains("found NVRTC 13.") && contains("needs one from 12.8 to 12.x")) || contains("NVRTC      12."));
}

TEST_CASE("a GPU before sm_90 runs the library and the baselines") {
  CHECK_THAT(laneway(kSmallBench + std::string(" --one-sided"), {"LANEWAY_EMULATOR_CAPABILITY=8"}).output,
             contains("Every row was checked") && !contains("not run"));
}

TEST_CASE("an older NCCL gets the structs of its own release") {
  if (embeddedSources().nccls.size() == 1) return skip("the build has no older NCCL");
  for (const auto& [version, headers] : {std::pair(23004, "2.30.4"), {23007, "2.30.7"}, {23102, "2.30.7"}}) {
    const std::string variable = formatted("LANEWAY_EMULATOR_NCCL={}", version);
    if (version != 23007) CHECK_THAT(laneway(kSmallBench, {variable}).output, contains("Every row was checked"));
    CHECK_THAT(emulatedDoctor({variable}).output, contains(formatted("the device headers of {}", headers)));
  }
}

TEST_CASE("a backend of GIN is refused with an NCCL whose headers the build lacks") {
  if (embeddedSources().nccls.size() == 1) return skip("the build has no older NCCL");
  const std::string bench = kSmallBench + std::string(" --team-size 1");
  CHECK_THAT(laneway(bench, {"LANEWAY_EMULATOR_NCCL=23102", "NCCL_GIN_TYPE=5"}).output,
             contains("uses NCCL 2.31.2") && contains("EFA backend this build needs 2.32"));
  CHECK_THAT(laneway(bench, {"LANEWAY_EMULATOR_NCCL=23299", "NCCL_GIN_TYPE=4"}).output,
             contains("uses NCCL 2.32.99") && contains("GPI backend this build needs 2.32"));
}

}  // namespace laneway
