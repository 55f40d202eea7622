// The baselines' kernels, and the tables that drive them.
#pragma once

#include <nccl.h>

#include <span>
#include <vector>

#include "engine/core/link_model.h"
#include "runtime/compiler.h"
#include "runtime/device.h"
#include "runtime/stream.h"
#include "tools/baselines/parameters.h"

namespace laneway {

// A kernel of that program, which is compiled or taken from the kernel cache.
struct BaselineKernel : Kernel {
  static BaselineKernel copying(const Device& device, const char* name, int blocks, const Pacing& pacing = {});
  static BaselineKernel summing(const Device& device, ncclDataType_t dtype, int blocks);
  static BaselineKernel ofOneWarp(const Device& device, const char* name);

  size_t sharedBytes = 0;
};

// Cuts a row, or a put, into enough pieces that `rows` of them occupy all warps of a kernel.
struct Pieces {
  uint32_t count;
  uint32_t bytes;
};
Pieces piecesFor(const Kernel& kernel, size_t rowBytes, size_t rows);

template <class Item>
DeviceMemory upload(const Stream& stream, const std::vector<Item>& items) {
  DeviceMemory memory = allocateDevice(sizeof(Item) * (items.size() + 1));
  if (!items.empty()) stream.copy(memory.get(), items.data(), sizeof(Item) * items.size());
  stream.synchronize();
  return memory;
}

// Ties each row of one tensor to some rows of another.
class Fan {
 public:
  struct Tie {
    size_t single;
    size_t other;
    float weight = 1;
  };

  Fan(const Stream& stream, size_t rows, size_t rowBytes, std::span<const Tie> ties);

  // Queues `spread`, which reads the single rows, or a sum, which writes them.
  void run(const BaselineKernel& kernel, const char* input, char* output) const;

 private:
  const Stream& stream_;
  baselines::FanCall call_{};
  DeviceMemory counts_;
  DeviceMemory others_;
  DeviceMemory weights_;
};

}  // namespace laneway
