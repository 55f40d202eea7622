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
  // The same in memory at `base`, which may be null if only the size is wanted.
  template <class Item>
  void place(Item*& array, char* base, uint64_t items) {
    const uint64_t offset = take<Item>(items);
    array = base == nullptr ? nullptr : reinterpret_cast<Item*>(base + offset);
  }
  uint64_t end() const { return end_; }

 private:
  uint64_t end_ = 0;
};

}  // namespace laneway
