// Creating and destroying groups: agreement, the kernel cache, limits and leaks.
#include <malloc.h>
#include <unistd.h>

#include "emulator/scratch_folder.h"
#include "runtime/format.h"
#include "runtime/kernel_cache.h"
#include "runtime/window.h"
#include "tests/scenarios/common.h"

namespace laneway {
namespace {

constexpr const char* kCacheVariable = "NCCL_EP_JIT_CACHE_DIR";

unsigned programsOf(const Trial& trial) { return trial.lowLatency ? 1 : 2; }

void checkUsable(const Trial& trial) { checkBothLayouts(trial, {}); }

// How many programs the ranks compile between them for one group.
int64_t compiledForOneGroup(const Trial& trial) {
  const Shape shape = trial.fit({.tokens = 8});
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape, /*sms=*/1));
  checkOn(trial, group, Workload(shape, trial.seed));
  return trial.sum(infoOf(group).compiled_programs);
}

void sharedCache(const Trial& trial) {
  const bool first = trial.rank.index() == 0;
  const auto folder =
      std::filesystem::temp_directory_path() / formatted("laneway-test-{}", trial.sum(first ? getpid() : 0));
  const Variable variable(trial, kCacheVariable, folder);
  expect(compiledForOneGroup(trial) == programsOf(trial), "the ranks did not compile each program once");
  expect(compiledForOneGroup(trial) == 0, "a rank compiled although the cache was warm");
  if (first) {
    Settings settings;
    for (const auto& entry : std::filesystem::directory_iterator(cacheFolder(settings))) {
      if (entry.path().extension() == ".kernel") std::filesystem::resize_file(entry, entry.file_size() / 2);
    }
  }
  trial.rank.meet();
  expect(compiledForOneGroup(trial) == programsOf(trial), "the ranks did not replace each damaged file once");
  if (first) std::filesystem::remove_all(folder);
}

// NVRTC takes longer than this timeout.
void oneColdCache(const Trial& trial) {
  checkUsable(trial);
  const ScratchFolder empty;
  const bool cold = trial.rank.index() == 1;
  const Variable variable(trial, kCacheVariable, empty.path(), cold);
  Layer layer(trial.rank, Workload(trial.fit(), trial.seed));
  ncclEpGroupConfig_t config = testConfigFor(trial.fit());
  config.timeout_ns = 1'000'000'000;
  const OwnedGroup group = createGroup(trial.rank, config);
  layer.queueAll(initHandle(group, trial.fit()));
  layer.checkAll();
  expect(infoOf(group).compiled_programs == (cold ? programsOf(trial) : 0), "{} programs compiled",
         infoOf(group).compiled_programs);
}

using Config = ncclEpGroupConfig_t;

struct BadConfig {
  void (*spoil)(Config& config);
  ncclResult_t code;
  const char* words;
};

void ranksDisagree(const Trial& trial) {
  for (const BadConfig& bad : std::initializer_list<BadConfig>{
           {[](Config& config) { config.num_experts = 48; }, ncclInvalidUsage,
            "num_experts is 24 on rank 0 but 48 on rank 2"},
           {[](Config& config) { --config.max_dispatch_tokens_per_rank; }, ncclInvalidUsage,
            "max_dispatch_tokens_per_rank is 40"},
           {[](Config& config) { ++config.max_recv_tokens_per_rank; }, ncclInvalidUsage,
            "max_recv_tokens_per_rank is 160"},
           {[](Config& config) { config.max_token_bytes *= 2; }, ncclInvalidUsage, "max_token_bytes is 128"},
           {[](Config& config) { config.algorithm = NCCL_EP_ALGO_LOW_LATENCY; }, ncclInvalidUsage, "algorithm is 1"},
           {[](Config& config) { config.combine_num_sms = 2; }, ncclInvalidUsage, "the combine SM count"},
           {[](Config& config) { config.overflow_policy = NCCL_EP_OVERFLOW_DROP; }, ncclInvalidUsage,
            "overflow_policy"},
           {[](Config& config) { config.max_token_bytes = 100; }, ncclInvalidArgument, "must be a multiple of 16"},
       }) {
    Config config = testConfigFor(trial.fit());
    if (trial.rank.index() == 2) bad.spoil(config);
    expectRefused(trial, config, bad.code, bad.words);
  }
  checkUsable(trial);
}

void variablesDisagree(const Trial& trial) {
  for (const auto& [name, value] :
       {std::pair("NCCL_EP_COMM_SMS", "5"), {"LANEWAY_CLIP", "on"}, {"NCCL_EP_TIMEOUT_MS", "7"}}) {
    const Variable variable(trial, name, value, trial.rank.index() == 3);
    expectRefused(trial, testConfigFor(trial.fit()), ncclInvalidUsage, name);
  }
  checkUsable(trial);
}

