#include <cstdlib>
#include <future>

#include "engine/api/compatibility.h"
#include "runtime/format.h"
#include "tests/catch.h"
#include "tests/configs.h"
#include "tools/case.h"

namespace laneway {
namespace {

constexpr std::array kBackends{GinBackend::kProxy, GinBackend::kGdaki, GinBackend::kGpi, GinBackend::kEfa};

bool fullTests() { return std::getenv("LANEWAY_FULL_TESTS") != nullptr; }

GroupConfig acrossTeams(GinBackend backend, bool lowLatency, int architecture) {
  GroupConfig config = resolvedFor({.ranks = 32, .tokens = 128, .hidden = 7168, .experts = 256, .topk = 8});
  config.teamSize = 8;
  config.gin = backend;
  config.lowLatency = lowLatency;
  config.actsAs = config.device.architecture = architecture;
  return config;
}

std::vector<int> knownArchitectures() {
  if (compilerInfo().version == "12.8") return {80, 86, 89, 90, 100, 120};
  return {80, 86, 89, 90, 100, 103, 120, 121};
}

Program programWith(std::string_view entry, const GroupConfig& config) {
  const auto algorithm = algorithmFor(config);
  const std::vector<KernelSpec>& kernels = algorithm->plan().kernels;
  return kernels.at(std::ranges::find(kernels, entry, &KernelSpec::entry) - kernels.begin()).program;
}

// Each cubin must hold all of `symbols`. Only the full tests and programs with options of their own are optimized as
// machine code. --Ofast-compile would save more, but it changes what NVRTC makes of the process's later programs.
void checkCompiles(std::vector<Program> programs, const std::vector<std::string>& symbols = {}) {
  std::vector<std::future<std::string>> cubins;
  cubins.reserve(programs.size());
  for (Program& program : programs) {
    if (!fullTests() && program.options.empty()) program.options = {"--ptxas-options=-O0"};
    cubins.push_back(std::async(std::launch::async, compile, program));
  }
  for (size_t index = 0; index < programs.size(); ++index) {
    INFO(programs[index].spec);
    const std::string cubin = cubins[index].get();
    if (cubin.starts_with("emulated")) return skip("the emulator stands in for NVRTC");
    CHECK(cubin.substr(1, 3) == "ELF");
    // The driver would keep gigabytes of device memory for such a routine.
    CHECK(cubin.find("__cuda_syscall") == std::string::npos);
    for (const std::string& symbol : symbols) {
      INFO(symbol);
      CHECK(cubin.find(symbol) != std::string::npos);
    }
  }
}

// Only embedded files can be compiled, so the kernel is part of the spec.
Program callingAllOfGin(GinBackend backend, int architecture, bool ginFirst) {
  Program program = programWith("route", acrossTeams(backend, false, architecture));
  program.files = {"spec.h"};
  for (const bool gin : {ginFirst, !ginFirst}) {
    program.spec += formatted("#include \"jit_templates/hw/{}.cuh\"\n", gin ? "gin" : "lsa");
  }
  program.spec += R"(
    __global__ void callAll(laneway::Peers peers, int context, int seat, int signal, uint64_t to, uint32_t* count) {
      using namespace laneway::hw;
      put(peers, context, seat, peers.window, to, windowKey(peers, count), *count, signal);
      releaseToNetwork();
      queuePut(peers, context, seat, to, to, *count);
      signalAfterPuts(peers, context, seat, signal);
      putWord(peers, context, seat, to, *count);
      *count = hasPassed(peers, context, markQueue(peers, context, seat)) + queueDepth(peers, context, seat);
      if (flush(peers, context)) *count = readSignal(peers, context, signal);
    })";
  return program;
}

}  // namespace

