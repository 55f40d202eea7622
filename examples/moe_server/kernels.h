// The model's small kernels. Each runs once for every index: as a GPU thread, through NVRTC, or in a loop on the CPU.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

namespace moe {

// Stands in for a checkpoint. Weight `at` of a matrix is uniform in +-scale, and follows from the matrix's number.
struct Fill {
  float* weights;
  unsigned long matrix;
  float scale;
  void operator()(size_t at) const {
    unsigned long bits = (matrix << 32) + at + 1;
    for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 31) * 0x9E3779B97F4A7C15;
    weights[at] = (static_cast<float>(bits >> 40) / (1 << 23) - 1) * scale;
  }
};

struct Copy {
  const float* from;
  float* to;
  void operator()(size_t at) const { to[at] = from[at]; }
};

struct Add {
  const float* term;
  float* sum;
  void operator()(size_t at) const { sum[at] += term[at]; }
};

// RMS norm.
struct Normalize {
  const float* tokens;
  float* normalized;
  size_t hidden;
  void operator()(size_t token) const {
    const size_t first = token * hidden;
    float squares = 0;
    for (size_t at = first; at < first + hidden; ++at) squares += tokens[at] * tokens[at];
    const float scale = 1 / sqrtf(squares / hidden + 1e-6F);
    for (size_t at = first; at < first + hidden; ++at) normalized[at] = tokens[at] * scale;
  }
};

// A softmax over the top-k logits, which it overwrites. A graph has a fixed batch, so the rows from `*tokens` on get
// the id -1, which names no expert.
struct Route {
  float* logits;
  const size_t* tokens;
  int* ids;
  float* weights;
  size_t experts;
  size_t topk;
  void operator()(size_t token) const {
    float* own = logits + token * experts;
    const size_t first = token * topk;
    const bool real = token < *tokens;
    float largest = 0;
    float sum = 0;
    for (size_t at = first; at < first + topk; ++at) {
      int best = 0;
      for (int expert = 1; expert < static_cast<int>(experts); ++expert) best = own[expert] > own[best] ? expert : best;
      if (at == first) largest = own[best];
      ids[at] = real ? best : -1;
      sum += weights[at] = expf(own[best] - largest);
      own[best] = -3e38F;
    }
    for (size_t at = first; at < first + topk; ++at) weights[at] /= sum;
  }
};

// SwiGLU. Each row of `projected` has `inner` gates and then as many values.
struct Gate {
  const float* projected;
  float* gated;
  size_t inner;
  void operator()(size_t at) const {
    const float* gate = projected + at / inner * inner + at;
    gated[at] = *gate / (1 + expf(-*gate)) * gate[inner];
  }
};

}  // namespace moe
