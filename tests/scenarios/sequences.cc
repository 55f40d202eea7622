// Calls that follow each other without the host waiting: several handles, slow ranks and graphs.
#include <deque>
#include <set>

#include "runtime/kernel_cache.h"
#include "tests/scenarios/common.h"
#include "tools/workload/graph.h"

namespace laneway {
namespace {

constexpr int kCapacity = 1000;
constexpr Shape kFlat{.capacity = kCapacity};
constexpr Shape kExpertMajor{.topk = 6, .expertMajor = true, .alignment = 4, .capacity = kCapacity};

// Layers with other data each, and a handle for each, on one group.
struct Stack {
  Stack(const Trial& trial, std::initializer_list<Shape> shapes)
      : group(createGroup(trial.rank, testConfigFor(trial.fit(kFlat)))) {
    for (const Shape& shape : shapes) {
      layers.emplace_back(trial.rank, Workload(trial.fit(shape), trial.seed + layers.size()));
      handles.push_back(initHandle(group, trial.fit(shape)));
    }
    trial.rank.meet();
  }

  void checkAll(const Trial& trial) const {
    trial.rank.meet();
    for (const Layer& layer : layers) layer.checkAll();
  }

  OwnedGroup group;
  std::deque<Layer> layers;
  std::vector<OwnedHandle> handles;
};

// Each call finds the buffers as the same kind of call of another handle left them, while a peer may still be in that.
void interleavedHandles(const Trial& trial) {
  Stack stack(trial, {kFlat, kExpertMajor, {.hidden = 32, .topk = 1, .capacity = kCapacity}});
  for (int slow = 0; slow < 4; ++slow) {
    for (size_t index = 0; index < 3; ++index) stack.layers[index].update(stack.handles[index]);
    for (size_t index = 0; index < 3; ++index) stack.layers[index].dispatch(stack.handles[index]);
    dawdle(trial, slow);
    for (const size_t index : {1, 2, 0}) stack.layers[index].combine(stack.handles[index]);
    stack.checkAll(trial);
    for (Layer& layer : stack.layers) layer.load(Workload(layer.workload().shape(), trial.seed + 10 + slow));
    trial.rank.meet();
  }
}

// Only the last rank pulls, so nothing but the entry barrier keeps the others from overwriting what it has yet to read.
void sendersRunAhead(const Trial& trial) {
  const Shape shape = trial.fit({.topk = 1, .capacity = kCapacity});
  Stack stack(trial, {shape, shape, shape, shape});
  for (size_t index = 0; index < stack.layers.size(); ++index) {
    Workload workload(shape, trial.seed + index);
    for (int home = 0; home < shape.ranks; ++home) {
      workload.shortenBatch(home, std::min(shape.tokens, kCapacity / shape.ranks));
      std::ranges::fill(workload.ids(home), shape.experts - 1);
    }
    stack.layers[index].load(workload);
  }
  trial.rank.meet();
  for (const auto call : {&Layer::update, &Layer::dispatch, &Layer::combine}) {
    for (size_t index = 0; index < stack.layers.size(); ++index) {
      if (call != &Layer::update && index == 0) dawdle(trial, shape.ranks - 1);
      (stack.layers[index].*call)(stack.handles[index]);
    }
  }
  stack.checkAll(trial);
}

// A rank that has ended one combine sends the weights of the next while a peer may still be reading the last ones.
void weightsFollowEachOther(const Trial& trial) {
  for (const bool backward : {false, true}) {
    Shape shape = kExpertMajor;
    shape.weighted = !backward;
    shape.backward = backward;
    Stack stack(trial, {shape, shape, shape, shape, shape, shape});
    for (const auto call : {&Layer::update, &Layer::dispatch, &Layer::combine}) {
      for (size_t index = 0; index < stack.layers.size(); ++index) (stack.layers[index].*call)(stack.handles[index]);
    }
    stack.checkAll(trial);
    trial.rank.meet();
  }
}

std::set<std::filesystem::path> cacheEntries() {
  Settings settings;
  std::error_code ignored;
  const std::filesystem::directory_iterator entries(cacheFolder(settings), ignored);
  return {begin(entries), end(entries)};
}

// Call counts wrap on a group's third call, so this crosses that too.
void newBatchEveryCall(const Trial& trial) {
  Stack stack(trial, {kFlat, kExpertMajor});
  const auto before = cacheEntries();
  const Variable noCompiler(trial, "LANEWAY_EMULATOR_CXX", "false");
  for (const int tokens : {1, 40, 2, 17, 0, 39, 16}) {
    for (size_t index = 0; index < 2; ++index) {
      Workload workload(stack.layers[index].workload().shape(), trial.seed + tokens);
      for (int home = 0; home < trial.rank.ranks(); ++home) workload.shortenBatch(home, std::max(tokens - home % 2, 0));
      stack.layers[index].load(workload);
      stack.layers[index].run(stack.handles[index]);
    }
  }
  expect(cacheEntries() == before, "a call added to the kernel cache");
  trial.rank.meet();
}

void widthAndDtypeChange(const Trial& trial) {
  Stack stack(trial, {kFlat});
  stack.layers[0].run(stack.handles[0]);
  Layer other(trial.rank, Workload(trial.fit({.hidden = 12, .dtype = ncclFloat32, .capacity = kCapacity}), trial.seed));
  trial.rank.meet();
  other.dispatch(stack.handles[0]);
  other.combine(stack.handles[0]);
  other.checkDispatch();
  other.checkCombine();
  trial.rank.meet();
}

// The first use is in a capture. The first graph has an odd number of each call, so replays alternate between the
// banks.
void graphsAndDirectCalls(const Trial& trial) {
  Stack stack(trial, {kFlat, kExpertMajor, kFlat});
  const auto queue = [&](size_t index) { stack.layers[index].queueAll(stack.handles[index]); };
  const Graph once(trial.rank, [&] { queue(0); });
  const Graph twice(trial.rank, [&] {
    queue(1);
    queue(1);
  });
  for (int round = 0; round < 3; ++round) {
    for (size_t index = 0; index < 3; ++index) {
      stack.layers[index].load(Workload(stack.layers[index].workload().shape(), trial.seed + 10 * round + index));
    }
    trial.rank.meet();
    dawdle(trial, round);
    once.launch();
    queue(2);
    twice.launch();
    if (round == 1) once.launch();
    stack.checkAll(trial);
  }
}

// The graph goes on using the memory of its handle, so a later handle must get other memory.
void graphOutlivesItsHandle(const Trial& trial) {
  Stack stack(trial, {kFlat, kFlat});
  stack.handles.clear();
  const Graph graph(trial.rank, [&] { stack.layers[0].queueAll(initHandle(stack.group, trial.fit(kFlat))); });
  const OwnedHandle later = initHandle(stack.group, trial.fit(kFlat));
  trial.rank.meet();
  stack.layers[1].update(later);
  graph.launch();
  stack.layers[1].dispatch(later);
  graph.launch();
  stack.layers[1].combine(later);
  stack.checkAll(trial);
}

// Even the first handles of a group, which allocate while a peer's kernel may already be waiting.
void createHandleRoutes(const Trial& trial) {
  Stack stack(trial, {});
  Layer layer(trial.rank, Workload(trial.fit(kExpertMajor), trial.seed));
  const ncclEpHandleConfig_t config = handleConfigFor(kExpertMajor);
  trial.rank.meet();
  for (int slow = 0; slow < 3; ++slow) {
    dawdle(trial, slow);
    ncclEpHandle_t made = nullptr;
    expectSuccess(ncclEpCreateHandle(&made, stack.group.get(), kExpertMajor.layout(), layer.ids.get(),
                                     &layer.updateCounters.info, &config, trial.rank.stream().get()));
    const OwnedHandle& handle = stack.handles.emplace_back(made);
    layer.dispatch(handle);
    layer.combine(handle);
  }
  layer.checkAll();
  trial.rank.meet();
}

void callersHandleMemory(const Trial& trial) {
  Stack stack(trial, {kExpertMajor});
  size_t bytes = 0;
  expectSuccess(ncclEpHandleMemSize(stack.group.get(), kExpertMajor.layout(), nullptr, &bytes, kExpertMajor.topk));
  DeviceTensor memory(trial.rank.stream(), ncclUint8, {bytes});
  const uint64_t before = infoOf(stack.group).buffer_bytes;
  stack.layers[0].run(initHandle(stack.group, kExpertMajor, memory.get()));
  expect(memory.guardsIntact(), "memory beside handle_mem was written");
  expect(infoOf(stack.group).buffer_bytes == before, "the handle took memory of the library's");
  trial.rank.meet();
}

void pauseWithinTheTimeout(const Trial& trial) {
  Stack stack(trial, {kFlat});
  for (const auto call : {&Layer::update, &Layer::dispatch, &Layer::combine}) {
    dawdle(trial, 1, std::chrono::milliseconds(400));
    (stack.layers[0].*call)(stack.handles[0]);
  }
  stack.checkAll(trial);
}

}  // namespace

std::vector<Scenario> sequenceScenarios() {
  return {
      {"interleaved handles and a slow rank", 4, interleavedHandles, kProtocol | kBothAlgorithms},
      {"combines with weights follow each other", 4, weightsFollowEachOther, kProtocol},
      {"senders run ahead of a receiver", 4, sendersRunAhead, kProtocol | kBothAlgorithms},
      {"a new batch on every call", 4, newBatchEveryCall, kBothAlgorithms},
      {"width and dtype change without an update", 4, widthAndDtypeChange, kBothAlgorithms},
      {"graphs mixed with direct calls", 4, graphsAndDirectCalls, kProtocol | kBothAlgorithms},
      {"a graph outlives its handle", 4, graphOutlivesItsHandle, kBothAlgorithms},
      {"ncclEpCreateHandle routes", 4, createHandleRoutes},
      {"a handle in the caller's memory", 4, callersHandleMemory, kBothAlgorithms},
      {"a rank pauses for less than the timeout", 4, pauseWithinTheTimeout, kBothAlgorithms},
  };
}

}  // namespace laneway
