// Times a low-latency layer as a decoding step has it: dispatch and combine in turn.
#pragma once

#include "tools/baselines/contender.h"
#include "tools/bench/timing.h"

namespace laneway {

struct DecodingTimes {
  Timing emptyKernel;  // under the same timer
  Timing layer;
};

// Collective. The first rank idles for `lateUs` before each layer, which counts in its time.
DecodingTimes timeDecoding(const Rank& rank, Contender& contender, double lateUs, const Rounds& rounds);

}  // namespace laneway
