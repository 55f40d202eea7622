// The ranks of an emulated communicator. All are on this machine, but they form teams as NCCL's would: from runs of
// ranks with one NCCL_HOSTID, no larger than NCCL_LSA_TEAM_SIZE.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "emulator/window.h"

namespace laneway::emulator {

// The calls that are not const are collective. Like NCCL's own bootstrap they have no deadline, and throw once
// another thread aborts them.
class Communicator {
 public:
  // Where the ranks meet. A unique id names it.
  static std::shared_ptr<SharedMemory> makeLobby();

  // `origin` is the rank's number before any split.
  Communicator(std::shared_ptr<SharedMemory> lobby, int rank, int ranks, int origin);

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  int teamSize() const { return teamSize_; }
  uint64_t hash() const;

  void abort() const { *aborted_ = true; }

  Window share(const SharedMemory& own, size_t bytes);
  // Gives each rank's bytes, one after the other.
  std::vector<char> gather(std::span<const char> own);
  // Both have an entry for each rank. A receive takes no more than was sent.
  void allToAll(std::span<const std::span<const char>> sends, std::span<const std::span<char>> receives);
  // The same ranks in the order of their keys.
  Communicator reordered(int key);

 private:
  struct Card;
  std::vector<Card> swapCards(const Card& own);
  void meet();

  std::shared_ptr<SharedMemory> lobby_;
  int rank_;
  int ranks_;
  int teamSize_ = 0;
  std::vector<int> origins_;
  uint64_t meetings_ = 0;
  std::unique_ptr<std::atomic<bool>> aborted_ = std::make_unique<std::atomic<bool>>();
};

}  // namespace laneway::emulator
