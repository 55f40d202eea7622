// A tensor in device memory with its descriptor, and copies to and from it.
#pragma once

#include <nccl_ep.h>

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "runtime/device.h"
#include "runtime/stream.h"
#include "runtime/window.h"

namespace laneway {

// It starts with every bit set, which is NaN or -1. So does a guard on each side of it.
// Its rows run over all dimensions but the last, or over the only one.
class DeviceTensor {
 public:
  // With `windowOf` this is collective, and the descriptor has a window of that communicator in place of `data`.
  // The tensor starts `skippedBytes` later than it must.
  DeviceTensor(const Stream& stream, ncclDataType_t dtype, std::vector<size_t> sizes, ncclComm_t windowOf = nullptr,
               size_t skippedBytes = 0);
  DeviceTensor(const DeviceTensor&) = delete;
  DeviceTensor& operator=(const DeviceTensor&) = delete;

  ncclEpTensor_t* get() { return &descriptor_; }
  const ncclEpTensor_t* get() const { return &descriptor_; }
  char* data() const;
  size_t rows() const { return sizes_[0] * (sizes_.size() == 3 ? sizes_[1] : 1); }
  // Whether it was made with any elements.
  bool holdsAny() const;
  // Describes only the first `rows` of those that it was made with. Without any, `data` is NULL.
  void setRows(size_t rows);
  // Describes it by its address from now on.
  void forgetWindow();

  void poison() const;
  void zero() const;
  bool guardsIntact() const;

  void writeRows(const std::function<void(size_t row, std::span<char> bytes)>& fill) const;
  void readRows(const std::function<void(size_t row, std::span<const char> bytes)>& visit) const;

  // Convert from and to the dtype, which is fp32, bf16, int32 or int64.
  void writeNumbers(const std::function<double(size_t index)>& number) const;
  std::vector<double> readNumbers() const;

 private:
  char* start() const { return (window_ ? window_->local() : memory_.get()) + skippedBytes_; }
  template <class Transfer>
  void inBlocks(Transfer transfer) const;

  const Stream& stream_;
  std::vector<size_t> sizes_;
  size_t elementBytes_;
  size_t rowBytes_;
  size_t paddedBytes_;
  size_t skippedBytes_;
  DeviceMemory memory_;
  std::optional<Window> window_;
  ncclEpTensor_t descriptor_;
};

// Whether the bytes are as a new tensor's.
bool isPoison(std::span<const char> bytes);

}  // namespace laneway
