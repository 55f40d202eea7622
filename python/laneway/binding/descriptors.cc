#include "python/laneway/binding/descriptors.h"

#include <vector>

#include "runtime/error.h"

namespace laneway::python {
namespace {

using Dtypes = std::vector<std::pair<PyObject*, ncclDataType_t>>;

// PyTorch never frees a dtype.
Dtypes findDtypes() {
  const Object torch = owned(PyImport_ImportModule("torch"));
  Dtypes dtypes;
  for (const auto& [name, dtype] : {std::pair("bfloat16", ncclBfloat16),
                                    {"int32", ncclInt32},
                                    {"uint8", ncclUint8},
                                    {"float32", ncclFloat32},
                                    {"int64", ncclInt64},
                                    {"float16", ncclFloat16},
                                    {"float8_e4m3fn", ncclFloat8e4m3},
                                    {"float8_e5m2", ncclFloat8e5m2},
                                    {"float8_e8m0fnu", ncclUint8},
                                    {"float4_e2m1fn_x2", ncclFloat4x2}}) {
    dtypes.emplace_back(owned(PyObject_GetAttrString(torch.get(), name)).get(), dtype);
  }
  return dtypes;
}

ncclDataType_t dtypeOf(PyObject* tensor) {
  // Python's lock guards this. A static's own lock could deadlock with it.
  static Dtypes dtypes;
  if (dtypes.empty()) dtypes = findDtypes();
  const Object dtype = attribute<"dtype">(tensor);
  const auto found = std::ranges::find(dtypes, dtype.get(), &Dtypes::value_type::first);
  if (found != dtypes.end()) return found->second;
  const Object name = owned(PyObject_Str(dtype.get()));
  fail(ncclInvalidArgument, "a tensor has the dtype {}, which no call takes.",
       PyUnicode_AsUTF8AndSize(name.get(), nullptr));
}

unsigned readExtents(const Object& tuple, std::array<size_t, 3>& extents) {
  const Py_ssize_t count = PyTuple_Size(tuple.get());
  require(count >= 1 && count <= std::ssize(extents), "a tensor has {} dimensions, but must have 1 to 3.", count);
  for (Py_ssize_t axis = 0; axis < count; ++axis) extents[axis] = numberIn(PyTuple_GetItem(tuple.get(), axis));
  return static_cast<unsigned>(count);
}

}  // namespace

ncclEpTensor_t* Descriptors::describe(PyObject* tensor, size_t blocks, const size_t** strides) {
  if (tensor == nullptr) return nullptr;
  Entry& entry = entries_.at(used_++);
  entry = {NCCL_EP_TENSOR_INIT, {}, {}};
  ncclEpTensor_t& made = entry.descriptor;
  made.datatype = dtypeOf(tensor);
  made.data = PyLong_AsVoidPtr(callMethod<"data_ptr">(tensor).get());
  made.ndim = readExtents(attribute<"shape">(tensor), entry.sizes);
  made.sizes = entry.sizes.data();
  if (strides != nullptr) {
    readExtents(callMethod<"stride">(tensor), entry.strides);
    *strides = entry.strides.data();
  }
  if (blocks != 0 && made.ndim == 2) {
    made.ndim = 3;
    entry.sizes = {blocks, entry.sizes[0] / blocks, entry.sizes[1]};
    entry.strides = {entry.sizes[1] * entry.strides[0], entry.strides[0], entry.strides[1]};
  }
  return &made;
}

}  // namespace laneway::python
