#include <future>

#include "engine/kernel_spec.h"
#include "tests/catch.h"
#include "tests/configs.h"

namespace laneway {

// NVRTC is given no folder, so this also shows that every header is embedded.
TEST_CASE("every template compiles with the real NVRTC") {
  const int architecture = GENERATE(90, 100);
  const bool lowLatency = GENERATE(false, true);
  const bool usual = GENERATE(true, false);
  GroupConfig config =
      usual ? resolvedFor(kDeepSeekV3)
            : resolvedFor({.ranks = 256, .experts = 256}, {{"NCCL_EP_COMM_SMS", "132"}, {"LANEWAY_CLIP", "1"}});
  config.lowLatency = lowLatency;
  config.masks = !usual;
  std::vector<std::future<std::string>> cubins;
  for (const Operation operation : {Operation::kCombine, lowLatency ? Operation::kMask : Operation::kRoute}) {
    cubins.push_back(
        std::async(std::launch::async, compile, programFor(kernelSpecFor(config), operation, architecture)));
  }
  for (auto& future : cubins) {
    const std::string cubin = future.get();
    if (cubin.starts_with("emulated")) return skip("the emulator stands in for NVRTC");
    CHECK(cubin.substr(1, 3) == "ELF");
  }
}

TEST_CASE("the cache key covers the spec and the architecture") {
  const auto keyWith = [](const char* name, const char* value, int architecture) {
    return cacheKey(programFor(kernelSpecFor(resolvedFor({}, {{name, value}})), Operation::kCombine, architecture));
  };
  const std::string plain = keyWith("LANEWAY_CLIP", "0", 90);
  CHECK(keyWith("LANEWAY_CLIP", "0", 90) == plain);
  CHECK(keyWith("LANEWAY_CLIP", "1", 90) != plain);
  CHECK(keyWith("LANEWAY_CLIP", "0", 100) != plain);
  CHECK(keyWith("NCCL_EP_DISPATCH_SMS", "17", 90) != plain);
}

}  // namespace laneway
