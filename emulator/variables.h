// The variables that shape the emulated machine. docs/testing.md lists them.
#pragma once

#include <cstdlib>

namespace laneway::emulator {

inline int numberIn(const char* variable, int fallback) {
  const char* text = std::getenv(variable);
  return text == nullptr ? fallback : static_cast<int>(std::strtol(text, nullptr, 10));
}

// Whether kernels may use any memory of the process, such as PyTorch's CPU tensors. Bounds are then not checked.
inline bool reachesHostMemory() {
  static const bool reaches = numberIn("LANEWAY_EMULATOR_HOST_MEMORY", 0) != 0;
  return reaches;
}

}  // namespace laneway::emulator
