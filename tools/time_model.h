// The time that a high-throughput dispatch or combine takes inside a team, by a formula fitted to the scale model.
#pragma once

#include "tools/traffic_model.h"

namespace laneway {

// `link` is the real one, where the group's own only sizes the rings.
double predictUs(Step step, const Case& chosen, const ht::Plan& group, const Traffic& traffic, const LinkModel& link);

}  // namespace laneway
