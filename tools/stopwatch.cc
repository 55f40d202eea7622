#include "tools/stopwatch.h"

#include <atomic>
#include <chrono>
#include <mutex>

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

}  // namespace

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

}  // namespace laneway
