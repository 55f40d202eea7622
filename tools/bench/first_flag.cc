#include "tools/bench/first_flag.h"

#include <algorithm>

#include "tools/baselines/row_kernels.h"
#include "tools/bench/timing.h"

namespace laneway {

double timeFirstFlag(const Rank& rank, const DeviceTensor& flags, const std::function<void()>& queueDispatch) {
  constexpr Rounds kRounds{.count = 1, .calls = 9};
  const BaselineKernel reset = BaselineKernel::ofOneWarp(rank.device(), "reset_flags");
  const BaselineKernel await = BaselineKernel::ofOneWarp(rank.device(), "await_flag");
  const DeviceTensor times(rank.stream(), ncclInt64, {kRounds.calls});
  int calls = 0;
  const auto queue = [&] {
    baselines::FlagsCall call{reinterpret_cast<int32_t*>(flags.data()), static_cast<int32_t>(flags.rows()),
                              reinterpret_cast<uint64_t*>(times.data()) + calls++ % kRounds.calls};
    reset.launch(&call, sizeof(call), 0, rank.stream().get(), Domain::kDefault);
    queueDispatch();
    await.launch(&call, sizeof(call), 0, rank.stream().get(), Domain::kDefault);
  };
  timeCalls(rank, queue, kRounds);
  double slowest = 0;
  for (std::vector<double>& own : rank.gather(times.readNumbers())) {
    std::ranges::sort(own);
    slowest = std::max(slowest, own[own.size() / 2] / 1000);
  }
  return slowest;
}

}  // namespace laneway
