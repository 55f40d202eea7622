// Laying out buffers.
#pragma once

#include <cstdint>
#include <utility>

#include "jit_templates/parameters.h"

namespace laneway {

template <class Number>
constexpr Number roundDown(Number value, uint32_t unit) {
  return value / unit * unit;
}

// Hands out consecutive offsets, each at the start of a cache line.
class Offsets {
 public:
  template <class Item>
  uint64_t take(uint64_t items) {
    return std::exchange(end_, end_ + roundUp(items * sizeof(Item), kLineBytes));
  }
  uint64_t end() const { return end_; }

 private:
  uint64_t end_ = 0;
};

}  // namespace laneway
