// What the emulated NCCL hands to kernels.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "emulator/memory.h"
#include "emulator/nic.h"

namespace laneway::emulator {

// An ncclWindow_t points to one of these.
struct Window {
  int rank;
  int teamSize;
  uint64_t number;
  std::vector<int> origins;  // each rank's number before any split
  std::vector<size_t> sizes;
  std::vector<std::shared_ptr<SharedMemory>> peers;

  int teammate(int place) const { return rank - rank % teamSize + place; }
};

// Who has used an LSA barrier session.
struct SessionOwner {
  const std::string* operation = nullptr;
  uint64_t launch = 0;
  int block = 0;
};

// An ncclDevComm starts with a pointer to one of these. Each rank's window has, for each session, its epoch and then
// an inbox for each teammate. The signals of each context follow, and then the id of its process.
struct DevComm {
  Window window;
  std::vector<SessionOwner> sessions;
  int contexts = 0;
  int signals = 0;
  bool railsOnly = false;
  bool strongSignals = false;
  std::unique_ptr<Nic> nic{};

  static DevComm& in(const void* devComm) {
    void* known = nullptr;
    std::memcpy(static_cast<void*>(&known), devComm, sizeof(known));
    return *static_cast<DevComm*>(known);
  }
  uint32_t* words(int place, int session) const {
    return wordsOf(window.teammate(place)) + session * (1 + window.teamSize);
  }
  uint32_t* signal(int rank, int context, int number) const {
    return wordsOf(rank) + sessions.size() * (1 + window.teamSize) + context * signals + number;
  }
  uint32_t* process(int rank) const { return signal(rank, contexts, 0); }
  uint32_t* wordsOf(int rank) const { return reinterpret_cast<uint32_t*>(window.peers[rank]->data()); }
};

}  // namespace laneway::emulator
