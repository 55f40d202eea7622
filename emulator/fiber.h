// Threads of control that take turns on one host thread.
#pragma once

#include <ucontext.h>

#include <array>
#include <cstddef>

namespace laneway::emulator {

// To ThreadSanitizer each fiber is a thread, and a switch orders nothing: only the kernel's own barriers and flags do.
class Fiber {
 public:
  static constexpr size_t kStackBytes = size_t{64} << 10;

  // `entry` must not return. It starts with `begin` and ends with `leave`.
  Fiber(char* stack, void (*entry)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // Runs the fiber until it suspends.
  void resume();

  // Called by the fiber itself.
  void begin();
  void suspend();
  [[noreturn]] void leave();

 private:
  // For the compiler's own setjmp. swapcontext would make a system call at every switch.
  using Place = std::array<void*, 5>;

  char* stack_;
  ucontext_t start_{};
  bool started_ = false;
  Place own_{};
  Place caller_{};
  // For the sanitizers.
  void* identity_ = nullptr;
  void* callerIdentity_ = nullptr;
  const void* callerStack_ = nullptr;
  size_t callerStackBytes_ = 0;
};

// Tell ThreadSanitizer that what came before `signalOrder` is seen after a later `observeOrder` on the same key.
void signalOrder(void* key);
void observeOrder(void* key);

bool underTsan();

}  // namespace laneway::emulator
