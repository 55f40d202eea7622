#include "engine/ll/call.h"

namespace laneway::ll {

size_t slotsIn(const Tensor& tensor, const Group& group) {
  const size_t all = group.config().localExperts();
  return tensor.rows() == all ? all : group.usableSlots();
}

void requireReceivedShape(const Tensor& tensor, const Handle& handle, size_t width) {
  const GroupConfig& config = handle.group().config();
  const size_t ranks = config.ranks;
  const size_t tokens = config.maxTokens;
  if (handle.shape().packed) return tensor.requireColumns(width, "the width of a row");
  if (!handle.shape().expertMajor) return tensor.requireShape({ranks, tokens, width});
  tensor.requireShape({slotsIn(tensor, handle.group()), ranks * tokens, width});
}

Weights weightsOf(const char* name, const ncclEpTensor_t* given, std::initializer_list<size_t> shape,
                  const AddressSpace& space) {
  const Tensor tensor(name, given, static_cast<unsigned>(shape.size()), {ncclFloat32, ncclBfloat16});
  tensor.requireShape(shape);
  return {.data = tensor.data(space), .narrow = tensor.dtype() == ncclBfloat16};
}

}  // namespace laneway::ll
