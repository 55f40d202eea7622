// A rank: it starts, and then runs each batch that the front puts in its slot.
#include <cstdio>

#include "board.h"
#include "stack.h"

namespace moe {
namespace {

CUstream openStream(int rank) {
  laneway::check(lanewayCheckLibraries());
  int gpus = 0;
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  check(cuDeviceGetCount(&gpus), "count the GPUs");
  check(cuDevicePrimaryCtxRetain(&context, rank % std::max(gpus, 1)), "open a GPU");
  check(cuCtxSetCurrent(context), "open a GPU");
  check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "make a stream");
  return stream;
}

class Rank {
 public:
  Rank(const Options& options, Board& board, int rank) : options_(options), board_(board), rank_(rank) {}

  [[noreturn]] void serve() {
    if (rank_ == 0) check(ncclGetUniqueId(&board_.id), "start NCCL");
    meet();
    ncclComm_t comm = nullptr;
    const ncclResult_t begun = ncclCommInitRank(&comm, options_.ranks, board_.id, rank_);
    if (begun != ncclInProgress) check(begun, "make the communicator");
    meet();
    Stack stack(options_, model_, comm, stream_);
    meet();
    for (Slot& slot = board_.slots[rank_];;) {
      slot.done = true;
      sem_post(&board_.reports);
      while (sem_wait(&slot.start) != 0) continue;
      runBatch(stack, slot);
      publishStatistics(stack);
    }
  }

 private:
  // For thread ranks that share a GPU: none may launch while another allocates, and the driver gives each stream a
  // hardware queue of its own only once all of them have been busy together.
  void meet() {
    for (int round = 0; round < 5; ++round) {
      model_.addSums(1);
      check(cuStreamSynchronize(stream_), "finish the kernels");
      pthread_barrier_wait(&board_.starting);
    }
  }

  void runBatch(Stack& stack, Slot& slot) {
    ncclEpGroup_t masked = stack.lowLatency.get();
    // Masking a rank that is known to be lost saves waiting for the timeout, and sends its rows to the replicas.
    if (std::count(slot.active.begin(), slot.active.end(), 1) != options_.ranks)
      laneway::check(ncclEpMaskUpdate(masked, slot.active.data(), stream_));
    std::copy_n(slot.batch, slot.tokens * options_.hidden, model_.batch);
    *model_.batchTokens = slot.tokens;
    slot.succeeded = true;
    if (slot.lowLatency) {
      stack.runSmallBatch();
    } else {
      slot.succeeded = stack.runLargeBatch();
    }
    std::copy_n(model_.batch, slot.tokens * options_.hidden, slot.batch);
    int someoneWasLate = 0;
    laneway::check(ncclEpGetAsyncError(masked, &someoneWasLate));
    if (someoneWasLate == 0) return;
    laneway::check(ncclEpMaskQuery(masked, active_, stream_));
    stack.finish();
    laneway::check(ncclEpErrorClear(masked));
    std::copy_n(active_, options_.ranks, slot.active.begin());
  }

  void publishStatistics(const Stack& stack) {
    const size_t local = options_.slots();
    const size_t ranks = options_.ranks;
    const auto read = [&](const laneway::Group& group, const int64_t* into) {
      laneway::Tensor tokens(into, ncclInt64, {local});
      laneway::Tensor waits(into + local, ncclInt64, {ranks});
      const lanewayStatistics_t wanted{sizeof(wanted), tokens.get(), nullptr, waits.get()};
      laneway::check(lanewayGetStatistics(group.get(), &wanted, stream_));
    };
    read(stack.lowLatency, totals_);
    read(stack.highThroughput, totals_ + local + ranks);
    stack.finish();
    const auto both = [&](size_t at) { return totals_[at] + totals_[local + ranks + at]; };
    // An expert's replicas add to one total.
    for (size_t slot = 0; slot < local; ++slot) {
      if (const int expert = placement_.expertsOn(rank_)[slot]; expert >= 0)
        board_.expertTokens[expert] += both(slot) - published_[slot];
      published_[slot] = both(slot);
    }
    for (size_t peer = 0; peer < ranks; ++peer) board_.waitNs[rank_][peer] = both(local + peer);
  }

  const Options& options_;
  Board& board_;
  int rank_;
  CUstream stream_ = openStream(rank_);
  Placement placement_{options_};
  std::vector<int64_t> published_ = std::vector<int64_t>(options_.slots());
  Model model_{options_, placement_, rank_, stream_};
  int* active_ = allocate<int>(options_.ranks, stream_, /*pinned=*/true);
  int64_t* totals_ = allocate<int64_t>(2 * (options_.slots() + options_.ranks), stream_, /*pinned=*/true);
};

}  // namespace

void runRank(const Options& options, Board& board, int rank) {
  try {
    Rank(options, board, rank).serve();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "moe_server: rank %d: %s\n", rank, error.what());
  }
  std::_Exit(EXIT_FAILURE);
}

}  // namespace moe
