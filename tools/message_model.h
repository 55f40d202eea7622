// The messages that each call sends over the network, worked out from a routing.
#pragma once

#include "tools/traffic_model.h"

namespace laneway {

// The mean over the ranks of what each sends in a call that nobody waits long for.
struct Messages {
  double all = 0;      // puts, signals and words
  double atomics = 0;  // signals, alone or with a put
  double rows = 0;     // that they carry
};

PerStep<Messages> modelMessages(const Case& chosen, const GroupConfig& config, const Traffic& traffic);

}  // namespace laneway