// NVRTC is given no folder, so this also shows that every header is embedded.
TEST_CASE("every template compiles with the real NVRTC") {
  const bool lowLatency = GENERATE(false, true);
  // The tests for spills compile the usual shape too.
  const bool usual = fullTests() && GENERATE(true, false);
  GroupConfig config =
      usual ? resolvedFor(kDeepSeekV3)
            : resolvedFor({.ranks = 256, .experts = 256}, {{"NCCL_EP_COMM_SMS", "132"}, {"LANEWAY_CLIP", "1"}});
  config.lowLatency = lowLatency;

  config.masks = lowLatency && !usual;
  for (const int architecture : {90, 100}) {
    if (!fullTests() && architecture == 90) continue;
    config.actsAs = config.device.architecture = architecture;
    std::vector programs{programWith("combine_bf16", config)};
    if (!lowLatency || config.masks) programs.push_back(programWith(lowLatency ? "mask_clean" : "route", config));
    checkCompiles(programs);
  }
}

TEST_CASE("the kernels of the usual shape spill no registers") {
  GroupConfig config = resolvedFor(kDeepSeekV3);
  std::vector programs{programWith("route", config), programWith("dispatch", config)};
  config.lowLatency = true;
  programs.push_back(programWith("dispatch", config));
  for (Program& program : programs)
    program.options = {"--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error"};
  checkCompiles(programs);
}

TEST_CASE("the kernels for tables and invariant sums spill no registers") {
  Shape shape = kDeepSeekV3;
  shape.spareSlots = 1;
  GroupConfig config = resolvedFor(shape);
  std::vector programs{programWith("route", config), programWith("combine_bf16", config)};
  programs.back().files = {"jit_templates/ht/combine.cu"};
  config.lowLatency = true;
  programs.push_back(programWith("dispatch", config));
  programs.back().files = {"jit_templates/ll/dispatch.cu"};
  for (Program& program : programs)
    program.options = {"--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error"};
  checkCompiles(programs);
}

// Its 32 warps have only 64 registers a thread, which is too few to quantize or weigh without spills.
TEST_CASE("a dispatch that copies narrow rows spills no registers") {
  if (!fullTests()) return skip("it needs --full");
  Program program = programWith("dispatch", resolvedFor({.ranks = 8, .hidden = 2048, .experts = 128}));
  program.files = {"jit_templates/ht/dispatch.cu"};
  program.options = {"--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error"};
  try {
    checkCompiles({program});
  } catch (const Error& error) {
    CHECK_THAT(error.what(), contains("spill stores") && !contains("function 'dispatch',"));
  }
}

// `./dev architectures` runs these two with CUDA 12's NVRTCs too.
TEST_CASE("the hardware layer compiles for every architecture, and uses what each has", "[architectures]") {
  std::vector<Program> programs;
  for (const int architecture : knownArchitectures()) {
    Program& program =
        programs.emplace_back(programWith("dispatch", resolvedFor({}, {}, modelledGpu(132, architecture))));
    program.files = {"spec.h"};
    program.spec += formatted(R"(
      #include "jit_templates/rows/copy.cuh"
      #include "jit_templates/rows/nvfp4.cuh"
      #if defined(LANEWAY_HAS_E4M3) != {:d} || defined(LANEWAY_HAS_E2M1) != {:d}
      #error
      #endif
      using namespace laneway;
      LANEWAY_KERNEL(useAll, 1, Transfer) {{
        Copy copy(reinterpret_cast<uint64_t*>(hw::sharedMemory()));
        char* tray = hw::sharedMemory() + kLineBytes;
        hw::prefetch(call.from, call.bytes, hw::Use::kAgain);
        copy.beginLoads(call.bytes);
        copy.load({{tray, call.from, call.bytes}}, hw::Use::kOnce);
        copy.endLoads();
        copy.store({{call.to, tray, call.bytes}}, hw::Use::kKept);
        copy.reclaim();
        hw::discardLine(call.from);
        hw::letNextKernelLaunch();
        const auto [a, b, c, d] = hw::pollWhole(reinterpret_cast<const hw::Vector*>(call.from)).words;
        hw::postWhole(reinterpret_cast<hw::Vector*>(call.to),
                      {{{{hw::addBf16(a, b), hw::largerBf16Sizes(a, b), packE4m3(widenE2m1(c, 1), 0),
                        packE2m1(widenE4m3(d), 0)}}}});
      }})",
                              architecture >= 89, architecture >= 100);
  }
  checkCompiles(programs);
}

