// The backward pass, and combine with weights.
#include <algorithm>

#include "tests/scenarios/common.h"

namespace laneway {
namespace {

// Absent ids, repeated ones, and a rank without tokens.
void roughen(Workload& workload) {
  const int topk = workload.shape().topk;
  workload.shortenBatch(1, 0);
  for (int home = 0; home < workload.shape().ranks; ++home) {
    const std::span ids = workload.ids(home);
    for (size_t index = 0; index < ids.size(); index += 5) ids[index] = index % 2 == 0 ? -1 : ids[index / topk * topk];
  }
}

void backwardPass(const Trial& trial) {
  for (const ncclDataType_t dtype : kDtypes)
    checkBothLayouts(trial, {.dtype = dtype, .alignment = 4, .backward = true});
  checkBothLayouts(trial, {.topk = 9, .backward = true}, roughen);
}

void weightedCombine(const Trial& trial) {
  for (const ncclDataType_t dtype : kDtypes) checkBothLayouts(trial, {.dtype = dtype, .weighted = true});
  checkBothLayouts(trial, {.topk = 9, .alignment = 4, .weighted = true}, roughen);
}

void checkWeightedBackward(const Trial& trial, Shape shape, void (*edit)(Workload&) = nullptr) {
  shape = trial.fit(shape);
  shape.expertMajor = shape.backward = shape.weighted = true;
  Workload workload(shape, trial.seed);
  if (edit != nullptr) edit(workload);
  checkOn(trial, createGroup(trial.rank, testConfigFor(shape)), workload);
}

void weightedBackward(const Trial& trial) {
  for (const ncclDataType_t dtype : kDtypes) checkWeightedBackward(trial, {.dtype = dtype, .alignment = 4});
  checkWeightedBackward(trial, {.topk = 9}, roughen);
}

// A row's dot product spans its tiles.
void wideRows(const Trial& trial) {
  checkWeightedBackward(trial, {.tokens = 9, .hidden = 32768});
  checkBothLayouts(trial, {.tokens = 9, .hidden = 32768, .weighted = true});
}

void weightedBackwardInPlace(const Trial& trial) {
  for (const bool expertMajor : {false, true}) {
    const Shape shape = trial.fit({.expertMajor = expertMajor, .alignment = 4, .backward = true, .weighted = true});
    const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
    Layer layer(trial.rank, Workload(shape, trial.seed));
    const size_t rows = layer.reference().received(trial.rank.index()).rows.size();
    trial.rank.stream().copy(layer.receivedTokens.data(), layer.results.data(), rows * shape.rowBytes());
    layer.combineInputs.tokens = layer.receivedTokens.get();
    const OwnedHandle handle = initHandle(group, shape);
    trial.rank.meet();
    layer.update(handle);
    layer.dispatch(handle);
    layer.checkDispatch();
    trial.rank.meet();
  }
}

// A dropped row has no gradient, and its weight counts for nothing.
void droppedRows(const Trial& trial) {
  for (const int capacity : {40, 150}) {
    const OwnedGroup group = createGroup(trial.rank, droppingConfigFor(trial.fit({.capacity = capacity})));
    for (const Shape& shape : std::initializer_list<Shape>{
             {.capacity = capacity, .backward = true},
             {.capacity = capacity, .weighted = true},
             {.expertMajor = true, .alignment = 8, .capacity = capacity, .backward = true},
             {.expertMajor = true, .alignment = 8, .capacity = capacity, .weighted = true},
             {.expertMajor = true, .alignment = 8, .capacity = capacity, .backward = true, .weighted = true}}) {
      checkOn(trial, group, Workload(trial.fit(shape), trial.seed));
    }
  }
}

// The passes follow each other without a pause, on one routing.
void backwardBudgets(const Trial& trial) {
  const unsigned many = std::min(17, trial.mostSms());
  for (const auto& [dispatchSms, combineSms] : {std::pair(many, 1U), {1U, many}}) {
    Shape shape = trial.fit({.tokens = 150, .hidden = 16});
    ncclEpGroupConfig_t config = testConfigFor(shape);
    config.dispatch_bwd_num_sms = dispatchSms;
    config.combine_bwd_num_sms = combineSms;
    const OwnedGroup group = createGroup(trial.rank, config);
    const Layer forward(trial.rank, Workload(shape, trial.seed));
    shape.backward = true;
    const Layer backward(trial.rank, Workload(shape, trial.seed));
    const OwnedHandle handle = initHandle(group, shape);
    trial.rank.meet();
    for (int step = 0; step < 3; ++step) {
      forward.queueAll(handle);
      dawdle(trial, step);
      backward.dispatch(handle);
      backward.combine(handle);
    }
    trial.rank.meet();
    forward.checkAll();
    backward.checkDispatch();
    backward.checkCombine();
  }
}

}  // namespace

std::vector<Scenario> backwardScenarios() {
  return {
      {"the backward pass", 4, backwardPass, kProtocol},
      {"weighted combine", 4, weightedCombine, kProtocol | kWideWarps},
      {"the backward pass of a weighted combine", 4, weightedBackward, kProtocol | kWideWarps},
      {"weights with rows of several tiles", 4, wideRows},
      {"gradients may overwrite the forward rows", 4, weightedBackwardInPlace},
      {"weights and gradients of dropped rows", 4, droppedRows},
      {"the backward pass has its own SM counts", 2, backwardBudgets},
  };
}

}  // namespace laneway
