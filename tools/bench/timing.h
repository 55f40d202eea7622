// Times work on a GPU.
#pragma once

#include <functional>

#include "tools/workload/rank.h"

namespace laneway {

struct Rounds {
  int count = 15;
  int calls = 20;  // in a round, one behind the other
  bool graph = false;
  int replays = 1;  // of the graph, in a round
};

// Of one call. Over the rounds, of the slowest rank in each.
struct Timing {
  double medianUs = 0;
  double fastestUs = 0;
  double slowestUs = 0;
  double p99Us = 0;
  double hostUs = 0;        // the median time that the host takes to queue a call
  bool blocksHost = false;  // the call waits for its stream, so the time includes the host's

  double gigabytesPerSecond(double bytes) const { return bytes / medianUs / 1000; }
};

// Collective. A call's time includes its launch on the GPU and its waits for peers.
Timing timeCalls(const Rank& rank, const std::function<void()>& queueCall, const Rounds& rounds);

}  // namespace laneway
