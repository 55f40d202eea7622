#include "emulator/stream.h"

#include <cstdlib>
#include <utility>

#include "emulator/control.h"
#include "runtime/format.h"

namespace laneway::emulator {
namespace {

std::atomic<uint64_t>& seed() {
  static std::atomic<uint64_t> value = [] {
    const char* text = std::getenv("LANEWAY_SEED");
    return text == nullptr ? 1 : std::strtoull(text, nullptr, 10);
  }();
  return value;
}

// Each launch gets other delays, which the seed and the number of launches before it decide.
std::atomic<uint32_t>& launchesSinceSeed() {
  static std::atomic<uint32_t> count = 0;
  return count;
}

}  // namespace

Stream::Stream() : thread_([this] { serve(); }) {}

Stream::~Stream() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Stream::submit(Work work) {
  if (capture) return capture->nodes.push_back(std::move(work));
  const std::scoped_lock lock(mutex_);
  queue_.push_back(std::move(work));
  ++submitted_;
  changed_.notify_all();
}

void Stream::synchronize() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&, awaited = submitted_] { return completed_ >= awaited; });
}

bool Stream::idle() {
  const std::scoped_lock lock(mutex_);
  return completed_ == submitted_;
}

void Stream::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Work work = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    std::exchange(work, nullptr)();
    lock.lock();
    ++completed_;
    changed_.notify_all();
  }
}

// Contexts are never destroyed, so that a program may exit while its kernels spin.
Context& Context::of(int device) {
  static auto* const contexts = new std::array<Context, kDevices>;
  return (*contexts)[device];
}

Context*& Context::current() {
  thread_local Context* context = nullptr;
  return context;
}

int Context::device() const { return static_cast<int>(this - &of(0)); }

Stream* Context::createStream() {
  const std::scoped_lock lock(mutex_);
  return streams_.emplace_back(std::make_shared<Stream>()).get();
}

void Context::destroyStream(Stream* stream) {
  stream->synchronize();
  const std::scoped_lock lock(mutex_);
  std::erase_if(streams_, [&](const auto& owned) { return owned.get() == stream; });
}

Stream& Context::stream(CUstream handle) {
  if (handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
    return *reinterpret_cast<Stream*>(handle);
  }
  std::call_once(defaultStreamMade_, [&] { defaultStream_ = createStream(); });
  return *defaultStream_;
}

void Context::synchronize() {
  std::unique_lock lock(mutex_);
  const auto streams = streams_;
  lock.unlock();
  for (const auto& stream : streams) stream->synchronize();
}

void Context::run(const Launch& launch) {
  if (failed_) return;
  std::seed_seq mixer{static_cast<uint32_t>(seed()), launchesSinceSeed().fetch_add(1, std::memory_order_relaxed),
                      static_cast<uint32_t>(device())};
  std::array<uint32_t, 1> launchSeed{};
  mixer.generate(launchSeed.begin(), launchSeed.end());
  if (const auto refusal = Grid::run(launch, launchSeed[0])) {
    printTo(stderr, "laneway emulator: in {}, {}. LANEWAY_SEED={}\n", launch.function->name, *refusal, seed().load());
    failed_ = true;
  }
}

}  // namespace laneway::emulator

void lanewayEmulatorSetSeed(uint64_t seed) {
  laneway::emulator::seed() = seed;
  laneway::emulator::launchesSinceSeed() = 0;
}
