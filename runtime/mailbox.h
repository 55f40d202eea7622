// Small messages between the ranks of a communicator while they create a group.
#pragma once

#include <chrono>
#include <cstring>
#include <type_traits>
#include <vector>

#include "runtime/device.h"
#include "runtime/roommates.h"
#include "runtime/stream.h"
#include "runtime/topology.h"
#include "runtime/window.h"

namespace laneway {

// An all-gather by copies into the peers' windows, polled from the host. An NCCL collective would spin on the GPU,
// which deadlocks with a rank that shares the GPU and is still loading or allocating, and it would have no deadline.
// Across teams there is no other way before the kernels are compiled, so there it is one.
class Mailbox {
 public:
  static constexpr size_t kLargestLetter = 1024;
  // A short timeout is meant for kernels. It must not fail a rank that compiles while the others found the cache warm.
  static constexpr std::chrono::nanoseconds kShortestPatience = std::chrono::minutes(2);

  // Collective and blocking.
  Mailbox(ncclComm_t comm, const Topology& topology);

  // Returns every rank's letter. In one team it may fail, with the name of a rank that has sent none within the
  // timeout.
  template <class Letter>
  std::vector<Letter> exchange(const Letter& own, std::chrono::nanoseconds timeout) {
    static_assert(std::is_trivially_copyable_v<Letter> && sizeof(Letter) <= kLargestLetter);
    exchangeBytes(&own, sizeof(Letter), timeout);
    std::vector<Letter> letters(topology_.ranks);
    for (int rank = 0; rank < topology_.ranks; ++rank) std::memcpy(&letters[rank], letterOf(rank), sizeof(Letter));
    return letters;
  }

  static size_t deviceBytes(int ranks);

 private:
  void exchangeBytes(const void* own, size_t bytes, std::chrono::nanoseconds timeout);
  void copyToPeers(size_t bytes);
  void gatherWithNccl(std::chrono::nanoseconds timeout);
  void awaitStamps(std::chrono::nanoseconds timeout);
  size_t letterOffset(int rank) const;
  const char* letterOf(int rank) const { return mirror_.get() + letterOffset(rank); }

  // The window holds each rank's stamp, which is its latest round, and then two banks of letters. A peer can be one
  // round ahead, but not two.
  ncclComm_t comm_;
  Topology topology_;
  std::shared_ptr<Roommates> roommates_;
  Stream stream_;
  HostMemory mirror_;  // laid out as the window
  Window window_;
  uint64_t round_ = 0;
};

}  // namespace laneway
