// What the host passes to the kernels of the benchmark's baselines. No call of the library runs them.
#pragma once

#include "jit_templates/parameters.h"

namespace laneway::baselines {

// Each warp of a copying kernel moves a piece at a time through shared memory.
constexpr int kCopyWarps = 32;
constexpr int kSumWarps = 16;

// Ties each of `rows` single rows to at most `fan` rows of another tensor.
struct FanCall {
  const char* input;
  char* output;
  const int32_t* counts;  // [row]
  const int32_t* others;  // [row][fan]
  const float* weights;   // [row][fan], for a sum
  int32_t rows;
  int32_t fan;
  uint32_t rowBytes;
  uint32_t pieces;
  uint32_t pieceBytes;
};

// What goes to one rank.
struct Put {
  const char* from;  // in this rank's send segment
  char* to;          // in that rank's receive segment
  uint64_t bytes;
  uint64_t* flags;  // that rank's work segment
};

// A work segment has a flag for each block and rank. A block's own entry counts its meetings.
struct PutCall {
  const Put* puts;  // [rank]
  uint32_t* failed;
  uint64_t timeoutNs;
  int32_t rank;
  int32_t ranks;
  uint32_t pieces;  // of the longest put
  uint32_t pieceBytes;
};

// One rank's memory, in the scale model.
struct PacedEnd {
  const char* source;
  char* target;
  LinkClocks* clocks;
};

// Each piece of a source goes to the same place in a target. The other ranks take turns at the far end.
struct PacedCall {
  const PacedEnd* ends;  // [rank]
  int32_t rank;
  int32_t ranks;
  uint32_t pieces;
  uint32_t pieceBytes;
  bool loads;  // from the others' sources, and otherwise it stores into their targets
};

struct IdleCall {
  int64_t ns;
};

struct FlagsCall {
  int32_t* flags;
  int32_t parts;
  uint64_t* time;  // when the flags were reset, and then the nanoseconds until the first was seen
};

}  // namespace laneway::baselines
