// What the emulated NCCL hands to kernels.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "emulator/memory.h"

namespace laneway::emulator {

// An ncclWindow_t points to one of these.
struct Window {
  int rank;
  uint64_t number;
  std::vector<size_t> sizes;
  std::vector<std::shared_ptr<SharedMemory>> peers;
};

// Who has used an LSA barrier session.
struct SessionOwner {
  const std::string* operation = nullptr;
  uint64_t launch = 0;
  int block = 0;
};

// An ncclDevComm starts with a pointer to one of these. Each rank's window has, for each session, its epoch and then
// an inbox for each sender.
struct DevComm {
  Window window;
  std::vector<SessionOwner> sessions;

  static DevComm& in(const void* devComm) {
    void* known = nullptr;
    std::memcpy(static_cast<void*>(&known), devComm, sizeof(known));
    return *static_cast<DevComm*>(known);
  }
  uint32_t* words(int rank, int session) const {
    return reinterpret_cast<uint32_t*>(window.peers[rank]->data()) + session * (1 + window.peers.size());
  }
};

}  // namespace laneway::emulator
