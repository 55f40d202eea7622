#include "tools/workload/elements.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace laneway {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// These two do what std::ldexp and std::ilogb do, fast enough to check gigabytes.
double powerOfTwo(int exponent) { return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52); }
int exponentOf(double value) { return static_cast<int>(std::bit_cast<uint64_t>(value) >> 52 & 0x7FF) - 1023; }

int fractionBitsOf(ncclDataType_t dtype) {
  if (dtype == ncclFloat32) return 23;
  return dtype == ncclFloat16 ? 10 : 7;
}

}  // namespace

size_t elementBytesOf(ncclDataType_t dtype) {
  if (dtype == ncclFloat4x2) return 1;
  switch (dtype) {
    case ncclUint8:
    case ncclFloat8e4m3: return 1;
    case ncclBfloat16:
    case ncclFloat16: return 2;
    case ncclInt64: return 8;
    default: return 4;
  }
}

ElementType::ElementType(ncclDataType_t dtype)
    : bytes_(dtype == ncclFloat32 ? 4 : 2),
      fractionBits_(fractionBitsOf(dtype)),
      bias_(dtype == ncclFloat16 ? 15 : 127),
      largest_(static_cast<float>((2 - powerOfTwo(-fractionBits_)) * powerOfTwo(bias_))) {}

float ElementType::round(float value, bool clip) const {
  if (bytes_ == sizeof(float) || std::isnan(value)) return value;
  const int lastBit = std::clamp(exponentOf(value), 1 - bias_, bias_) - fractionBits_;
  const double rounded = std::rint(value * powerOfTwo(-lastBit)) * powerOfTwo(lastBit);
  if (std::abs(rounded) <= largest_) return static_cast<float>(rounded);
  return std::copysign(clip ? largest_ : kInfinity, value);
}

float ElementType::read(const char* element) const {
  if (bytes_ == sizeof(float)) {
    float value = 0;
    std::memcpy(&value, element, sizeof(value));
    return value;
  }
  uint16_t bits = 0;
  std::memcpy(&bits, element, sizeof(bits));
  const int exponent = (bits & 0x7FFF) >> fractionBits_;
  const int fraction = bits & ((1 << fractionBits_) - 1);
  const int units = exponent == 0 ? fraction : fraction + (1 << fractionBits_);
  const float sign = bits >> 15 == 0 ? 1.0F : -1.0F;
  if (exponent == 2 * bias_ + 1) return fraction == 0 ? sign * kInfinity : std::numeric_limits<float>::quiet_NaN();
  return sign * static_cast<float>(units * powerOfTwo(std::max(exponent, 1) - bias_ - fractionBits_));
}

void ElementType::write(float value, char* element) const {
  if (bytes_ == sizeof(float)) {
    std::memcpy(element, &value, sizeof(value));
    return;
  }
  int magnitude = ((2 * bias_ + 1) << fractionBits_) + (std::isnan(value) ? 1 << (fractionBits_ - 1) : 0);
  if (std::isfinite(value)) {
    const int exponent = std::max(exponentOf(value), 1 - bias_);
    const auto units = static_cast<int>(std::abs(value) * powerOfTwo(fractionBits_ - exponent));
    magnitude = ((exponent + bias_ - 1) << fractionBits_) + units;
  }
  const auto bits = static_cast<uint16_t>(magnitude | (std::signbit(value) ? 0x8000 : 0));
  std::memcpy(element, &bits, sizeof(bits));
}

}  // namespace laneway
