#include "runtime/mailbox.h"

#include <algorithm>
#include <span>

#include "runtime/error.h"

namespace laneway {
namespace {

constexpr uint64_t kGivenUp = ~uint64_t{0};

size_t stampBytes(int ranks) { return ranks * sizeof(uint64_t); }
size_t boxBytes(int ranks) { return stampBytes(ranks) + 2 * Mailbox::kLargestLetter * ranks; }

}  // namespace

// A rank that is out of device memory must still be able to say so.
Mailbox::Mailbox(Communicator comm, const Topology& topology)
    : comm_(std::move(comm)),
      topology_(topology),
      roommates_(Roommates::join(topology.commHash, topology.device, topology.rank)),
      mirror_(allocateHost(boxBytes(topology.ranks))),
      window_(boxBytes(topology.ranks), Window::Place::kDeviceOrHost) {
  stream_.fill(window_.local(), 0, boxBytes(topology.ranks));
  stream_.synchronize();
  // All roommates have joined when this returns.
  window_.share(comm_);
}

size_t Mailbox::deviceBytes(int ranks) { return Window::bytesFor(boxBytes(ranks)); }

size_t Mailbox::letterOffset(int rank) const {
  return stampBytes(topology_.ranks) + (round_ % 2 * topology_.ranks + rank) * kLargestLetter;
}

void Mailbox::exchangeBytes(const void* own, size_t bytes) {
  if (givenUp_) fail(ncclRemoteError, "the group cannot meet its peers any more, since {}.", *givenUp_);
  ++round_;
  std::memcpy(mirror_.get() + letterOffset(topology_.rank), own, bytes);
  if (topology_.teams() == 1) {
    // Each letter has landed before any stamp is sent.
    copyToPeers(letterOffset(topology_.rank), bytes);
    sendStamp(round_);
    awaitStamps();
  } else {
    gatherWithNccl();
  }
  stream_.copy(mirror_.get() + letterOffset(0), window_.local() + letterOffset(0), kLargestLetter * topology_.ranks);
  stream_.synchronize();
}

// Returns why it has given up, if it has. A peer may leave right after its part, so its letter still gets a moment.
std::optional<std::string> Mailbox::await(const std::function<bool()>& ready,
                                          const std::function<std::string()>& missing) const {
  constexpr Duration kMoment = std::chrono::milliseconds(200);
  for (const Deadline deadline(comm_.timeout()); deadline.left() != Duration::zero();) {
    if (Deadline(std::min(kMoment, deadline.left())).pollFor(ready)) return std::nullopt;
    if (auto cause = lookout_ ? lookout_() : std::nullopt)
      return Deadline(kMoment).pollFor(ready) ? std::nullopt : cause;
  }
  if (ready()) return std::nullopt;
  return formatted("rank {} waited {:g} s for {}, which has stopped or is in another call", topology_.rank,
                   secondsIn(comm_.timeout()), missing());
}

void Mailbox::gatherWithNccl() {
  constexpr std::string_view kAction = "reach the other teams";
  char* own = window_.local() + letterOffset(topology_.rank);
  stream_.copy(own, letterOf(topology_.rank), kLargestLetter);
  stream_.synchronize();
  const auto absent = [] { return "a peer"; };
  givenUp_ = await([&, turn = roommates_->arrive()] { return roommates_->allArrived(turn); }, absent);
  if (givenUp_) fail(ncclRemoteError, "{}.", *givenUp_);
  comm_.run(kAction, [own, all = window_.local() + letterOffset(0), stream = stream_.get()](ncclComm_t comm) {
    return nccl().ncclAllGather(own, all, kLargestLetter, ncclUint8, comm, stream);
  });
  givenUp_ = await([&] { return stream_.idle(); }, absent);
  if (givenUp_) comm_.abandon(kAction, *givenUp_);
  roommates_->meet(comm_.timeout());
}

void Mailbox::copyToPeers(size_t offset, size_t bytes) {
  for (int rank = 0; rank < topology_.ranks; ++rank)
    stream_.copy(window_.peer(rank) + offset, mirror_.get() + offset, bytes);
  stream_.synchronize();
}

void Mailbox::sendStamp(uint64_t stamp) {
  std::memcpy(mirror_.get() + stampBytes(topology_.rank), &stamp, sizeof(stamp));
  copyToPeers(stampBytes(topology_.rank), sizeof(stamp));
}

void Mailbox::awaitStamps() {
  const std::span stamps(reinterpret_cast<const uint64_t*>(mirror_.get()), topology_.ranks);
  const auto firstLate = [&] { return std::ranges::find_if(stamps, [&](uint64_t stamp) { return stamp < round_; }); };
  const auto firstGivenUp = [&] { return std::ranges::find(stamps, kGivenUp); };
  const auto answered = [&] {
    stream_.copy(mirror_.get(), window_.local(), stamps.size_bytes());
    stream_.synchronize();
    return firstLate() == stamps.end() || firstGivenUp() != stamps.end();
  };
  givenUp_ = await(answered, [&] { return formatted("rank {}", firstLate() - stamps.begin()); });
  if (givenUp_) {
    sendStamp(kGivenUp);
  } else if (firstGivenUp() != stamps.end()) {
    givenUp_ = formatted("rank {} has given up waiting", firstGivenUp() - stamps.begin());
    if (firstLate() != stamps.end()) *givenUp_ += formatted(" for rank {}", firstLate() - stamps.begin());
    if (auto cause = lookout_ ? lookout_() : std::nullopt) *givenUp_ += ", and " + *cause;
  }
  if (givenUp_) fail(ncclRemoteError, "{}.", *givenUp_);
}

}  // namespace laneway