void oneRankLacksMemory(const Trial& trial) {
  if (trial.rank.index() == 1) emulatorApi().lanewayEmulatorLimitAllocations(2 << 20);
  expectRefused(trial, testConfigFor(trial.fit({.hidden = 2688})), ncclUnhandledCudaError, "cannot allocate a window");
  emulatorApi().lanewayEmulatorLimitAllocations(SIZE_MAX);
  checkUsable(trial);
}

void oneRankCannotCompile(const Trial& trial) {
  const ScratchFolder empty;
  const bool broken = trial.rank.index() == 3;
  const Variable cache(trial, kCacheVariable, empty.path(), broken);
  const Variable compiler(trial, "LANEWAY_EMULATOR_CXX", "false", broken);
  expectRefused(trial, testConfigFor(trial.fit()), ncclInternalError, broken ? "cannot compile" : "on rank 3, NVRTC");
}

void badConfigs(const Trial& trial) {
  for (const BadConfig& bad : std::initializer_list<BadConfig>{
           {[](Config& config) { config.magic = 0; }, ncclInvalidArgument, "config.magic"},
           {[](Config& config) { config.size = 95; }, ncclInvalidArgument, "config.size is 95"},
           {[](Config& config) { config.num_experts = 0; }, ncclInvalidArgument, "num_experts is 0"},
           {[](Config& config) { config.num_experts = ~0U; }, ncclInvalidArgument, "limit of 16384"},
           {[](Config& config) { config.max_dispatch_tokens_per_rank = 1U << 31; }, ncclInvalidArgument,
            "limit of 262144"},
           {[](Config& config) { config.max_token_bytes = 1U << 31; }, ncclInvalidArgument, "limit of 4194304"},
           {[](Config& config) { config.max_recv_tokens_per_rank = 39; }, ncclInvalidArgument, "at least"},
           {[](Config& config) { config.num_topk = 257; }, ncclInvalidArgument, "limit of 256"},
           {[](Config& config) {
              config.max_recv_tokens_per_rank = 0;
              config.overflow_policy = NCCL_EP_OVERFLOW_DROP;
            },
            ncclInvalidUsage, "eager mode"},
           {[](Config& config) { config.num_attn_ranks = 2; }, ncclInvalidUsage, "num_attn_ranks"},
           {[](Config& config) { config.alloc.free_fn = [](void*, void*) { return cudaSuccess; }; }, ncclInvalidUsage,
            "both or neither"},
       }) {
    Config config = testConfigFor(trial.fit());
    bad.spoil(config);
    expectRefused(trial, config, bad.code, bad.words);
  }
  checkUsable(trial);
}

// Bytes beyond `size` are not read, and a tail that the library does not know is ignored.
void otherConfigSizes(const Trial& trial) {
  struct {
    Config known;
    std::array<char, 64> tail;
  } config{};
  for (const unsigned size : {96U, 104U, 112U, 128U, 136U, unsigned{sizeof(config)}}) {
    config.known = testConfigFor(trial.fit());
    config.known.size = size;
    const size_t read = size == 104 ? 100 : std::min<size_t>(size, sizeof(Config));
    std::fill(reinterpret_cast<char*>(&config) + read, reinterpret_cast<char*>(&config + 1), '\x7F');
    checkOn(trial, createGroup(trial.rank, config.known), Workload(trial.fit(), trial.seed),
            {.unusedRowsMarked = size < 112});
  }
}

void callersAllocator(const Trial& trial) {
  struct Allocator {
    int live = 0;
    bool exhausted = true;
  } allocator;
  Config config = testConfigFor(trial.fit());
  config.alloc = {[](void** memory, size_t bytes, void* context) {
                    if (static_cast<Allocator*>(context)->exhausted) return cudaErrorMemoryAllocation;
                    ++static_cast<Allocator*>(context)->live;
                    *memory = allocateDevice(bytes).release();
                    return cudaSuccess;
                  },
                  [](void* memory, void* context) {
                    --static_cast<Allocator*>(context)->live;
                    FreeDeviceMemory()(static_cast<char*>(memory));
                    return cudaSuccess;
                  },
                  &allocator};
  OwnedGroup group = createGroup(trial.rank, config);
  ncclEpHandle_t handle = nullptr;
  expectError(ncclEpInitHandle(&handle, group.get(), NCCL_EP_LAYOUT_FLAT, nullptr, 4, nullptr), ncclUnhandledCudaError,
              "alloc_fn");
  allocator.exhausted = false;
  checkOn(trial, group, Workload(trial.fit(), trial.seed));
  expect(allocator.live == 1, "{} blocks came from alloc_fn", allocator.live);
  group.reset();
  expect(allocator.live == 0, "{} blocks were not freed", allocator.live);
}

