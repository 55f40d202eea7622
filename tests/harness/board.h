// What the ranks of a cluster and the test that runs them say to each other.
#pragma once

#include <nccl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <array>
#include <cstdint>
#include <memory>
#include <new>

#include "jit_templates/parameters.h"

namespace laneway {

struct Target {
  bool emulated;
  bool threads;             // otherwise each rank is a process
  int teamSize = 0;         // 0 for one team
  bool roundRobin = false;  // the ranks are dealt over hosts of that many, and otherwise follow each other
  bool ownGpus = false;     // the ranks are told that they have, which is the path of real users
  bool wideWarps = false;   // the emulator's have 32 threads
  bool efa = false;         // the emulator's backend of GIN, in place of GDAKI
  bool asAmpere = false;    // the kernels keep to the instructions and the shared memory of sm_80
  bool operator==(const Target&) const = default;

  bool acrossTeams() const { return teamSize != 0; }
  int teamOf(int rank, int ranks) const {
    if (teamSize == 0) return 0;
    return roundRobin ? rank % (ranks / teamSize) : rank / teamSize;
  }
};

// Memory that all of them map.
struct Board {
  Target target;
  int ranks;
  pthread_barrier_t everyone;
  ncclUniqueId id;
  std::array<int64_t, kMaxRanks> numbers;

  void meet() { pthread_barrier_wait(&everyone); }
};

struct UnmapBoard {
  void operator()(Board* board) const { munmap(board, sizeof(Board)); }
};
using MappedBoard = std::unique_ptr<Board, UnmapBoard>;

inline MappedBoard mapBoard(int descriptor) {
  void* memory = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return MappedBoard(static_cast<Board*>(memory));
}

// Each rank has a socket. It gets orders there, and answers each with kPassed or with what failed.
struct Order {
  size_t scenario;
  uint64_t seed;
};
constexpr std::string_view kPassed = "passed";

}  // namespace laneway
