#include "tools/workload/rank.h"

#include <barrier>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/error.h"
#include "runtime/format.h"

namespace laneway {

Rank::Rank(int rank, int ranks, int device, const ncclUniqueId& id, std::function<void()> meet)
    : index_(rank), ranks_(ranks), meet_(std::move(meet)), device_(device) {
  meet_();
  check(programApi().nccl.ncclCommInitRank(&comm_, ranks, id, rank), "create the communicator");
}

Rank::~Rank() { nccl().ncclCommDestroy(comm_); }

// The driver gives the hardware queue of an idle stream to other streams, such as NCCL's. At their next launch two
// ranks can then get the same queue, where one waits behind the other's spinning kernel. On an H100 that followed four
// of five group creations, and none after every rank had used its stream twice. Four times leaves a margin.
void Rank::meet() const { meet(stream_); }

void Rank::meet(const Stream& other) const {
  constexpr int kRounds = 4;
  meet_();
  for (int round = 0; round < kRounds; ++round) {
    stream_.fill(word_.get(), 0, sizeof(uint32_t));
    stream_.synchronize();
    if (&other != &stream_) {
      other.fill(word_.get(), 0, sizeof(uint32_t));
      other.synchronize();
    }
    meet_();
  }
}

std::vector<LanewayLinkTraffic> Rank::takeTraffic() const {
  stream_.synchronize();
  std::vector<LanewayLinkTraffic> links(ranks_);
  for (int peer = 0; peer < ranks_; ++peer) links[peer] = emulatorApi().lanewayEmulatorTakeTraffic(index_, peer);
  return links;
}

ncclUniqueId makeUniqueId() {
  ncclUniqueId id;
  check(programApi().nccl.ncclGetUniqueId(&id), "start NCCL");
  return id;
}

void runThreadRanks(int ranks, const std::function<void(Rank&)>& body) {
  const ncclUniqueId id = makeUniqueId();
  const int devices = deviceCount();
  std::barrier everyone(ranks);
  std::mutex firstFailure;
  const auto run = [&](int index) {
    std::optional<Rank> rank;
    try {
      body(rank.emplace(index, ranks, index % devices, id, [&] { everyone.arrive_and_wait(); }));
      rank->meet();
    } catch (const std::exception& error) {
      firstFailure.lock();
      printTo(stderr, "laneway: rank {}: {}\n", index, error.what());
      std::fflush(nullptr);
      std::_Exit(EXIT_FAILURE);
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int index = 0; index < ranks; ++index) threads.emplace_back(run, index);
}

}  // namespace laneway
