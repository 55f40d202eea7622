// What dispatch and combine share on the host.
#pragma once

#include <initializer_list>
#include <limits>

#include "engine/core/digest.h"
#include "engine/ll/algorithm.h"

namespace laneway::ll {

// The first size that a tensor with an entry for each slot must have. It may leave out those that are always empty.
size_t slotsIn(const Tensor& tensor, const Group& group);

// The dimensions of a tensor of received rows, and its shape: [L, R * M, width], [R, M, width] or, packed, [any,
// width].
inline unsigned receivedDimensions(const Handle& handle) { return handle.shape().packed ? 2 : 3; }
void requireReceivedShape(const Tensor& tensor, const Handle& handle, size_t width);

inline int32_t rowsIn(const Tensor& tensor) {
  return static_cast<int32_t>(std::min<size_t>(tensor.allRows(), std::numeric_limits<int32_t>::max()));
}

Weights weightsOf(const char* name, const ncclEpTensor_t* given, std::initializer_list<size_t> shape,
                  const AddressSpace& space);

// A digest of the handle's shape and of `choices`, which must be equal on all ranks.
template <class... Choices>
uint32_t signatureOf(const Handle& handle, Choices... choices) {
  return digestOf(handle.shape().topk, handle.shape().expertMajor, handle.shape().packed, choices...);
}

// With masks or across teams a lane's receiving half waits for the sending halves of all lanes. The halves are then
// always two kernels, so that the lanes need not run at once.
template <class Call>
void Handle::start(Launch& launch, KernelId id, Call& call, size_t sharedBytes, bool sendOnly) {
  const GroupConfig& config = group().config();
  const Kernel& kernel = group().kernel(id);
  lostPending_ = false;
  call.sends = true;
  call.receives = !sendOnly && !config.masks && !config.acrossTeams();
  launch.run(kernel, call, sharedBytes);
  if (call.receives) return;
  call.sends = false;
  call.receives = true;
  if (!sendOnly) return launch.run(kernel, call, sharedBytes);
  for (Pending& earlier : algorithm_.pending) earlier.overtaken = true;
  algorithm_.pending.push_back(
      {this, launch.stream(), [&kernel, call, sharedBytes](Launch& later, bool overtaken) mutable {
         call.overtaken = overtaken;
         later.run(kernel, call, sharedBytes);
       }});
}

}  // namespace laneway::ll
