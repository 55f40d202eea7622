// Tensor descriptors: checking the caller's, and making the library's.
#pragma once

#include <nccl_ep.h>

#include <array>
#include <cstddef>
#include <initializer_list>
#include <optional>
#include <span>

#include "jit_templates/rows/format.h"
#include "runtime/device.h"

namespace laneway {

// What a call needs to judge addresses.
struct AddressSpace {
  const Device& device;
  ncclComm_t comm;  // the caller's, to which its windows belong
  int place;        // of this rank in its team there
  bool capturing;   // a graph's own allocations have no memory yet, so addresses are taken on trust
};

size_t bytesOf(ncclDataType_t dtype);

// A caller's tensor of known rank and dtype. Every failed check names it.
class Tensor {
 public:
  static constexpr unsigned kAnyRank = 0;
  // Without `dtypes`, any is allowed.
  Tensor(const char* name, const ncclEpTensor_t* given, unsigned rank, std::initializer_list<ncclDataType_t> dtypes);

  const char* name() const { return name_; }
  ncclDataType_t dtype() const { return descriptor_.datatype; }
  size_t rows() const { return descriptor_.sizes[0]; }
  size_t columns() const { return descriptor_.sizes[descriptor_.ndim - 1]; }
  // Over all dimensions but the last.
  size_t allRows() const { return rows() * (descriptor_.ndim == 3 ? descriptor_.sizes[1] : 1); }
  bool isWindow() const { return descriptor_.win_hdl != nullptr; }
  size_t elementBytes() const { return bytesOf(dtype()); }

  // For a tensor of 2 or 3 dimensions. `strides` has one in elements for each, or is null if it is dense.
  void setStrides(const size_t* strides);
  void requireNoOverlap() const;

  // The bytes of a row of a 2D tensor. They must be a positive multiple of `unit`, and at most max_token_bytes.
  uint32_t rowBytes(uint32_t limit, uint32_t unit) const;

  // Whether the storage is what the window and its offset say. Fails if it reaches beyond the window.
  bool liesInWindow(const AddressSpace& space) const;

  // Of a tensor that has a window.
  ncclWindow_t window(const AddressSpace& space) const;
  uint64_t windowOffset() const { return descriptor_.win_offset; }

  // `source` says where the wanted number comes from.
  void requireRows(size_t rows, const char* source) const;
  void requireAtLeastRows(size_t rows, const char* source) const;
  void requireEntries(size_t entries) const;
  void requireColumns(size_t columns, const char* source) const;
  void requireShape(std::initializer_list<size_t> shape) const;

  // The local address of the storage, aligned to `alignment` or to an element. It is null if the tensor is empty.
  char* data(const AddressSpace& space, size_t alignment = 1) const;
  // The same as rows of `rowBytes`, which may end inside the last column.
  Strided strided(const AddressSpace& space, uint32_t rowBytes, size_t alignment = 1) const;
  bool isDense() const { return !strides_; }

 private:
  size_t bytes() const;  // from the first element to the end of the last
  char* windowData(const AddressSpace& space) const;
  void requireInsideWindow(const AddressSpace& space) const;

  const char* name_;
  ncclEpTensor_t descriptor_{};
  std::optional<std::array<size_t, 3>> strides_;
};

constexpr const char* kBatchName = "the batch of the handle's latest update";

// Tokens in a dtype that combine can sum, and the kernel's name for it.
Tensor summableTokens(const char* name, const ncclEpTensor_t* given, unsigned rank);
Dtype summedDtype(const Tensor& tokens);

// `when` completes "must be NULL".
void requireAbsent(const void* given, const char* name, const char* when);

bool hasCounters(const ncclEpLayoutInfo_t& info);

ncclEpTensor_t* allocateDescriptor(ncclDataType_t dtype, std::span<const size_t> sizes);
void destroyDescriptor(ncclEpTensor_t* tensor);

}  // namespace laneway
