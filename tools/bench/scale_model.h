// The scale model: an eighth of each rank runs on one GPU, which then carries the load of one whole rank. Lanes are
// independent, so the time of the eighth is that of the whole.
#pragma once

#include <array>

#include "tools/case.h"
#include "tools/workload/rank.h"

namespace laneway {

constexpr int kModelScale = 8;

// What runs for a case: the case itself, or in the scale model its eighth. Fails for one that has no eighth.
Case runnable(const Case& chosen, const DeviceLimits& device);

// The bytes of rows that the busiest rank sends or receives in each step.
PerStep<size_t> busiestBytes(const Workload& workload);

// A figure that the paced link is built on, and what plain copies give back. Both are those of a whole rank.
struct LinkFigure {
  const char* key;  // in JSON
  const char* name;
  double wanted;
  double measured;
};
using SelfCheck = std::vector<LinkFigure>;

// Collective. `pacing` is that of the eighth.
SelfCheck checkLink(const Rank& rank, const Pacing& pacing);

// Fails if a figure is more than 10% off.
void requirePassed(const SelfCheck& check);

}  // namespace laneway
