#include "tools/bench/timing.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>

#include "tools/workload/graph.h"

namespace laneway {
namespace {

// The emulator has neither of these, so its times cannot be taken for a GPU's.
struct EventApi {
  const SharedLibrary& library = driver().library;
  LANEWAY_IMPORT(cuEventElapsedTime);
  LANEWAY_IMPORT(cuStreamWaitValue32);
};

const EventApi& events() {
  static const EventApi api;
  return api;
}

struct Lap {
  double deviceUs = 0;
  double hostUs = 0;
};

class Stopwatch {
 public:
  explicit Stopwatch(const Rank& rank);
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch();

  // Collective. Queues the work twice and gives the microseconds of the second time; the first brings the ranks into
  // step. No stream starts until every rank has queued everything, as in a model whose host runs ahead of its GPU.
  Lap time(const std::function<void()>& queueWork);

 private:
  const Rank& rank_;
  HostMemory started_ = allocateHost(sizeof(uint32_t));
  std::array<CUevent, 2> events_{};
};

Stopwatch::Stopwatch(const Rank& rank) : rank_(rank) {
  for (CUevent& event : events_) check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "create an event");
}

Stopwatch::~Stopwatch() {
  for (CUevent event : events_) driver().cuEventDestroy(event);
}

Lap Stopwatch::time(const std::function<void()>& queueWork) {
  CUstream stream = rank_.stream().get();
  const std::atomic_ref started(*reinterpret_cast<uint32_t*>(started_.get()));
  rank_.meet();
  const auto word = reinterpret_cast<CUdeviceptr>(started_.get());
  check(events().cuStreamWaitValue32(stream, word, started + 1, CU_STREAM_WAIT_VALUE_EQ), "hold a stream");
  // Ranks take turns, since those that share a GPU would otherwise time the driver's lock.
  static std::mutex turn;
  std::chrono::duration<double, std::micro> hostTime{};
  {
    const std::scoped_lock lock(turn);
    for (CUevent event : events_) {
      const auto start = std::chrono::steady_clock::now();
      queueWork();
      hostTime = std::chrono::steady_clock::now() - start;
      check(driver().cuEventRecord(event, stream), "record an event");
    }
  }
  // Ranks that are processes meet on the GPU, and the untimed first half brings them together.
  if (rank_.meetsOnHost()) rank_.meetOnHost();
  ++started;
  rank_.stream().synchronize();
  float milliseconds = 0;
  check(events().cuEventElapsedTime(&milliseconds, events_[0], events_[1]), "read an event");
  return {1000.0 * milliseconds, hostTime.count()};
}

Timing summarize(const std::vector<std::vector<Lap>>& lapsByRank, int calls) {
  const auto slowestOfEachRound = [&](double Lap::* time) {
    std::vector<double> slowest(lapsByRank[0].size());
    for (const std::vector<Lap>& laps : lapsByRank)
      std::ranges::transform(slowest, laps, slowest.begin(), std::ranges::max, {}, time);
    std::ranges::sort(slowest);
    for (double& round : slowest) round /= calls;
    return slowest;
  };
  const std::vector<double> device = slowestOfEachRound(&Lap::deviceUs);
  return {device[device.size() / 2], device.front(), device.back(),
          slowestOfEachRound(&Lap::hostUs)[device.size() / 2]};
}

}  // namespace

Timing timeCalls(const Rank& rank, const std::function<void()>& queueCall, const Rounds& rounds) {
  const std::function<void()> calls = [&] {
    for (int call = 0; call < rounds.calls; ++call) queueCall();
  };
  Stopwatch stopwatch(rank);
  std::optional<Graph> graph;
  // Before the stopwatch holds the stream, since a first call may wait for it.
  rank.meet();
  queueCall();
  rank.meet();
  if (rounds.graph) graph.emplace(rank, calls);
  std::vector<Lap> laps(rounds.count);
  for (Lap& lap : laps) lap = stopwatch.time([&] { graph ? graph->launch() : calls(); });
  rank.meet();
  return summarize(rank.gather(laps), rounds.calls);
}

}  // namespace laneway
