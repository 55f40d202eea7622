// One kernel launch, run as fibers on the calling thread.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "emulator/fiber.h"
#include "emulator/machine.h"
#include "emulator/memory.h"
#include "emulator/window.h"
#include "jit_templates/parameters.h"

namespace laneway::emulator {

struct Function {
  void (*entry)(const void* argument);
  std::string name;
  std::string operation;  // the name up to its first underscore, which the entries of one operation share
};

struct Launch {
  const Function* function;
  int blocks;
  int warps;
  size_t sharedBytes;
  std::vector<char> argument;
  int sms;  // each holds one block, and the other blocks wait for their turn
  bool remoteDomain;
};

// A bulk copy that has not taken effect yet.
struct PendingCopy {
  char* to;
  const char* from;  // null once the bytes are in `held`
  uint32_t bytes;
  std::vector<char> held;
};

// An ordinary store to a peer that has not landed yet.
struct HeldStore {
  void* to;
  size_t bytes;
  std::array<char, kVectorBytes> value;

  // For a reader that polls it: by words of 32 bits, in order.
  void landWhole() const;
};

struct Thread {
  Thread(ThreadPlace at, char* stack, void (*entry)()) : place(at), fiber(stack, entry) {}

  ThreadPlace place;
  Fiber fiber;
  uint64_t wakeAtNs = 0;
  std::vector<PendingCopy> loads;
  std::vector<PendingCopy> stores;
};

class Grid {
 public:
  // Returns the reason if the kernel was refused. `seed` chooses its delays.
  static std::optional<std::string> run(const Launch& launch, uint64_t seed);

  // The rest is for the running fiber.
  static Grid& current();
  Thread& self() const { return *running_; }
  const Launch& launch() const { return launch_; }
  uint64_t id() const { return id_; }
  const std::vector<Range>& allocations() const { return allocations_; }
  bool holdsInSharedMemory(Range range) const;

  // The windows through which the kernel has reached for its peers.
  std::array<const Window*, 4> windows{};

  uint32_t below(uint32_t limit) { return random_() % limit; }
  bool oneIn(uint32_t chances) { return below(chances) == 0; }
  void syncBlock();
  const uint64_t* exchangeInWarp(uint64_t value);
  void hold(const HeldStore& store) { heldStores_[self().place.block].push_back(store); }
  void setAdrift(const HeldStore& store) { driftingStores_[self().place.block].push_back(store); }
  void release(int block);
  void pause();
  void progress();
  [[noreturn]] void refuse(const std::string& reason);

 private:
  // Threads that wait for each other.
  struct Meeting {
    std::vector<Thread*> waiting;
    uint32_t round = 0;
    std::array<std::array<uint64_t, kThreadsPerWarp>, 2> values{};  // by the parity of the round
  };

  Grid(const Launch& launch, uint64_t seed);
  static void threadMain();
  void schedule();
  void startNextBlock();
  void landSome();
  void meet(Meeting& meeting, size_t size);

  const Launch& launch_;
  uint64_t id_;
  std::minstd_rand random_;
  std::vector<Range> allocations_;
  std::vector<std::vector<char>> sharedMemory_;
  std::deque<Thread> threads_;
  std::vector<Meeting> blockMeetings_;
  std::vector<Meeting> warpMeetings_;
  std::vector<Thread*> ready_;   // run in this round, last first
  std::vector<Thread*> paused_;  // run in the next
  Thread* running_ = nullptr;
  std::vector<std::vector<HeldStore>> heldStores_;      // [block]
  std::vector<std::vector<HeldStore>> driftingStores_;  // [block]
  std::vector<size_t> finishedInBlock_;
  int startedBlocks_ = 0;
  size_t finished_ = 0;
  bool progressed_ = false;
  std::array<char, 256> refusal_{};
};

}  // namespace laneway::emulator