TEST_CASE("both algorithms compile for every architecture", "[architectures]") {
  const char* wanted = std::getenv("LANEWAY_TEST_NVRTC");
  if (wanted != nullptr) REQUIRE(compilerInfo().version == wanted);
  if (!fullTests() && compilerInfo().version != "12.8")
    return skip("without --full only the oldest NVRTC compiles both algorithms");
  for (const int architecture : fullTests() ? knownArchitectures() : std::vector{kOldestArchitecture}) {
    GroupConfig config = resolvedFor(kDeepSeekV3, {}, modelledGpu(132, architecture));
    std::vector programs{programWith("route", config), programWith("dispatch", config)};
    config.lowLatency = true;
    programs.push_back(programWith("dispatch", config));
    checkCompiles(programs);
  }
}

TEST_CASE("line info is compiled in on request") {
  checkCompiles({programWith("route", resolvedFor({}, {{"LANEWAY_LINE_INFO", "1"}}))}, {".debug_line", "route.cu"});
}

TEST_CASE("every GIN call compiles for every backend, before or after the LSA layer") {
  std::vector<Program> programs;
  for (size_t index = 0; index < kBackends.size(); ++index) {
    // Without the full tests, each backend takes another of the four variants.
    for (size_t variant = 0; variant < 4; ++variant) {
      if (!fullTests() && variant != index % 4) continue;
      programs.push_back(callingAllOfGin(kBackends[index], variant < 2 ? 90 : 100, variant % 2 == 0));
    }
  }
  checkCompiles(programs, {"2hw3put", "2hw8queuePut", "2hw15signalAfterPuts", "2hw7putWord", "2hw10readSignal",
                           "2hw5flush", "2hw10queueDepth", "2hw9hasPassed"});
}

TEST_CASE("the templates compile across teams for every GIN backend") {
  const GinBackend backend = GENERATE(from_range(kBackends));
  std::vector<Program> programs;
  for (const int architecture : {90, 100}) {
    if (!fullTests() && architecture != 90) continue;
    programs.push_back(programWith("route", acrossTeams(backend, false, architecture)));
    if (!fullTests() && backend != GinBackend::kGdaki) continue;
    for (const bool lowLatency : {false, true}) {
      programs.push_back(programWith("combine_bf16", acrossTeams(backend, lowLatency, architecture)));
    }
    GroupConfig masked = acrossTeams(backend, true, architecture);
    masked.masks = true;
    if (fullTests()) programs.push_back(programWith("mask_clean", masked));
  }
  checkCompiles(programs);
}

TEST_CASE("the templates compile with the headers of the older NCCLs") {
  if (embeddedSources().nccls.size() == 1) return skip("the build has no older NCCL");
  std::vector<Program> programs;
  for (const NcclHeaders& headers : embeddedSources().nccls.subspan(1)) {
    const auto add = [&](Program program) {
      const std::string newer = cacheKey(program);
      program.ncclVersion = headers.version;
      CHECK(cacheKey(programs.emplace_back(program)) != newer);
    };
    add(programWith(fullTests() ? "combine_bf16" : "route", resolvedFor(kDeepSeekV3)));
    for (const GinBackend backend : kBackends) {
      if (!supportsGin(headers.version, backend)) continue;
      add(callingAllOfGin(backend, 90, /*ginFirst=*/true));
      if (fullTests()) add(programWith("combine_bf16", acrossTeams(backend, false, 100)));
    }
  }
  checkCompiles(programs);
}

TEST_CASE("the cache key covers the spec and the architecture") {
  const auto keyWith = [](const char* name, const char* value, int architecture) {
    return cacheKey(
        programWith("combine_bf16", resolvedFor({}, {{name, value}}, {132, architecture, kH100.sharedBytes})));
  };
  const std::string plain = keyWith("LANEWAY_CLIP", "0", 90);
  CHECK(keyWith("LANEWAY_CLIP", "0", 90) == plain);
  CHECK(keyWith("LANEWAY_CLIP", "1", 90) != plain);
  CHECK(keyWith("LANEWAY_CLIP", "0", 100) != plain);
  CHECK(keyWith("NCCL_EP_DISPATCH_SMS", "17", 90) != plain);
}

}  // namespace laneway
