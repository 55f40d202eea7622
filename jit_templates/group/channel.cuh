// All that a call sends to one rank of another team.
//
// A receiver learns that a batch of puts has landed from the count of a signal. Where the backend orders its puts, one
// signal follows the batch. On EFA each put has its own, in any order, and a word tells the count that the batch ends
// at. See ht/rail.cuh and ll/open_batch.cuh.
//
// A message that finds no room in time is dropped, and then nothing says that its batch is whole: either the group has
// failed and sends no more, or the channel is shut until `reopen`.
#pragma once

#include "jit_templates/group/wait.cuh"

namespace laneway {

// Bytes for one put, by their offsets in a window. Without bytes it is not sent.
struct Parcel {
  uint64_t to;
  uint64_t from;
  uint32_t bytes;
};

// For one thread whose messages do not leave. It cannot tell which peer holds them up.
inline void failToSend(const Peers& peers) { failGroup(peers, {IncidentKind::kNetwork, Operation::kNone}); }

// Where a dead peer holds up only its own queue, the call goes on without it, soon enough that no other peer takes this
// rank for the late one. Elsewhere the group fails, with masks before the others would mask this rank.
inline LANEWAY_APART bool awaitRoom(const Peers& peers, int seat, int messages) {
  const SendQueue queue(peers, seat);
  uint32_t* shut = &queue.words().shut;
  const uint64_t limitNs = spec::kIsolatesPeers ? sendingNs(peers) : peers.timeoutNs / (spec::kMasks ? 2 : 1);
  bool room = false;
  pollFor(peers, limitNs, [&] {
    if (hasFailed(peers) || hw::peek(shut) != 0) return true;
    room = queue.reserve(messages);
    return room;
  });
  if (!room) spec::kIsolatesPeers ? hw::setBits(shut, 1) : failToSend(peers);
  return room;
}

// One thread's end of a channel.
class Channel {
 public:
  Channel(const Peers& peers, int seat) : peers_(peers), seat_(seat), queue_(peers, seat) {}

  // `post(queue)` sends that many messages, if they find room.
  template <class Post>
  void send(int messages, Post post) const {
    if constexpr (!spec::kQueuesSuffice) {
      if (!awaitRoom(peers_, seat_, messages)) return;
    }
    post(queue_);
    queue_.commit(messages);
  }
  void put(void* window, const Parcel& parcel, int signal) const {
    send(1, [&](const SendQueue& queue) { queue.put(window, parcel.to, parcel.from, parcel.bytes, signal); });
  }
  void queuePut(const Parcel& parcel) const {
    send(1, [&](const SendQueue& queue) { queue.queuePut(parcel.to, parcel.from, parcel.bytes); });
  }
  void signalAfterPuts(int signal) const {
    send(1, [&](const SendQueue& queue) { queue.signalAfterPuts(signal); });
  }
  void putWord(uint64_t to, uint64_t value) const {
    send(1, [&](const SendQueue& queue) { queue.putWord(to, value); });
  }

  // Follows all messages of a batch.
  void reopen() const {
    if constexpr (spec::kIsolatesPeers) hw::exchange(&queue_.words().shut, 0);
  }

  // Whether what the other end has added to a signal has reached a count, modulo 2^kSignalBits.
  bool hasReached(int signal, uint32_t wanted) const {
    const Way in = Way::between(peers_, seat_, ownSeat(peers_));
    const uint32_t count = hw::readSignal(peers_, in.context, in.firstSignal + signal);
    return static_cast<int32_t>((count - wanted) << (32 - kSignalBits)) >= 0;
  }

 private:
  const Peers& peers_;
  int seat_;
  SendQueue queue_;
};

}  // namespace laneway
