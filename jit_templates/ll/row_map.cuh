// Reading and writing the row map, which a dispatch leaves in the handle's memory for the combine.
//
// That memory may be the caller's, who may have zeroed or reused any part of it. So each number is sealed with a key of
// the dispatch that wrote it. Anything else almost surely opens as a number that is out of range.
#pragma once

#include "jit_templates/group/threads.cuh"
#include "jit_templates/ll/parameters.h"

namespace laneway::ll {

// Sealing and opening are the same. Zeros, -1 and small numbers never open as one from -1 to 2^29.
inline int32_t sealed(const RowMap& map, uint32_t dispatch, int32_t number) {
  return number ^ static_cast<int32_t>((map.stamp + dispatch) * 0x9E3779B1 >> 3 | 1U << 30);
}

// Whether an opened number is -1 or below `end`.
constexpr bool isSound(int32_t number, int32_t end) { return number >= -1 && number < end; }

inline int32_t* rowsOf(const RowMap& map, int home, int token) {
  return map.rows + (static_cast<int64_t>(home) * map.maxTokens + token) * map.topk;
}

}  // namespace laneway::ll
