#include "engine/core/link_model.h"

#include <cmath>

#include "runtime/architecture.h"
#include "runtime/error.h"
#include "runtime/format.h"

namespace laneway {

// The bandwidths are what a copy reaches: on NVLink 3, 4 and 5, and on the PCIe 4 or 5 of the GPUs without NVLink. An
// idle H100 has a round trip of 0.83 us. No figure under load is public, so the rings allow for three times that.
LinkModel LinkModel::usualFor(int architecture) {
  constexpr double kRoundTripUs = 2.5;
  if (isDesktop(architecture)) return {architecture < kHopper ? 25.0 : 50.0, kRoundTripUs};
  if (architecture < kHopper) return {240, kRoundTripUs};
  return {architecture < 100 ? 370.0 : 750.0, kRoundTripUs};
}

std::optional<double> givenLink(Settings& settings) {
  return settings.number(kLinkVariable, kSlowestLink, kFastestLink, "the GPU's usual link");
}

LinkModel resolveLinkModel(const Wiring& wiring, int architecture, Settings& settings) {
  LinkModel link = LinkModel::usualFor(architecture);
  const auto given = givenLink(settings);
  link.gbPerS = given.value_or(link.gbPerS);
  link.sharedGpu = !given && wiring.gpus < wiring.ranks;
  return link;
}

std::string Pacing::lines() const {
  return formatted(
      "constexpr bool kPaced = {};\nconstexpr float kLinkNsPerByte = {:e}F;\nconstexpr int kAddedLatencyNs = {};\n",
      wanted(), gbPerS == 0 ? 0 : 1 / gbPerS, std::lround(addedLatencyUs * 1000));
}

Pacing resolvePacing(const Wiring& wiring, Settings& settings) {
  const Pacing pacing{settings.number(kPaceVariable, kSlowestLink, kFastestLink, "no limit").value_or(0),
                      settings.number(kPaceLatencyVariable, 0, kLongestLatencyUs, "none").value_or(0)};
  requireUsage(!pacing.wanted() || (wiring.gpus == 1 && wiring.teams() == 1),
               "{} and {} model a link for one team on one GPU, but the group has {} GPUs in {} teams. Unset them.",
               kPaceVariable, kPaceLatencyVariable, wiring.gpus, wiring.teams());
  return pacing;
}

}  // namespace laneway
