// One rank of a program, and ranks as threads.
#pragma once

#include <functional>
#include <vector>

#include "runtime/device.h"
#include "runtime/stream.h"
#include "tools/workload/backend.h"

namespace laneway {

// A rank's device, stream and communicator.
//
// Ranks may share a GPU, where allocating, freeing or copying can wait for a peer's kernel that spins for this rank.
// So a rank calls `meet` between any of those and its next launch. `meet` waits for the rank's stream too.
class Rank {
 public:
  // Collective. `meet` waits on the host for all ranks.
  Rank(int rank, int ranks, int device, const ncclUniqueId& id, std::function<void()> meet);
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  ~Rank();

  int index() const { return index_; }
  int ranks() const { return ranks_; }
  ncclComm_t comm() const { return comm_; }
  const Stream& stream() const { return stream_; }
  void meet() const;
  // The same, for a rank that is about to launch on another stream too.
  void meet(const Stream& other) const;
  // Waits for the other ranks only.
  void meetOnHost() const { meet_(); }

  // On the emulator: waits for the stream, and gives what this rank did to each peer's memory since the last call.
  std::vector<LanewayLinkTraffic> takeTraffic() const;

  // Each rank's LSA team, on which the reference's sums depend. It may stay empty if there is only one.
  std::vector<int> teams;

 private:
  int index_;
  int ranks_;
  std::function<void()> meet_;
  Device device_;
  Stream stream_;
  DeviceMemory word_ = allocateDevice(sizeof(uint32_t));
  ncclComm_t comm_ = nullptr;
};

ncclUniqueId makeUniqueId();

// Runs `body` on a thread for each rank, dealt over the visible GPUs. If one throws, the program prints why and exits
// with status 1, since the others may be waiting for it inside NCCL.
void runThreadRanks(int ranks, const std::function<void(Rank&)>& body);

}  // namespace laneway
