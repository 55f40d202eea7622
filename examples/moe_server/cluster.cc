#include "cluster.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <stdexcept>
#include <thread>
#include <utility>

namespace moe {
namespace {

void* sharedMemory(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::runtime_error("cannot allocate memory for batches of this size");
  return memory;
}

void maskCtrlZ(int how) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTSTP);
  pthread_sigmask(how, &signals, nullptr);
}

}  // namespace

Cluster::Cluster(const Options& options, const std::atomic<bool>& stopping)
    : options_(options), stopping_(stopping), board_(*new(sharedMemory(sizeof(Board))) Board) {
  // The ranks and all later threads inherit this.
  maskCtrlZ(SIG_BLOCK);
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&board_.starting, &shared, options.ranks);
  sem_init(&board_.reports, /*pshared=*/1, 0);
  for (Slot& slot : std::span(board_.slots).first(options.ranks)) {
    sem_init(&slot.start, /*pshared=*/1, 0);
    slot.batch = static_cast<float*>(sharedMemory(options.largeBatch * options.hidden * sizeof(float)));
    slot.active.fill(1);
  }
  for (int rank = 0; rank < options.ranks; ++rank) start(rank);
}

// The ranks hold nothing that must be saved, and one that is killed cannot hang.
void Cluster::endRanks() {
  for (const pid_t process : processes_) {
    if (process != 0) kill(process, SIGKILL);
  }
  while (wait(nullptr) > 0) continue;
}

void Cluster::start(int rank) {
  if (options_.threads) return std::thread([this, rank] { runRank(options_, board_, rank); }).detach();
  const pid_t front = getpid();
  const pid_t process = fork();
  if (process < 0) throw std::runtime_error("cannot start a rank");
  if (process == 0) {
    // However the front ends, its ranks end with it.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != front) std::_Exit(EXIT_FAILURE);
    std::signal(SIGINT, SIG_IGN);
    std::signal(SIGTERM, SIG_DFL);
    runRank(options_, board_, rank);
  }
  processes_[rank] = process;
  std::fprintf(stderr, "moe_server: rank %d is process %d\n", rank, process);
}

void Cluster::allowCtrlZ() {
  maskCtrlZ(SIG_UNBLOCK);
  maskCtrlZ(SIG_BLOCK);
}

void Cluster::awaitStart() {
  awaitReports(std::chrono::minutes(10), /*outlastLosses=*/false);
  if (!ranksThatAre(/*lost=*/true).empty()) throw std::runtime_error("a rank could not start");
}

std::vector<int> Cluster::ranksThatAre(bool lost) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < options_.ranks; ++rank) {
    if (lost_[rank] == lost) ranks.push_back(rank);
  }
  return ranks;
}

Losses Cluster::losses() const {
  const std::vector<int> ranks = ranksThatAre(/*lost=*/true);
  return {ranks, placement_.expertsLostWith(ranks)};
}

void Cluster::drop(int rank, const char* reason) {
  if (lost_[rank].exchange(true)) return;
  std::fprintf(stderr, "moe_server: lost rank %d, which %s. Experts without a replica: %zu\n", rank, reason,
               losses().experts.size());
  if (processes_[rank] != 0) kill(processes_[rank], SIGKILL);
}

void Cluster::watch() {
  if (stopping_) throw std::runtime_error("the server is stopping");
  for (int rank = 0; rank < options_.ranks; ++rank) {
    if (processes_[rank] == 0 || waitpid(processes_[rank], nullptr, WNOHANG) <= 0) continue;
    processes_[rank] = 0;
    drop(rank, "has ended");
  }
  if (ranksThatAre(/*lost=*/false).empty()) throw std::runtime_error("every rank is lost");
}

void Cluster::awaitReports(Clock::duration patience, bool outlastLosses) {
  while (outlastLosses || ranksThatAre(/*lost=*/true).empty()) {
    bool waiting = false;
    for (int rank = 0; rank < options_.ranks; ++rank) {
      const Slot& slot = board_.slots[rank];
      if (!slot.done && patience < Clock::duration::zero()) drop(rank, "did not finish in time");
      if (lost_[rank]) continue;
      const bool done = slot.done;
      waiting = waiting || !done;
      // A late rank would mask the others in turn, but only after they have finished. So the first report is right.
      for (int peer = 0; done && peer < options_.ranks; ++peer) {
        if (slot.active[peer] == 0) drop(peer, "was late");
      }
    }
    if (!waiting) return;
    const Clock::time_point now = Clock::now();
    const int64_t soon = std::chrono::nanoseconds(now.time_since_epoch() + kWatchInterval).count();
    const timespec until{soon / std::nano::den, soon % std::nano::den};
    sem_clockwait(&board_.reports, CLOCK_MONOTONIC, &until);
    // No rank is blamed for time in which this process was stopped too.
    patience -= std::min<Clock::duration>(Clock::now() - now, kWatchInterval);
    watch();
  }
}

std::span<float> Cluster::runBatch(std::span<float> tokens) {
  const std::vector<int> ranks = ranksThatAre(/*lost=*/false);
  const size_t waiting = tokens.size() / options_.hidden;
  const bool lowLatency =
      highThroughputFailed_ || std::ssize(ranks) < options_.ranks || waiting <= ranks.size() * options_.smallBatch;
  const size_t count = std::min(waiting, ranks.size() * (lowLatency ? options_.smallBatch : options_.largeBatch));
  const auto shareOf = [&](size_t place) {
    const size_t first = count * place / ranks.size();
    return tokens.subspan(first * options_.hidden, (count * (place + 1) / ranks.size() - first) * options_.hidden);
  };
  for (size_t place = 0; place < ranks.size(); ++place) {
    Slot& slot = board_.slots[ranks[place]];
    std::ranges::copy(shareOf(place), slot.batch);
    slot.tokens = shareOf(place).size() / options_.hidden;
    slot.lowLatency = lowLatency;
    slot.active.fill(0);
    for (const int rank : ranks) slot.active[rank] = 1;
    slot.done = false;
    sem_post(&slot.start);
  }
  ++batches_[lowLatency ? 1 : 0];
  // The ranks that wait for a lost one take a timeout, or a few if they fall out of step.
  awaitReports(4 * options_.timeout(), /*outlastLosses=*/true);
  if (ranksThatAre(/*lost=*/false) != ranks) return tokens;
  if (!std::ranges::all_of(ranks, [&](int rank) { return board_.slots[rank].succeeded; })) {
    highThroughputFailed_ = true;
    return tokens;
  }
  for (size_t place = 0; place < ranks.size(); ++place)
    std::copy_n(board_.slots[ranks[place]].batch, shareOf(place).size(), shareOf(place).begin());
  return tokens.subspan(count * options_.hidden);
}

void Cluster::forward(std::span<float> tokens) {
  while (!tokens.empty()) {
    watch();
    tokens = runBatch(tokens);
  }
}

}  // namespace moe
