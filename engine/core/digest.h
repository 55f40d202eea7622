// A short digest of a few numbers, through which kernels notice that two things differ.
#pragma once

#include <cstdint>

namespace laneway {

// Its high bits are the best.
template <class... Numbers>
constexpr uint32_t digestOf(Numbers... numbers) {
  constexpr uint64_t kMultiplier = 0x9E3779B97F4A7C15;
  uint64_t digest = 1;
  ((digest = ((digest ^ digest >> 32) * kMultiplier + static_cast<uint64_t>(numbers)) * kMultiplier), ...);
  return static_cast<uint32_t>(digest >> 32);
}

}  // namespace laneway
