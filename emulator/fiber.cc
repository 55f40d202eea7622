#include "emulator/fiber.h"

#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>

#include <cstdlib>
#include <utility>
#include <vector>

// These exist only if the program runs under a sanitizer.
#pragma weak __asan_unpoison_memory_region
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber
#pragma weak __tsan_acquire
#pragma weak __tsan_release
#pragma weak __tsan_create_fiber
#pragma weak __tsan_destroy_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_switch_to_fiber

namespace laneway::emulator {
namespace {

bool underAsan() { return &__sanitizer_start_switch_fiber != nullptr; }

// AddressSanitizer takes a call that does not return for the end of the frames above it, and would forget them.
[[gnu::noinline, gnu::no_sanitize_address]] void jumpTo(void** place) { __builtin_longjmp(place, 1); }

// ThreadSanitizer takes longer to make a thread than a small kernel runs, so a stream keeps its own. They bring the
// order of its earlier launches, which a later one has anyway.
class Identities {
 public:
  Identities() = default;
  Identities(const Identities&) = delete;
  Identities& operator=(const Identities&) = delete;
  ~Identities() {
    for (void* identity : idle_) __tsan_destroy_fiber(identity);
  }

  void* take() {
    if (idle_.empty()) return __tsan_create_fiber(0);
    void* identity = idle_.back();
    idle_.pop_back();
    return identity;
  }
  void giveBack(void* identity) { idle_.push_back(identity); }

 private:
  std::vector<void*> idle_;
};
thread_local Identities identities;

}  // namespace

bool underTsan() { return &__tsan_create_fiber != nullptr; }

Fiber::Fiber(char* stack, void (*entry)()) : stack_(stack) {
  if (underAsan()) __asan_unpoison_memory_region(stack, kStackBytes);
  if (underTsan()) identity_ = identities.take();
  getcontext(&start_);
  start_.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&start_, entry, 0);
}

Fiber::~Fiber() {
  if (underTsan()) identities.giveBack(identity_);
}

[[gnu::no_sanitize_address]] void Fiber::resume() {
  void* frames = nullptr;
  if (underAsan()) __sanitizer_start_switch_fiber(&frames, stack_, kStackBytes);
  if (underTsan()) {
    callerIdentity_ = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(identity_, __tsan_switch_to_fiber_no_sync);
  }
  if (__builtin_setjmp(caller_.data()) == 0) {
    if (std::exchange(started_, true)) jumpTo(own_.data());
    setcontext(&start_);
  }
  if (underAsan()) __sanitizer_finish_switch_fiber(frames, nullptr, nullptr);
}

void Fiber::begin() {
  if (underAsan()) __sanitizer_finish_switch_fiber(nullptr, &callerStack_, &callerStackBytes_);
}

[[gnu::no_sanitize_address]] void Fiber::suspend() {
  void* frames = nullptr;
  if (underAsan()) __sanitizer_start_switch_fiber(&frames, callerStack_, callerStackBytes_);
  if (underTsan()) __tsan_switch_to_fiber(callerIdentity_, __tsan_switch_to_fiber_no_sync);
  if (__builtin_setjmp(own_.data()) == 0) jumpTo(caller_.data());
  if (underAsan()) __sanitizer_finish_switch_fiber(frames, nullptr, nullptr);
}

[[gnu::no_sanitize_address]] void Fiber::leave() {
  if (underAsan()) __sanitizer_start_switch_fiber(nullptr, callerStack_, callerStackBytes_);
  if (underTsan()) __tsan_switch_to_fiber(callerIdentity_, __tsan_switch_to_fiber_no_sync);
  jumpTo(caller_.data());
  std::abort();
}

void signalOrder(void* key) {
  if (underTsan()) __tsan_release(key);
}

void observeOrder(void* key) {
  if (underTsan()) __tsan_acquire(key);
}

}  // namespace laneway::emulator
