// A kernel of the caller's follows a dispatch, or feeds a combine, from another stream.
#include "runtime/compiler.h"
#include "runtime/kernel_cache.h"
#include "tests/scenarios/mistakes.h"

namespace laneway {
namespace {

// Its rows have two parts of 1024 columns.
constexpr Shape kShape{.ranks = 2, .tokens = 12, .hidden = 2048, .expertMajor = true, .alignment = 8};
constexpr int kRowsPerPart = 4;

// `follow` copies rows as their flags come. `feed` lets time pass, copies all rows and sets the flags.
constexpr const char* kClientKernels = R"(
#include "jit_templates/group/threads.cuh"
using namespace laneway;
struct Call { const char* from; char* to; int32_t* flags; int parts; int partBytes; };
inline void copy(const Call& call, int part) {
  warpFor(call.partBytes / 16, [&](int index) {
    const int at = part * call.partBytes + index * 16;
    hw::storeVector(call.to + at, hw::loadVector(call.from + at, {}), {});
  });
  hw::syncWarp();
}
inline bool elapsed(uint64_t start, uint64_t milliseconds) { return hw::nanoseconds() - start > milliseconds * 1000000; }
LANEWAY_KERNEL(follow, 1, Call) {
  const uint64_t start = hw::nanoseconds();
  for (int part = 0; part < call.parts; ++part) {
    while (hw::loadSignal(call.flags + part) != part && !elapsed(start, 20000)) hw::pause();
    copy(call, part);
  }
}
LANEWAY_KERNEL(feed, 1, Call) {
  for (const uint64_t start = hw::nanoseconds(); !elapsed(start, 100);) hw::pause();
  copy(call, 0);
  warpFor(call.parts, [&](int part) { hw::postSignal(call.flags + part, part); });
}
)";

struct ClientCall {
  const char* from;
  char* to;
  char* flags;
  int parts;
  int partBytes;
};

Kernel clientKernel(const Trial& trial, const char* name) {
  Settings settings;
  const Program program{{"spec.h"}, kClientKernels, Device(trial.rank.index() % deviceCount()).limits().architecture};
  return Module(cached(cacheFolder(settings), cacheKey(program), [&] { return compile(program); }))
      .load(name, 1, kThreadsPerWarp, 0);
}

// Its flags start as -1.
struct OwnedSignal {
  OwnedSignal(const Trial& trial, int granularity, size_t parts) : flags(trial.rank.stream(), ncclInt32, {parts}) {
    signal.granularity = granularity;
    signal.signal = flags.get();
  }

