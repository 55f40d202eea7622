// One rank's tensors for a workload: it makes the three calls with them, and checks the results against the reference.
#pragma once

#include <optional>

#include "tools/workload/device_tensor.h"
#include "tools/workload/owners.h"
#include "tools/workload/reference.h"

namespace laneway {

// Choices of the caller that leave the rows as they are.
struct CallStyle {
  ncclDataType_t idDtype = ncclInt64;
  ncclDataType_t counterDtype = ncclInt32;
  bool globalIds = false;
  bool unusedRowsMarked = false;
  bool sendOnly = false;
  bool tokensInWindow = false;
  bool scalesInWindow = false;
  bool resultsInWindow = false;
  size_t skippedBytes = 0;  // at the start of each of those three
  bool countsUnpadded = false;
  // High throughput, expert-major: the granularity of each call's signal, or 0. The combine's flags start as set.
  int signalRows = 0;
  int signalColumns = 0;
  bool inputInWindow = false;
};

void writeTokens(const DeviceTensor& tokens, const Workload& workload, int home);
// Gives each real row its experts' result, and the others NaN.
void writeResults(const DeviceTensor& results, const Reference& reference, const std::vector<ReceivedRow>& rows);

// The counters that one call gets.
struct CounterTensors {
  CounterTensors(const Stream& stream, const Shape& shape, const CallStyle& style);

  DeviceTensor expertRows;  // rank-major: rows from each rank
  DeviceTensor offsets;
  DeviceTensor total;
  DeviceTensor unpadded;
  // Packed.
  DeviceTensor sourceTokens;
  DeviceTensor ends;
  ncclEpLayoutInfo_t info = NCCL_EP_LAYOUT_INFO_INIT;
};

// Its flags start as -1.
struct OwnedSignal {
  // For `extent` rows or columns. With a granularity of 0 it has no flags.
  OwnedSignal(const Stream& stream, int granularity, int extent);

  ncclEpSignal_t* given() { return signal.granularity != 0 ? &signal : nullptr; }
  // Fails unless just the first `parts` flags are set.
  void expectSet(size_t parts) const;

  DeviceTensor flags;
  ncclEpSignal_t signal = NCCL_EP_SIGNAL_INIT;
};

class Layer {
 public:
  Layer(const Rank& rank, const Workload& workload, const CallStyle& style = {});

  // Takes another workload of the same shape into the same tensors, and poisons the outputs.
  void load(const Workload& workload);

  // Expects from now on that a rank is masked. The outputs stay as they are.
  void lose(int rank);

  const Workload& workload() const { return *workload_; }
  const Reference& reference() const { return *reference_; }

  // These only queue work on the rank's stream. `dispatch` and `combine` are their start and `complete`.
  void startDispatch(const OwnedHandle& handle) const;
  void startCombine(const OwnedHandle& handle) const;
  void complete(const OwnedHandle& handle) const;
  void update(const OwnedHandle& handle) const;
  void dispatch(const OwnedHandle& handle) const;
  void combine(const OwnedHandle& handle) const;
  void queueAll(const OwnedHandle& handle) const;

  // These wait for the stream, and fail at the first difference. Rows that no call may write must be untouched.
  void checkUpdate() const;
  void checkDispatch() const;
  void checkCombine() const;
  void checkAll() const;

  // Meets the other ranks, makes all three calls and checks them.
  void run(const OwnedHandle& handle) const;

  DeviceTensor table;  // `update` gives it to the handle if the workload has one
  DeviceTensor ids;
  DeviceTensor tokens;
  DeviceTensor scales;
  DeviceTensor globalScale;
  DeviceTensor weights;
  DeviceTensor receivedTokens;
  DeviceTensor receivedScales;
  DeviceTensor receivedWeights;
  DeviceTensor receivedIds;
  DeviceTensor results;        // NaN in every row that holds no token
  DeviceTensor resultWeights;  // the same, for a weighted or backward combine
  DeviceTensor combined;
  DeviceTensor weightGradients;
  OwnedSignal dispatchSignal;
  OwnedSignal combineSignal;
  CounterTensors updateCounters;
  CounterTensors dispatchCounters;
  ncclEpDispatchInputs_t dispatchInputs = NCCL_EP_DISPATCH_INPUTS_INIT;
  ncclEpDispatchOutputs_t dispatchOutputs = NCCL_EP_DISPATCH_OUTPUTS_INIT;
  ncclEpCombineInputs_t combineInputs = NCCL_EP_COMBINE_INPUTS_INIT;
  ncclEpCombineOutputs_t combineOutputs = NCCL_EP_COMBINE_OUTPUTS_INIT;
  ncclEpDispatchConfig_t dispatchConfig = NCCL_EP_DISPATCH_CONFIG_INIT;
  ncclEpCombineConfig_t combineConfig = NCCL_EP_COMBINE_CONFIG_INIT;

 private:
  // Unlike poison, this differs from the id of no expert.
  static constexpr double kUntouchedId = -7;

  Layer(const Rank& rank, const Shape& shape, const CallStyle& style);

  const Received& received() const { return reference_->received(rank_.index()); }
  bool hasExperts() const { return rank_.index() >= workload().shape().attentionRanks; }
  int firstId() const;
  void fillStructs(const Shape& shape);
  void adopt(const Workload& workload);
  void writeResultWeights() const;
  void checkCounters(const CounterTensors& counters, const std::vector<int>& expertRows) const;
  lanewayDispatchOptions_t dispatchOptions(std::vector<size_t>& strides) const;
  void checkReceivedTokens() const;
  void checkRow(const char* name, size_t index, std::span<const char> bytes, std::vector<char> Payload::* part) const;
  void checkReceivedScales() const;
  void checkReceivedMetadata() const;
  void checkRankMajorMetadata() const;
  void checkRowWeightGradients() const;
  void checkResultsUnchanged() const;

  const Rank& rank_;
  CallStyle style_;
  std::unique_ptr<const Workload> workload_;
  std::unique_ptr<const Reference> reference_;
};

}  // namespace laneway
