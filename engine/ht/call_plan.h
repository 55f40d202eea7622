// How one dispatch or combine cuts its rows, splits its warps, and uses the rings and shared memory.
#pragma once

#include <optional>

#include "engine/core/payload.h"
#include "engine/ht/plan.h"

namespace laneway::ht {

// Ranks with equal configs and rows get equal tilings and rings, which always fit shared memory and the window.
struct CallShape {
  RowSizes rows;  // of a combine: the bytes that are summed, and the format that they travel in
  int topk;
  Entry entry;
  Pass pass = kForward;
  int tokens = 0;
  bool offersWindow = false;
  bool expertMajor = false;
  bool byExperts = false;  // that kernel runs in place of `entry`, also if the call then takes the rings
};

struct DispatchPlan {
  PipePlan pipe;
  Transit direct;
  size_t sharedBytes;
};
DispatchPlan planDispatch(const Plan& group, const CallShape& shape);

// For a dispatch with a signal. There is none if a lane cannot stage one token.
struct DispatchByExperts {
  DispatchPlan rings;
  ExpertsPlan plan;
  size_t sharedBytes;
};
std::optional<DispatchByExperts> planByExperts(const Plan& group, CallShape shape);

// For a combine whose signal has parts of `partBytes`, a multiple of kNarrowestColumnTile.
constexpr uint32_t kNarrowestColumnTile = 512;
constexpr uint32_t kWidestColumnTile = 1024;
struct CombineByColumns {
  PipePlan pipe;
  int tokensPerTurn;
  size_t sharedBytes;
};
CombineByColumns planByColumns(const Plan& group, const CallShape& shape, uint32_t partBytes);

struct CombinePlan {
  PipePlan pipe;
  SumPlan sums;
  size_t sharedBytes;
};
// With sums of hundreds of terms, its crew may have fewer warps than the kernel allows.
CombinePlan planCombine(const Plan& group, const CallShape& shape);

}  // namespace laneway::ht
