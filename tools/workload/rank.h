// One rank of a program, and ranks as threads or as processes.
#pragma once

#include <cstring>
#include <functional>
#include <span>
#include <vector>

#include "runtime/communicator.h"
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
  // Collective. `meet` waits on the host for all ranks. If it is empty they meet through NCCL.
  Rank(int rank, int ranks, int device, const ncclUniqueId& id, std::function<void()> meet);
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  ~Rank();

  int index() const { return index_; }
  int ranks() const { return ranks_; }
  ncclComm_t comm() const { return comm_; }
  const Device& device() const { return device_; }
  const Stream& stream() const { return stream_; }
  void meet() const;
  // The same, for a rank that is about to launch on another stream too.
  void meet(const Stream& other) const;
  // Waits for the other ranks only.
  void meetOnHost() const;
  bool meetsOnHost() const { return meet_ != nullptr; }

  // Collective, through NCCL. Gives each rank's items, of which all must have equally many.
  template <class Item>
  std::vector<std::vector<Item>> gather(const std::vector<Item>& own) const {
    const size_t bytes = own.size() * sizeof(Item);
    std::vector all(ranks_, own);
    if (bytes == 0) return all;
    const std::vector<char> gathered = gatherBytes({reinterpret_cast<const char*>(own.data()), bytes});
    for (int rank = 0; rank < ranks_; ++rank) std::memcpy(all[rank].data(), &gathered[rank * bytes], bytes);
    return all;
  }

  // Takes the result of a call on the communicator, and waits for it if that is non-blocking.
  void finish(ncclResult_t begun, std::string_view action) const;

  // On the emulator: waits for the stream, and gives what this rank did to each peer's memory since the last call.
  std::vector<LanewayLinkTraffic> takeTraffic() const;

  // Each rank's LSA team, on which the reference's sums depend. It may stay empty if there is only one.
  std::vector<int> teams;

 private:
  std::vector<char> gatherBytes(std::span<const char> own) const;

  int index_;
  int ranks_;
  std::function<void()> meet_;
  Device device_;
  Stream stream_;
  DeviceMemory word_ = allocateDevice(sizeof(uint32_t) * ranks_);
  ncclComm_t comm_ = nullptr;
};

ncclUniqueId makeUniqueId();

// Runs `body` on a thread for each rank, dealt over the visible GPUs. If one throws, the program prints why and exits
// with status 1, since the others may be waiting for it inside NCCL.
void runThreadRanks(int ranks, const std::function<void(Rank&)>& body);

// The same for one rank of a program whose others are processes of their own. NCCL_COMM_ID says where they meet.
void runProcessRank(int rank, int ranks, int localRank, const std::function<void(Rank&)>& body);

}  // namespace laneway
