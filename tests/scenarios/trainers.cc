// The call sequences of training frameworks.
#include <algorithm>
#include <deque>

#include "tests/scenarios/handle_memory.h"
#include "tools/workload/graph.h"

namespace laneway {
namespace {

// Both passes of one micro-batch through one layer. Rank 1 has no tokens.
struct MicroBatch {
  MicroBatch(const Trial& trial, const Shape& shape, uint64_t seed)
      : forward(trial.rank, workloadFor(shape, false, seed)), backward(trial.rank, workloadFor(shape, true, seed)) {}

  static Workload workloadFor(Shape shape, bool backward, uint64_t seed) {
    shape.backward = backward;
    Workload workload(shape, seed);
    workload.shortenBatch(1, 0);
    workload.reseedData(seed + (backward ? 1 : 0));
    return workload;
  }

  void runBackward(const OwnedHandle& handle) const {
    backward.dispatch(handle);
    backward.combine(handle);
  }

  void check() const {
    forward.checkAll();
    backward.checkDispatch();
    backward.checkCombine();
  }

  Layer forward;
  Layer backward;
};

constexpr Shape kEngine{
    .tokens = 10, .hidden = 64, .experts = 48, .topk = 44, .expertMajor = true, .alignment = 256, .capacity = 3072};

// Transformer Engine and Megatron-LM. A host handle is kept for each address, and the memory there is another tensor's
// between steps. Micro-batches go forward in one order and backward in the other.
void transformerEngine(const Trial& trial) {
  Shape widest = trial.fit(kEngine);
  widest.dtype = ncclFloat32;
  const OwnedGroup group = createGroup(trial.rank, droppingConfigFor(widest));
  std::deque<HandleMemory> memories;
  std::deque<OwnedHandle> handles;
  for (size_t index = 0; index < kDtypes.size(); ++index)
    handles.push_back(initHandle(group, kEngine, memories.emplace_back(trial, group, kEngine).get()));
  for (int step = 0; step < 2; ++step) {
    std::deque<MicroBatch> batches;
    for (const ncclDataType_t dtype : kDtypes) {
      Shape shape = trial.fit(kEngine);
      shape.dtype = dtype;
      batches.emplace_back(trial, shape, trial.seed + 10 * step + batches.size());
    }
    for (HandleMemory& memory : memories) memory.scramble();
    trial.rank.meet();
    for (size_t index = 0; index < batches.size(); ++index) batches[index].forward.queueAll(handles[index]);
    for (size_t index = batches.size(); index-- > 0;) batches[index].runBackward(handles[index]);
    trial.rank.meet();
    for (const MicroBatch& batch : batches) batch.check();
  }
  const std::vector<char> before = memories[0].bytes();
  handles.clear();
  initHandle(group, kEngine, memories[0].get());
  expect(memories[0].bytes() == before, "making or destroying a handle wrote to its memory");
}

// Describes the same bytes with another dtype.
void retype(DeviceTensor& tensor, ncclDataType_t dtype, size_t columns) {
  tensor.get()->datatype = dtype;
  tensor.get()->sizes[1] = columns;
}

// Its MXFP8 rows are E4M3 bytes with uint8 scales, in both passes.
void transformerEngineMxfp8(const Trial& trial) {
  Shape shape = trial.fit(kEngine);
  shape.hidden = 256;
  shape.dispatchRecipe = NCCL_EP_DISP_QUANT_FWD;
  shape.forwardedScales = 4;
  const OwnedGroup group = createGroup(trial.rank, droppingConfigFor(shape));
  MicroBatch batch(trial, shape, trial.seed);
  for (Layer* layer : {&batch.forward, &batch.backward}) {
    for (DeviceTensor* tokens : {&layer->tokens, &layer->receivedTokens}) retype(*tokens, ncclFloat8e4m3, 512);
    for (DeviceTensor* scales : {&layer->scales, &layer->receivedScales}) retype(*scales, ncclUint8, 16);
  }
  const OwnedHandle handle = initHandle(group, shape);
  trial.rank.meet();
  batch.forward.queueAll(handle);
  batch.runBackward(handle);
  trial.rank.meet();
  batch.check();
}

// Runs a step whose Update writes its total to pinned host memory, and returns that.
int64_t stepWithPinnedTotal(const Trial& trial, const Shape& shape, const ncclEpGroupConfig_t& config) {
  const OwnedGroup group = createGroup(trial.rank, config);
  const MicroBatch batch(trial, shape, trial.seed);
  const OwnedHandle handle = initHandle(group, shape);
  const HostMemory pinned = allocateHost(sizeof(int64_t));
  size_t one = 1;
  ncclEpTensor_t total{NCCL_EP_TENSOR_INIT_INLINE, .ndim = 1,       .datatype = ncclInt64, .data = pinned.get(),
                       .win_hdl = nullptr,         .win_offset = 0, .sizes = &one};
  ncclEpLayoutInfo_t info = NCCL_EP_LAYOUT_INFO_INIT;
  info.recv_total_counter = &total;
  trial.rank.meet();
  expectSuccess(ncclEpUpdateHandle(handle.get(), batch.forward.ids.get(), &info, trial.rank.stream().get()));
  trial.rank.stream().synchronize();
  const int64_t rows = *reinterpret_cast<const int64_t*>(pinned.get());
  batch.forward.queueAll(handle);
  batch.runBackward(handle);
  trial.rank.meet();
  batch.check();
  expect(rows == batch.forward.reference().received(trial.rank.index()).totalRows, "the total is {}", rows);
  return rows;
}

// After an overflow it runs the step again in eager mode, and goes on with a larger group.
void transformerEngineOverflows(const Trial& trial) {
  Shape shape = trial.fit(kEngine);
  shape.capacity = 256;
  const int64_t needed = stepWithPinnedTotal(trial, shape, droppingConfigFor(shape));
  expect(needed > shape.capacity, "the step did not overflow");
  shape.capacity = static_cast<int>(trial.sum(needed)) / shape.ranks;
  shape.eager = true;
  stepWithPinnedTotal(trial, shape, testConfigFor(shape));
  shape.eager = false;
  stepWithPinnedTotal(trial, shape, droppingConfigFor(shape));
}

// JAX moves the buffer between any two calls, and makes a new handle on it for each, also while capturing.
void jax(const Trial& trial) {
  const Shape shape = trial.fit({.expertMajor = true, .alignment = 4});
  const OwnedGroup group = createGroup(trial.rank, droppingConfigFor(shape));
  std::array memories{HandleMemory(trial, group, shape), HandleMemory(trial, group, shape)};
  const MicroBatch batch(trial, shape, trial.seed);
  int moves = 0;
  for (const auto& [layer, call] : {std::pair(&batch.forward, &Layer::update),
                                    {&batch.forward, &Layer::dispatch},
                                    {&batch.forward, &Layer::combine},
                                    {&batch.backward, &Layer::dispatch},
                                    {&batch.backward, &Layer::combine}}) {
    HandleMemory& memory = memories[moves++ % 2];
    const auto queue = [&] { (layer->*call)(initHandle(group, shape, memory.get())); };
    trial.rank.meet();
    const Graph graph(trial.rank, queue);
    trial.rank.meet();
    moves % 2 == 0 ? graph.launch() : queue();
    memory.moveTo(memories[moves % 2]);
  }
  batch.check();
}

// PyTorch's TokenSwitch makes a handle for each routing on a side stream, with or without counters. Its symmetric
// tensors have a window, an offset and no address.
void tokenSwitch(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit({.expertMajor = true})));
  const Stream side;
  const Bridge bridge;
  for (int step = 0; step < 4; ++step) {
    const Shape shape =
        trial.fit({.expertMajor = step >= 2, .capacity = trial.fit({.expertMajor = true}).rowCapacity()});
    const bool counters = step % 2 == 0;
    Layer layer(trial.rank, Workload(shape, trial.seed + step),
                {.tokensInWindow = true, .resultsInWindow = true, .skippedBytes = 4096});
    DeviceTensor ids(trial.rank.stream(), ncclInt64, {layer.ids.rows(), static_cast<size_t>(shape.topk)},
                     trial.rank.comm(), 4096);
    DeviceTensor tokens(trial.rank.stream(), shape.dtype, {layer.tokens.rows(), static_cast<size_t>(shape.hidden)},
                        trial.rank.comm(), 4096);
    trial.rank.stream().copy(ids.data(), layer.ids.data(), ids.rows() * shape.topk * sizeof(int64_t));
    trial.rank.stream().copy(tokens.data(), layer.tokens.data(), tokens.rows() * shape.rowBytes());
    layer.dispatchInputs.tokens = tokens.get();
    trial.rank.meet(side);
    ncclEpHandle_t made = nullptr;
    expectSuccess(ncclEpCreateHandle(&made, group.get(), shape.layout(), ids.get(),
                                     counters ? &layer.updateCounters.info : nullptr, nullptr, side.get()));
    OwnedHandle handle(made);
    trial.rank.meetOnHost();
    bridge.order(side.get(), trial.rank.stream().get());
    layer.dispatch(handle);
    layer.combine(handle);
    handle.reset();
    trial.rank.meet();
    if (counters) layer.checkUpdate();
    layer.checkDispatch();
    layer.checkCombine();
  }
}

}  // namespace

std::vector<Scenario> trainerScenarios() {
  return {
      {"the calls of Transformer Engine", 4, transformerEngine},
      {"the calls of Transformer Engine with MXFP8", 4, transformerEngineMxfp8},
      {"the calls of Transformer Engine after an overflow", 4, transformerEngineOverflows},
      {"the calls of JAX", 4, jax},
      {"the calls of PyTorch's TokenSwitch", 4, tokenSwitch},
  };
}

}  // namespace laneway
