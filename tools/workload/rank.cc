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
namespace {

struct StartApi {
  const SharedLibrary& library = nccl().library;
  LANEWAY_IMPORT(ncclGetUniqueId);
  LANEWAY_IMPORT(ncclCommInitRank);
};

const StartApi& startApi() {
  static const StartApi api;
  return api;
}

void runRank(int index, int ranks, int localRank, const ncclUniqueId& id, std::function<void()> meet,
             const std::function<void(Rank&)>& body) {
  std::optional<Rank> rank;
  try {
    body(rank.emplace(index, ranks, localRank % deviceCount(), id, std::move(meet)));
    rank->meet();
  } catch (const std::exception& error) {
    static std::mutex firstFailure;
    firstFailure.lock();
    printTo(stderr, "laneway: rank {}: {}\n", index, error.what());
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  }
}

}  // namespace

Rank::Rank(int rank, int ranks, int device, const ncclUniqueId& id, std::function<void()> meet)
    : index_(rank), ranks_(ranks), meet_(std::move(meet)), device_(device) {
  if (meet_) meet_();
  const ncclResult_t begun = startApi().ncclCommInitRank(&comm_, ranks, id, rank);
  finish(begun, "create the communicator");
}

Rank::~Rank() { nccl().ncclCommDestroy(comm_); }

void Rank::finish(ncclResult_t begun, std::string_view action) const {
  if (begun != ncclInProgress) check(begun, action);
  Communicator(comm_).settle(action);
}

// The driver gives the hardware queue of an idle stream to other streams, such as NCCL's. At their next launch two
// ranks can then get the same queue, where one waits behind the other's spinning kernel. On an H100 that followed four
// of five group creations, and none after every rank had used its stream twice. Four times leaves a margin.
void Rank::meet() const { meet(stream_); }

void Rank::meet(const Stream& other) const {
  constexpr int kRounds = 4;
  if (!meet_) other.synchronize();
  meetOnHost();
  if (!meet_) return;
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

void Rank::meetOnHost() const {
  if (meet_) return meet_();
  finish(nccl().ncclAllGather(word_.get() + index_, word_.get(), 1, ncclUint8, comm_, stream_.get()), "meet the ranks");
  stream_.synchronize();
}

std::vector<char> Rank::gatherBytes(std::span<const char> own) const {
  std::vector<char> all(own.size() * ranks_);
  const DeviceMemory memory = allocateDevice(all.size());
  char* place = memory.get() + own.size() * index_;
  stream_.copy(place, own.data(), own.size());
  if (meet_) meet();
  finish(nccl().ncclAllGather(place, memory.get(), own.size(), ncclUint8, comm_, stream_.get()), "gather results");
  if (meet_) meet();
  stream_.copy(all.data(), memory.get(), all.size());
  stream_.synchronize();
  return all;
}

std::vector<LanewayLinkTraffic> Rank::takeTraffic() const {
  stream_.synchronize();
  std::vector<LanewayLinkTraffic> links(ranks_);
  for (int peer = 0; peer < ranks_; ++peer) links[peer] = emulatorApi().lanewayEmulatorTakeTraffic(index_, peer);
  return links;
}

ncclUniqueId makeUniqueId() {
  ncclUniqueId id;
  check(startApi().ncclGetUniqueId(&id), "start NCCL");
  return id;
}

void runThreadRanks(int ranks, const std::function<void(Rank&)>& body) {
  const ncclUniqueId id = makeUniqueId();
  std::barrier everyone(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int index = 0; index < ranks; ++index) {
    threads.emplace_back([&, index] { runRank(index, ranks, index, id, [&] { everyone.arrive_and_wait(); }, body); });
  }
}

void runProcessRank(int rank, int ranks, int localRank, const std::function<void(Rank&)>& body) {
  runRank(rank, ranks, localRank, makeUniqueId(), nullptr, body);
}

}  // namespace laneway
