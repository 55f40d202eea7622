// Inputs for the tests of the plans.
#pragma once

#include <map>
#include <string>

#include "engine/core/group_config.h"
#include "tools/workload/workload.h"

namespace laneway {

constexpr DeviceLimits kH100{.sms = 132, .architecture = 90, .sharedBytes = 232448};
constexpr Shape kDeepSeekV3{.ranks = 8, .tokens = 4096, .hidden = 7168, .experts = 256, .topk = 8};

// Settings that see only these variables.
inline Settings settingsWith(std::map<std::string, std::string> variables) {
  return Settings([known = std::move(variables)](const char* name) {
    const auto found = known.find(name);
    return found == known.end() ? nullptr : found->second.c_str();
  });
}

inline GroupConfig resolvedFor(const Shape& shape, std::map<std::string, std::string> variables = {},
                               const DeviceLimits& device = kH100, int teamSize = 0) {
  Settings settings = settingsWith(std::move(variables));
  const Wiring wiring{shape.ranks, teamSize == 0 ? shape.ranks : teamSize, GinBackend::kGdaki, GinBackend::kGdaki};
  return resolveGroupConfig(groupConfigFor(shape), wiring, device, settings, groupOptionsFor(shape));
}

}  // namespace laneway
