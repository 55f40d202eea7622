// The decisions that follow from a high-throughput group's config.
#pragma once

#include "engine/ht/buffer_plan.h"

namespace laneway::ht {

struct Plan : GroupPlan {
  // Fails if the GPU's shared memory is too small for the number of experts.
  explicit Plan(const GroupConfig& resolved);

  // Of a dispatch or combine, the warps that move rows.
  int workersOf(Entry entry) const { return kernels[kernel(entry)].warps - kFlagWarps - gateways; }

  int gateways;
  int routeLanes;
  KernelId route;
  WindowPlan window;
  RouteScratch routeScratch;
};

}  // namespace laneway::ht
