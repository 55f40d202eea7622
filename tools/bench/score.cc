#include "tools/bench/score.h"

#include <algorithm>
#include <chrono>
#include <set>

#include "runtime/error.h"

namespace laneway {

Startup measureStartup(const Rank& rank, const std::function<void()>& start) {
  struct Own {
    double seconds;
    size_t bytes;
    GpuId gpu;
  };
  rank.meet();
  const size_t freeBefore = freeDeviceBytes();
  rank.meet();
  const auto begin = std::chrono::steady_clock::now();
  start();
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - begin;
  rank.meet();
  const Own own{time.count(), freeBefore - std::min(freeBefore, freeDeviceBytes()), rank.device().id()};
  rank.meet();
  Startup startup;
  std::set<GpuId> gpus;
  for (const std::vector<Own>& theirs : rank.gather(std::vector{own})) {
    startup.seconds = std::max(startup.seconds, theirs[0].seconds);
    if (gpus.insert(theirs[0].gpu).second) startup.deviceBytes += static_cast<double>(theirs[0].bytes) / rank.ranks();
  }
  return startup;
}

std::optional<Timing> measureStep(const Rank& rank, Contender& contender, Step step, const Rounds& rounds) {
  std::optional<Timing> timing;
  if (onEmulator()) {
    rank.meet();
    contender.queue(step);
  } else {
    timing = timeCalls(rank, [&] { contender.queue(step); }, rounds);
  }
  rank.stream().synchronize();
  rank.meet();
  contender.check(step);
  rank.meet();
  return timing;
}

Score scoreBaseline(const Rank& rank, const Entrant& entrant, const std::vector<Step>& steps, const Rounds& rounds,
                    const MakeContender& make) {
  Score score{entrant};
  try {
    const std::unique_ptr<Contender> contender = make(score);
    for (const Step step : steps) score.timings[step] = measureStep(rank, *contender, step, rounds);
  } catch (const Refusal& refusal) {
    score.refusal = refusal.what();
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", entrant.name, error.what());
  }
  return score;
}

}  // namespace laneway
