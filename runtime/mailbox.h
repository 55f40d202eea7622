// Small messages between the ranks of a communicator while they create a group.
#pragma once

#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "runtime/device.h"
#include "runtime/roommates.h"
#include "runtime/stream.h"
#include "runtime/topology.h"
#include "runtime/window.h"

namespace laneway {

// An all-gather by copies into the peers' windows, polled from the host. An NCCL collective would spin on the GPU,
// which deadlocks with a rank that shares the GPU and is still loading or allocating, and it cannot be called off.
// Across teams there is no other way before the kernels are compiled, so there it is one.
class Mailbox {
 public:
  static constexpr size_t kLargestLetter = 1024;

  // Collective and blocking.
  Mailbox(Communicator comm, const Topology& topology);

  // Returns every rank's letter. It fails after the communicator's timeout, and so does every later exchange.
  template <class Letter>
  std::vector<Letter> exchange(const Letter& own) {
    static_assert(std::is_trivially_copyable_v<Letter> && sizeof(Letter) <= kLargestLetter);
    exchangeBytes(&own, sizeof(Letter));
    std::vector<Letter> letters(topology_.ranks);
    for (int rank = 0; rank < topology_.ranks; ++rank) std::memcpy(&letters[rank], letterOf(rank), sizeof(Letter));
    return letters;
  }

  // A long wait asks this now and then, and ends early if it gives a clause that says why a peer will never come.
  using Lookout = std::function<std::optional<std::string>()>;
  void setLookout(Lookout lookout) { lookout_ = std::move(lookout); }

  static size_t deviceBytes(int ranks);

 private:
  void exchangeBytes(const void* own, size_t bytes);
  void copyToPeers(size_t offset, size_t bytes);
  void sendStamp(uint64_t stamp);
  void gatherWithNccl();
  void awaitStamps();
  std::optional<std::string> await(const std::function<bool()>& ready,
                                   const std::function<std::string()>& missing) const;
  size_t letterOffset(int rank) const;
  const char* letterOf(int rank) const { return mirror_.get() + letterOffset(rank); }

  // The window holds each rank's stamp, which is its latest round or kGivenUp, and then two banks of letters. A peer
  // can be one round ahead, but not two.
  Communicator comm_;
  Topology topology_;
  std::shared_ptr<Roommates> roommates_;
  Stream stream_;
  HostMemory mirror_;  // laid out as the window
  Window window_;
  uint64_t round_ = 0;
  Lookout lookout_;
  std::optional<std::string> givenUp_;  // and why
};

}  // namespace laneway
