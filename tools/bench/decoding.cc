#include "tools/bench/decoding.h"

#include "tools/baselines/row_kernels.h"

namespace laneway {

DecodingTimes timeDecoding(const Rank& rank, Contender& contender, double lateUs, const Rounds& rounds) {
  const BaselineKernel kernel = BaselineKernel::ofOneWarp(rank.device(), "idle");
  const auto idle = [&](double us) {
    baselines::IdleCall call{static_cast<int64_t>(us * 1000)};
    kernel.launch(&call, sizeof(call), 0, rank.stream().get());
  };
  const auto layer = [&] {
    if (lateUs != 0 && rank.index() == 0) idle(lateUs);
    contender.queue(kDispatchStep);
    contender.queue(kCombineStep);
  };
  const DecodingTimes times{timeCalls(rank, [&] { idle(0); }, rounds), timeCalls(rank, layer, rounds)};
  contender.check(kDispatchStep);
  contender.check(kCombineStep);
  rank.meet();
  return times;
}

}  // namespace laneway
