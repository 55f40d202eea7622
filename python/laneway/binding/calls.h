// The calls that move rows. Each takes a group, a stream and a kind of handle, and then the keywords of _binding.pyi.
#pragma once

#include "python/laneway/binding/group.h"

namespace laneway::python {

inline OwnGroup& groupOf(const Arguments& arguments) { return arguments.capsuleAt<OwnGroup>(0); }
inline CUstream streamOf(const Arguments& arguments) {
  return groupOf(arguments).streamFor(static_cast<CUstream>(PyLong_AsVoidPtr(arguments.at(1))));
}

Object route(const Arguments& arguments);
Object dispatch(const Arguments& arguments);
Object combine(const Arguments& arguments);
Object combineWeightedBackward(const Arguments& arguments);

}  // namespace laneway::python