void twoGroups(const Trial& trial) {
  const Shape other = trial.fit({.experts = 8, .topk = 2, .expertMajor = true});
  OwnedGroup firstGroup = createGroup(trial.rank, testConfigFor(trial.fit()));
  const OwnedGroup secondGroup = createGroup(trial.rank, testConfigFor(other));
  {
    Layer first(trial.rank, Workload(trial.fit(), trial.seed));
    Layer second(trial.rank, Workload(other, trial.seed));
    const OwnedHandle firstHandle = initHandle(firstGroup, trial.fit());
    const OwnedHandle secondHandle = initHandle(secondGroup, other);
    trial.rank.meet();
    for (const auto call : {&Layer::update, &Layer::dispatch, &Layer::combine}) {
      (first.*call)(firstHandle);
      (second.*call)(secondHandle);
    }
    first.checkAll();
    second.checkAll();
    trial.rank.meet();
  }
  // Ranks tear down at different times.
  dawdle(trial, 2, std::chrono::milliseconds(200));
  firstGroup.reset();
  checkOn(trial, secondGroup, Workload(other, trial.seed));
}

struct Growth {
  int64_t host = 0;
  int64_t device = 0;
};

// Runs `cycle` a few times to let allocators settle, and then `cycles` times.
Growth growthOver(const Trial& trial, int cycles, const std::function<void()>& cycle) {
  const auto measure = [&](int times) {
    for (int done = 0; done < times; ++done) cycle();
    trial.rank.meet();
    const auto heap = mallinfo2();
    const Growth used{static_cast<int64_t>(heap.uordblks + heap.hblkhd), -static_cast<int64_t>(freeDeviceBytes())};
    trial.rank.meet();
    return used;
  };
  const Growth before = measure(3);
  const Growth after = measure(cycles);
  return {after.host - before.host, after.device - before.device};
}

void expectNoGrowth(const Trial& trial, int cycles, Growth perCycle, const std::function<void()>& cycle) {
  const Growth found = growthOver(trial, cycles, cycle);
  expect(found.device <= perCycle.device * cycles, "device memory grew by {} bytes", found.device);
  expect(found.host <= perCycle.host * cycles, "the heap grew by {} bytes", found.host);
}

// What NCCL's GIN proxy keeps of a DevComm that no group has touched.
Growth keptByNccl(const Trial& trial) {
  if (trial.target().emulated || !trial.target().acrossTeams()) return {};
  constexpr int kCycles = 5;
  const Growth found = growthOver(trial, kCycles, [&] {
    const DevComm bare(Communicator(trial.rank.comm()),
                       {.gin = GinBackend::kProxy, .contexts = kUsualSms, .sources = 1, .signalsEach = 1});
  });
  return {std::max<int64_t>(found.host, 0) / kCycles, found.device / kCycles};
}

// The allowances for the heap are below the size of a handle and of a group.
void handlesDoNotLeak(const Trial& trial) {
  const Shape shape = trial.fit();
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  Layer layer(trial.rank, Workload(shape, trial.seed));
  int made = 0;
  expectNoGrowth(trial, 1000, {.host = 64}, [&] {
    const OwnedHandle handle = initHandle(group, shape);
    if (made++ % 100 == 0) layer.run(handle);
  });
}

void groupsDoNotLeak(const Trial& trial) {
  const Shape shape = trial.fit({.tokens = 4});
  const Growth kept = keptByNccl(trial);
  expectNoGrowth(trial, 50, {kept.host + 1024, kept.device},
                 [&] { checkOn(trial, createGroup(trial.rank, testConfigFor(shape)), Workload(shape, trial.seed)); });
}

}  // namespace

std::vector<Scenario> creationScenarios() {
  return {
      {"8 ranks share an empty cache and then a damaged one", 8, sharedCache, kBothAlgorithms},
      {"one rank compiles while the others are warm", 4, oneColdCache, kProcessesOnly | kBothAlgorithms},
      {"ranks disagree on the config", 4, ranksDisagree, kFixedRanks},
      {"ranks disagree on a variable", 4, variablesDisagree, kProcessesOnly | kBothAlgorithms},
      {"one rank cannot allocate", 4, oneRankLacksMemory, kEmulatorOnly},
      {"one rank cannot compile", 4, oneRankCannotCompile, kEmulatorOnly | kProcessesOnly | kBothAlgorithms},
      {"bad configs and limits", 4, badConfigs, kFixedRanks},
      {"configs of older and newer headers", 4, otherConfigSizes},
      {"the caller's allocator", 4, callersAllocator},
      {"two groups on one communicator", 4, twoGroups, kProtocol | kBothAlgorithms},
      {"1000 handles leak nothing", 2, handlesDoNotLeak, kBothAlgorithms | kHeavy},
      {"50 groups leak nothing", 2, groupsDoNotLeak, kBothAlgorithms | kHeavy},
  };
}

}  // namespace laneway