  DeviceTensor flags;
  ncclEpSignal_t signal = NCCL_EP_SIGNAL_INIT;
};

void expectFlags(const OwnedSignal& owned, int set) {
  const std::vector<double> flags = owned.flags.readNumbers();
  for (int part = 0; part < std::ssize(flags); ++part)
    expect(flags[part] == (part < set ? part : -1), "flag {} is {}", part, flags[part]);
}

// The rows are checked in the copy that the client made.
void checkFollowing(const Trial& trial, const Shape& shape, const ncclEpGroupConfig_t& config) {
  const OwnedGroup group = createGroup(trial.rank, config);
  const OwnedHandle handle = initHandle(group, shape);
  Layer layer(trial.rank, Workload(shape, trial.seed));
  DeviceTensor output(trial.rank.stream(), shape.dtype,
                      {layer.receivedTokens.rows(), static_cast<size_t>(shape.hidden)});
  OwnedSignal owned(trial, kRowsPerPart, output.rows() / kRowsPerPart);
  layer.dispatchOutputs.tokens = output.get();
  layer.dispatchOutputs.dispatch_signal = &owned.signal;
  const int parts = static_cast<int>(layer.reference().received(trial.rank.index()).rows.size()) / kRowsPerPart;
  ClientCall call{output.data(), layer.receivedTokens.data(), owned.flags.data(), parts,
                  kRowsPerPart * static_cast<int>(shape.rowBytes())};
  const Kernel follow = clientKernel(trial, "follow");
  const Stream other;
  trial.rank.meet();
  layer.update(handle);
  trial.rank.meet(other);
  layer.dispatch(handle);
  // Launched last, it cannot hold up a rank whose hardware queue it shares.
  trial.rank.meetOnHost();
  follow.launch(&call, sizeof(call), 0, other.get(), Domain::kDefault);
  other.synchronize();
  trial.rank.meet();
  layer.checkDispatch();
  expectFlags(owned, parts);
}

void dispatchSignal(const Trial& trial) {
  Shape shape = kShape;
  shape.capacity = 160;
  checkFollowing(trial, shape, testConfigFor(shape));
  shape.capacity = 24;
  checkFollowing(trial, shape, droppingConfigFor(shape));
  shape.capacity = 0;
  shape.eager = shape.backward = true;
  checkFollowing(trial, shape, testConfigFor(shape));
}

void combineSignal(const Trial& trial) {
  for (const bool backward : {false, true}) {
    Shape shape = kShape;
    shape.backward = backward;
    const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
    const OwnedHandle handle = initHandle(group, shape);
    Layer layer(trial.rank, Workload(shape, trial.seed));
    DeviceTensor input(trial.rank.stream(), shape.dtype, {layer.results.rows(), static_cast<size_t>(shape.hidden)});
    OwnedSignal owned(trial, 1024, 2);
    layer.combineInputs.tokens = input.get();
    layer.combineInputs.combine_signal = &owned.signal;
    ClientCall call{layer.results.data(), input.data(), owned.flags.data(), 2,
                    static_cast<int>(input.rows() * shape.rowBytes())};
    const Kernel feed = clientKernel(trial, "feed");
    const Stream other;
    trial.rank.meet();
    layer.update(handle);
    trial.rank.meet(other);
    feed.launch(&call, sizeof(call), 0, other.get(), Domain::kDefault);
    trial.rank.meetOnHost();
    layer.combine(handle);
    trial.rank.meet();
    layer.checkCombine();
  }
}

// After that the group has failed, and a dispatch that was already queued still sets its flags.
void flagNeverComes(const Trial& trial) {
  const Variable timeout(trial, "NCCL_EP_TIMEOUT_MS", "2000");
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(kShape));
  const OwnedHandle handle = initHandle(group, kShape);
  Layer layer(trial.rank, Workload(kShape, trial.seed));
  OwnedSignal fed(trial, 1024, 2);
  OwnedSignal followed(trial, 1, layer.receivedTokens.rows());
  fed.flags.writeNumbers(
      [&](size_t part) { return part == 1 && trial.rank.index() == 1 ? -1 : static_cast<double>(part); });
  layer.combineInputs.combine_signal = &fed.signal;
  layer.dispatchOutputs.dispatch_signal = &followed.signal;
  trial.rank.meet();
  layer.update(handle);
  // So that rank 1 is the first to give up.
  if (trial.rank.index() != 1) std::this_thread::sleep_for(std::chrono::seconds(1));
  layer.combine(handle);
  layer.dispatch(handle);
  trial.rank.meet();
  expectFailure(trial, group, LANEWAY_INCIDENT_NO_SIGNAL, 1, "flag 1 of combine_signal");
  expectFlags(followed, static_cast<int>(followed.flags.rows()));
  expect(layer.dispatchCounters.total.readNumbers()[0] == 0, "a failed dispatch claims rows");
}

void badSignals(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(kShape));
  Layer layer(trial.rank, Workload(kShape, trial.seed));
  OwnedHandle handle = initHandle(group, kShape);
  layer.run(handle);
  OwnedSignal owned(trial, 0, 1);
  layer.dispatchOutputs.dispatch_signal = layer.combineInputs.combine_signal = &owned.signal;
  const auto dispatch = [&](int granularity) {
    owned.signal.granularity = granularity;
    return ncclEpDispatch(handle.get(), &layer.dispatchInputs, &layer.dispatchOutputs, nullptr, nullptr, nullptr);
  };
  const auto combine = [&](int granularity) {
    owned.signal.granularity = granularity;
    return ncclEpCombine(handle.get(), &layer.combineInputs, &layer.combineOutputs, &layer.combineConfig, nullptr);
  };
  expectError(dispatch(0), kArgument, "must be positive");
  expectError(dispatch(3), kArgument, "power of two");
  expectError(dispatch(16), kArgument, "divides the alignment, 8");
  expectError(dispatch(8), kArgument, "has 1 entries");
  expectError(combine(512), kArgument, "multiple of 1024");
  expectError(combine(1024), kArgument, "has 1 entries, but it needs 2");
  layer.combineConfig.quant_recipe = NCCL_EP_COMB_QUANT_MXFP8;
  expectError(combine(2048), kArgument, "neither a quant_recipe");
  owned.signal.unit = NCCL_EP_SIGNAL_UNIT_COLUMNS;
  expectError(dispatch(8), kArgument, "NCCL_EP_SIGNAL_UNIT_ROWS");
  owned.signal.magic = 0;
  expectError(dispatch(8), kArgument, "dispatch_signal.magic");
  owned.signal.magic = NCCL_EP_MAGIC;
  handle = initHandle(group, {.ranks = 2});
  trial.rank.meet();
  layer.update(handle);
  expectError(combine(2048), kArgument, "needs the expert-major layout");
  trial.rank.meet();
}

}  // namespace

std::vector<Scenario> signalScenarios() {
  return {
      {"a kernel follows a dispatch", 2, dispatchSignal, kProtocol | kFixedRanks},
      {"a kernel feeds a combine", 2, combineSignal, kProtocol | kFixedRanks},
      {"a combine's flag never comes", 2, flagNeverComes, kFixedRanks,
       "rank 1 waited 2 s for flag 1 of combine_signal"},
      {"bad signals", 2, badSignals, kFixedRanks},
  };
}

}  // namespace laneway
