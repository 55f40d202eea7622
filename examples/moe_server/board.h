// The memory that the front shares with the ranks. It has no locks, so a rank may die at any moment.
#pragma once

#include <nccl.h>
#include <pthread.h>
#include <semaphore.h>

#include <array>
#include <atomic>
#include <cstdint>

#include "options.h"

namespace moe {

// The front's from `done` until it posts `start`, and then the rank's.
struct Slot {
  sem_t start;
  std::atomic<bool> done;
  float* batch;  // the tokens, and then their results
  size_t tokens;
  bool lowLatency;
  bool succeeded;
  std::array<int, kMostRanks> active;  // the front's view, and then the rank's
};

struct Board {
  ncclUniqueId id;
  pthread_barrier_t starting;
  sem_t reports;
  std::array<Slot, kMostRanks> slots;
  // Totals, which anyone may read at any time.
  std::array<std::atomic<int64_t>, kMostExperts> expertTokens;
  std::array<std::array<std::atomic<int64_t>, kMostRanks>, kMostRanks> waitNs;  // [rank][peer]
};

// Reports once it is ready, and after each batch. It ends its process if it cannot go on.
[[noreturn]] void runRank(const Options& options, Board& board, int rank);

}  // namespace moe
