#include "runtime/mailbox.h"

#include <algorithm>
#include <span>
#include <thread>

#include "runtime/error.h"

namespace laneway {
namespace {

size_t stampBytes(int ranks) { return ranks * sizeof(uint64_t); }
size_t boxBytes(int ranks) { return stampBytes(ranks) + 2 * Mailbox::kLargestLetter * ranks; }

}  // namespace

Mailbox::Mailbox(ncclComm_t comm, const Topology& topology)
    : comm_(comm),
      topology_(topology),
      roommates_(Roommates::join(topology.commHash, topology.device, topology.rank)),
      mirror_(allocateHost(boxBytes(topology.ranks))),
      window_(boxBytes(topology.ranks)) {
  stream_.fill(window_.local(), 0, boxBytes(topology.ranks));
  stream_.synchronize();
  // All roommates have joined when this returns.
  window_.share(comm);
}

size_t Mailbox::deviceBytes(int ranks) { return Window::bytesFor(boxBytes(ranks)); }

size_t Mailbox::letterOffset(int rank) const {
  return stampBytes(topology_.ranks) + (round_ % 2 * topology_.ranks + rank) * kLargestLetter;
}

void Mailbox::exchangeBytes(const void* own, size_t bytes, std::chrono::nanoseconds timeout) {
  ++round_;
  std::memcpy(mirror_.get() + letterOffset(topology_.rank), own, bytes);
  if (topology_.teams() == 1) {
    copyToPeers(bytes);
    awaitStamps(timeout);
  } else {
    gatherWithNccl(timeout);
  }
  stream_.copy(mirror_.get() + letterOffset(0), window_.local() + letterOffset(0), kLargestLetter * topology_.ranks);
  stream_.synchronize();
}

void Mailbox::gatherWithNccl(std::chrono::nanoseconds timeout) {
  const size_t letter = letterOffset(topology_.rank);
  stream_.copy(window_.local() + letter, mirror_.get() + letter, kLargestLetter);
  stream_.synchronize();
  roommates_->meet(timeout);
  check(settle(comm_, nccl().ncclAllGather(window_.local() + letter, window_.local() + letterOffset(0), kLargestLetter,
                                           ncclUint8, comm_, stream_.get())),
        "reach the other teams");
  stream_.synchronize();
  roommates_->meet(timeout);
}

void Mailbox::copyToPeers(size_t bytes) {
  const size_t letter = letterOffset(topology_.rank);
  const size_t stamp = stampBytes(topology_.rank);
  std::memcpy(mirror_.get() + stamp, &round_, sizeof(round_));
  // Each letter has landed before any stamp is sent.
  for (const auto& [offset, size] : {std::pair(letter, bytes), std::pair(stamp, sizeof(round_))}) {
    for (int rank = 0; rank < topology_.ranks; ++rank) {
      stream_.copy(window_.peer(rank) + offset, mirror_.get() + offset, size);
    }
    stream_.synchronize();
  }
}

void Mailbox::awaitStamps(std::chrono::nanoseconds timeout) {
  const auto start = std::chrono::steady_clock::now();
  const std::span stamps(reinterpret_cast<const uint64_t*>(mirror_.get()), topology_.ranks);
  while (true) {
    stream_.copy(mirror_.get(), window_.local(), stamps.size_bytes());
    stream_.synchronize();
    const auto late = std::ranges::find_if(stamps, [&](uint64_t stamp) { return stamp < round_; });
    if (late == stamps.end()) return;
    if (std::chrono::steady_clock::now() - start > timeout) {
      fail(ncclRemoteError, "rank {} waited {:g} s for rank {}, which has stopped.", topology_.rank,
           std::chrono::duration<double>(timeout).count(), late - stamps.begin());
    }
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
}

}  // namespace laneway
