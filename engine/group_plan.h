// The decisions that follow from a group's config.
#pragma once

#include "engine/ht/buffer_plan.h"
#include "engine/ll/buffer_plan.h"
#include "runtime/window.h"

namespace laneway {

struct GroupPlan {
  GroupPlan() = default;
  explicit GroupPlan(const GroupConfig& resolved);

  // Of the group's window.
  uint64_t windowBytes() const { return config.lowLatency ? control.bytes : window.bytes; }
  uint64_t controlBytes() const { return config.lowLatency ? control.bytes : window.controlBytes; }
  size_t stateBytes() const { return sizeof(RankState) + config.localExperts() * sizeof(uint64_t); }
  // The device memory of the group itself, without its handles and inboxes.
  uint64_t groupBytes() const;

  GroupConfig config;
  KernelSpec spec;
  ht::WindowPlan window;
  ht::RouteScratch routeScratch{};
  ll::ControlPlan control;
  DevCommPlan devComm;
};

}  // namespace laneway
