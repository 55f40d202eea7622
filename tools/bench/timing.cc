#include "tools/bench/timing.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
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

  // Collective. Whether a call, on any rank, waits on the host for its stream. Then the stream cannot be held.
  bool blocksHost(const std::function<void()>& queueCall);

  // Collective. Queues the work twice and gives the microseconds of the second time; the first brings the ranks into
  // step. No stream starts until every rank has queued everything, as in a model whose host runs ahead of its GPU.
  Lap timeHeld(const std::function<void()>& queueWork);
  // The same on running streams.
  Lap timeRunning(const std::function<void()>& queueWork);

 private:
  void hold();
  void release() { ++std::atomic_ref(*reinterpret_cast<uint32_t*>(released_.get())); }
  // Returns the host's time for the second.
  double queueTwice(const std::function<void()>& queueWork);
  Lap finish(double hostUs);

  const Rank& rank_;
  HostMemory released_ = allocateHost(sizeof(uint32_t));
  uint32_t holds_ = 0;
  std::array<CUevent, 2> events_{};
};

Stopwatch::Stopwatch(const Rank& rank) : rank_(rank) {
  for (CUevent& event : events_) check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "create an event");
}

Stopwatch::~Stopwatch() {
  for (CUevent event : events_) driver().cuEventDestroy(event);
}

void Stopwatch::hold() {
  rank_.meet();
  const auto word = reinterpret_cast<CUdeviceptr>(released_.get());
  check(events().cuStreamWaitValue32(rank_.stream().get(), word, ++holds_, CU_STREAM_WAIT_VALUE_EQ), "hold a stream");
}

double Stopwatch::queueTwice(const std::function<void()>& queueWork) {
  std::chrono::duration<double, std::micro> hostTime{};
  for (CUevent event : events_) {
    const auto start = std::chrono::steady_clock::now();
    queueWork();
    hostTime = std::chrono::steady_clock::now() - start;
    check(driver().cuEventRecord(event, rank_.stream().get()), "record an event");
  }
  return hostTime.count();
}

Lap Stopwatch::finish(double hostUs) {
  rank_.stream().synchronize();
  float milliseconds = 0;
  check(events().cuEventElapsedTime(&milliseconds, events_[0], events_[1]), "read an event");
  return {1000.0 * milliseconds, hostUs};
}

bool Stopwatch::blocksHost(const std::function<void()>& queueCall) {
  constexpr std::chrono::milliseconds kPatience(250);
  hold();
  std::future<bool> late;
  {
    std::promise<void> queued;  // its end wakes the watchdog, also if the call throws
    late = std::async(std::launch::async, [&, done = queued.get_future()] {
      const bool waited = done.wait_for(kPatience) == std::future_status::timeout;
      release();
      return waited;
    });
    queueCall();
  }
  const std::vector own{late.get() ? 1 : 0};
  rank_.meet();
  return std::ranges::any_of(rank_.gather(own), [](const std::vector<int>& waited) { return waited[0] != 0; });
}

Lap Stopwatch::timeHeld(const std::function<void()>& queueWork) {
  hold();
  // Ranks take turns, since those that share a GPU would otherwise time the driver's lock.
  static std::mutex turn;
  std::unique_lock lock(turn);
  const double hostUs = queueTwice(queueWork);
  lock.unlock();
  // Ranks that are processes meet on the GPU, and the untimed first half brings them together.
  if (rank_.meetsOnHost()) rank_.meetOnHost();
  release();
  return finish(hostUs);
}

Lap Stopwatch::timeRunning(const std::function<void()>& queueWork) {
  rank_.meet();
  return finish(queueTwice(queueWork));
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
  return {device[device.size() / 2], device.front(), device.back(), device[(device.size() * 99 + 99) / 100 - 1],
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
  const bool blocksHost = !graph && stopwatch.blocksHost(queueCall);
  const std::function<void()> work = [&] {
    for (int replay = 0; replay < rounds.replays; ++replay) graph ? graph->launch() : calls();
  };
  std::vector<Lap> laps(rounds.count);
  for (Lap& lap : laps) lap = blocksHost ? stopwatch.timeRunning(work) : stopwatch.timeHeld(work);
  rank.meet();
  Timing timing = summarize(rank.gather(laps), rounds.calls * rounds.replays);
  timing.blocksHost = blocksHost;
  return timing;
}

}  // namespace laneway
