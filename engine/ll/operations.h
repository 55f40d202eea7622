// The low-latency operations. Each checks all of its arguments and then launches at most one kernel.
#pragma once

#include "engine/handle.h"
#include "engine/payload.h"

namespace laneway::ll {

void update(Handle& handle, const Tensor& ids, const ncclEpLayoutInfo_t& info, CUstream stream);

void dispatch(Handle& handle, const DispatchArguments& arguments, Recipe recipe, CUstream stream);

void combine(Handle& handle, const CombineArguments& arguments, CUstream stream);

// Queues the receiving half of the handle's `send_only` call, if it has one.
void complete(Handle& handle, CUstream stream);

}  // namespace laneway::ll
