// Arithmetic in stream order, which a graph can capture. A server is linked with arithmetic_gpu.cc, or for the emulator
// with arithmetic_cpu.cc.
#pragma once

#include <cuda.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <variant>

#include "kernels.h"

namespace moe {

// For the results of the driver, NCCL, NVRTC and cuBLAS, which all have 0 for success.
inline void check(int result, const char* action) {
  if (result != 0) throw std::runtime_error(std::string("cannot ") + action + ": error " + std::to_string(result));
}

using Kernel = std::variant<Fill, Copy, Add, Normalize, Route, Gate>;

// `blocks` times, each with the next matrices: out [rows, outputs] = in [rows, inputs] x weights [inputs, outputs].
struct Product {
  const float* in;
  const float* weights;
  float* out;
  size_t rows;
  size_t inputs;
  size_t outputs;
  size_t blocks = 1;
};

class Arithmetic {
 public:
  virtual ~Arithmetic() = default;
  virtual void run(Kernel kernel, size_t indices) = 0;
  virtual void multiply(const Product& product) = 0;
};

std::unique_ptr<Arithmetic> arithmeticOn(CUstream stream);

// Zeroed memory that lives as long as the process. Pinned memory is the host's, and kernels can use it too.
template <class Number>
Number* allocate(size_t count, CUstream stream, bool pinned = false) {
  void* memory = nullptr;
  check(pinned ? cuMemHostAlloc(&memory, count * sizeof(Number), CU_MEMHOSTALLOC_DEVICEMAP)
               : cuMemAlloc(reinterpret_cast<CUdeviceptr*>(&memory), count * sizeof(Number)),
        "allocate memory for a model of this size");
  check(cuMemsetD32Async(reinterpret_cast<CUdeviceptr>(memory), 0, count * sizeof(Number) / 4, stream), "clear memory");
  return static_cast<Number*>(memory);
}

}  // namespace moe
