// The token dtypes as plain numbers. It shares no code with the kernels or the emulator, which it checks.
#pragma once

#include <nccl_ep.h>

#include <cmath>
#include <cstddef>

namespace laneway {

// Of any dtype that a test uses.
size_t elementBytesOf(ncclDataType_t dtype);

class ElementType {
 public:
  explicit ElementType(ncclDataType_t dtype);

  size_t bytes() const { return bytes_; }
  float largest() const { return largest_; }
  // The distance from 1 to the next value, and from 0.
  float epsilon() const { return std::ldexp(1.0F, -fractionBits_); }
  float smallest() const { return std::ldexp(epsilon(), 1 - bias_); }

  // The nearest value of the type, ties to even. Beyond its range that is infinity, or `largest` with `clip`.
  float round(float value, bool clip = false) const;

  float read(const char* element) const;
  // `value` must be one of the type.
  void write(float value, char* element) const;

 private:
  size_t bytes_;
  int fractionBits_;
  int bias_;
  float largest_;
};

}  // namespace laneway
