// The high-throughput operations. Each checks all of its arguments and then launches one kernel.
#pragma once

#include "engine/handle.h"
#include "engine/payload.h"

namespace laneway::ht {

void update(Handle& handle, const Tensor& ids, const ncclEpLayoutInfo_t& info, CUstream stream);

void dispatch(Handle& handle, const DispatchArguments& arguments, Recipe recipe, CUstream stream);

void combine(Handle& handle, const CombineArguments& arguments, CUstream stream);
void combineWeighted(Handle& handle, const CombineArguments& arguments, CUstream stream);
void combineWeightedBackward(Handle& handle, const ncclEpCombineInputs_t& forward, const ncclEpTensor_t* outputGradient,
                             const ncclEpDispatchOutputs_t& gradients, CUstream stream);

}  // namespace laneway::ht
