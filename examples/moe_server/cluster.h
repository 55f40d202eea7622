// The front's side of the ranks: it starts them, deals batches over them, and drops those that die or stall.
#pragma once

#include <sys/types.h>

#include <span>
#include <vector>

#include "board.h"
#include "placement.h"

namespace moe {

// How often a waiting front looks for dead ranks and for Ctrl-C.
constexpr std::chrono::milliseconds kWatchInterval(50);

// Answers are whole as long as no expert is lost.
struct Losses {
  std::vector<int> ranks;
  std::vector<int> experts;
};

// For one thread, but for the const members.
class Cluster {
 public:
  // Make it before any other thread. Once `stopping` is set, its calls throw.
  Cluster(const Options& options, const std::atomic<bool>& stopping);

  void awaitStart();
  // Thread ranks end only with the process.
  void endRanks();
  // Drops the ranks that have died, and throws if none is left.
  void watch();
  // Replaces any number of tokens with their results. A batch during which a rank is lost runs again.
  void forward(std::span<float> tokens);

  const Board& board() const { return board_; }
  Losses losses() const;
  int64_t batches(bool lowLatency) const { return batches_[lowLatency ? 1 : 0]; }

  // Ctrl-Z takes effect only here. In a batch it would stop some ranks while the kernels of others wait for them.
  static void allowCtrlZ();

 private:
  using Clock = std::chrono::steady_clock;

  std::vector<int> ranksThatAre(bool lost) const;
  void start(int rank);
  void drop(int rank, const char* reason);
  // Returns as soon as a rank is lost, unless `outlastLosses`.
  void awaitReports(Clock::duration patience, bool outlastLosses);
  // Runs some of the tokens, and returns those that are left.
  std::span<float> runBatch(std::span<float> tokens);

  const Options& options_;
  const std::atomic<bool>& stopping_;
  Placement placement_{options_};
  Board& board_;
  std::array<pid_t, kMostRanks> processes_{};  // 0 for a thread, and once it has ended
  std::array<std::atomic<bool>, kMostRanks> lost_{};
  std::array<std::atomic<int64_t>, 2> batches_{};
  bool highThroughputFailed_ = false;
};

}  // namespace moe
