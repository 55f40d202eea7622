// The variables that shape the emulated machine. docs/testing.md lists them.
#pragma once

#include <cstdlib>

#include "jit_templates/parameters.h"

namespace laneway::emulator {

inline int numberIn(const char* variable, int fallback) {
  const char* text = std::getenv(variable);
  return text == nullptr ? fallback : static_cast<int>(std::strtol(text, nullptr, 10));
}

// Each thread is a fiber. Two are enough to run every collective and every strided loop for real, and much faster
// than 32.
inline int warpWidth() {
  static const int width = numberIn("LANEWAY_EMULATOR_WIDE_WARPS", 0) != 0 ? kThreadsPerWarp : 2;
  return width;
}

// Whether kernels may use any memory of the process, such as PyTorch's CPU tensors. Bounds are then not checked.
inline bool reachesHostMemory() {
  static const bool reaches = numberIn("LANEWAY_EMULATOR_HOST_MEMORY", 0) != 0;
  return reaches;
}

}  // namespace laneway::emulator
