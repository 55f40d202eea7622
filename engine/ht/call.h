// What the high-throughput calls share on the host.
#pragma once

#include "engine/ht/algorithm.h"

namespace laneway::ht {

constexpr const char* kTopk = "the handle's top-k";

// The tensor must have at least `entries`.
Counter counterIn(const Tensor& tensor, int entries, const AddressSpace& space);
// Those of the experts need an entry for the rank's first `slots`.
Counters countersOf(const ncclEpLayoutInfo_t& info, const ncclEpTensor_t* unpadded, const RowMap& map, int slots,
                    const AddressSpace& space);

// Fills in all that does not depend on the received rows. `batch` is the tensor with a row for each of this rank's
// tokens.
void startCall(PipeCall& call, const Handle& handle, const Launch& launch, const Tensor& batch);

// Tokens with the dtype and the width of `model`.
Tensor tokensLike(const char* name, const ncclEpTensor_t* given, const Tensor& model);

// FP32 numbers for the received rows: one for each, or with `topk` above 0 that many.
Tensor rowWeights(const char* name, const ncclEpTensor_t* given, const Tensor& tokens, int topk);

// Applies the group's rule on windows to the tensor of received rows. If it is one and the call `mayBeDirect`, offers
// it to the peers.
void offerWindow(PipeCall& call, const GroupConfig& config, const Tensor& received, const AddressSpace& space,
                 bool mayBeDirect);

// The flags of a signal that may be NULL. A part is some of the `extent` rows or columns of the received tensor, and
// `checkGranularity` fails unless their number is allowed.
Signal signalOf(const char* name, const ncclEpSignal_t* given, const Handle& handle, const AddressSpace& space,
                ncclEpSignalUnit_t unit, size_t extent, const std::function<void(uint32_t)>& checkGranularity);

inline Domain domainOf(const PipeCall& call) {
  return call.signal.flags != nullptr ? Domain::kDefault : Domain::kRemote;
}

}  // namespace laneway::ht
