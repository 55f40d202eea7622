// How one dispatch or combine cuts its rows, splits its warps, and uses the rings and shared memory.
#pragma once

#include "engine/ht/plan.h"

namespace laneway::ht {

// Ranks with equal configs and rows get equal tilings and rings, which always fit shared memory and the window.
struct RowShape {
  uint32_t bytes;
  int topk;
  uint32_t scaleBytes = 0;  // in a dispatch
  bool weights = false;     // in a dispatch
  bool quantized = false;   // by the kernel, so each tile has scales of its own
};

struct CallShape {
  RowShape rows;
  Pass pass = kForward;
  int tokens = 0;
  bool offersWindow = false;
  // In a combine.
  bool expertMajor = false;
  FormatId format = FormatId::kBf16;
  // In a dispatch.
  bool weighs = false;  // it makes the gradients of a weighted combine
};

struct DispatchPlan {
  PipePlan pipe;
  Transit direct;
  size_t sharedBytes;
};
DispatchPlan planDispatch(const Plan& group, const CallShape& shape);

struct CombinePlan {
  PipePlan pipe;
  SumPlan sums;
  size_t sharedBytes;
};
// With sums of hundreds of terms, its crew may have fewer warps than the kernel allows.
CombinePlan planCombine(const Plan& group, const CallShape& shape);

}  // namespace laneway::ht
