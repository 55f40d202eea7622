// What a group takes the links inside a team to be. It decides how deep the rings are, and how low latency sends.
#pragma once

#include <cstdint>

#include "runtime/settings.h"
#include "runtime/topology.h"

namespace laneway {

constexpr const char* kLinkVariable = "LANEWAY_LINK_GBPS";
constexpr const char* kPaceVariable = "LANEWAY_PACE_GBPS";
constexpr const char* kPaceLatencyVariable = "LANEWAY_PACE_LATENCY_US";
constexpr double kSlowestLink = 0.1;
constexpr double kFastestLink = 10'000;
constexpr double kLongestLatencyUs = 1000;

struct LinkModel {
  double gbPerS = 0;       // that a rank can send, and receive meanwhile
  double roundTripUs = 0;  // under load
  bool sharedGpu = false;  // then there is no link, and the ranks' rings compete for one L2

  static LinkModel usualFor(int architecture);

  uint64_t bytesIn(double us) const { return static_cast<uint64_t>(gbPerS * 1000 * us); }
};

// The GB/s that the user has set, if any.
std::optional<double> givenLink(Settings& settings);
LinkModel resolveLinkModel(const Wiring& wiring, int architecture, Settings& settings);

// The scale model's request that the kernels wait as if they had a link; see jit_templates/rows/pacer.cuh.
struct Pacing {
  double gbPerS = 0;  // 0 is endless
  double addedLatencyUs = 0;

  bool wanted() const { return gbPerS != 0 || addedLatencyUs != 0; }
  // For a kernel's spec.
  std::string lines() const;
};

// Fails unless a group that is paced is one team on one GPU.
Pacing resolvePacing(const Wiring& wiring, Settings& settings);

}  // namespace laneway
