// The all-to-alls on their own, with the same bytes between every two ranks.
#pragma once

#include "tools/bench/bench.h"

namespace laneway {

struct SizeResult {
  size_t bytes = 0;
  int sms = 0;
  std::vector<Score> scores{};  // their time is that of kDispatchStep
};

// Collective. Every rank gets the result.
SizeResult runSize(const Rank& rank, size_t bytes, int sms, const BenchOptions& options);

}  // namespace laneway
