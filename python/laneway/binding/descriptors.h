// Descriptors of PyTorch's tensors. They are read through Python, so one build serves every release of PyTorch.
#pragma once

#include <nccl_ep.h>

#include "python/laneway/binding/python.h"

namespace laneway::python {

// Holds those of one call. Each function gives null for a tensor that is missing.
class Descriptors {
 public:
  explicit Descriptors(const Arguments& arguments) : arguments_(arguments) {}

  // The tensor must be dense. With `blocks`, the rows of a 2D one are described as that many blocks.
  template <Name kName>
  ncclEpTensor_t* dense(size_t blocks = 0) {
    return describe(arguments_.find<kName>(), blocks, nullptr);
  }
  template <Name kName>
  ncclEpTensor_t* strided(const size_t*& strides, size_t blocks = 0) {
    return describe(arguments_.find<kName>(), blocks, &strides);
  }

 private:
  using Extents = std::array<size_t, 3>;
  struct Entry {
    ncclEpTensor_t descriptor;
    Extents sizes;
    Extents strides;
  };

  ncclEpTensor_t* describe(PyObject* tensor, size_t blocks, const size_t** strides);

  const Arguments& arguments_;
  std::array<Entry, 12> entries_;
  size_t used_ = 0;
};

}  // namespace laneway::python
