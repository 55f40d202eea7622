// The way to one rank of another team, and the room in GIN's queue for it.
//
// A send to a full queue spins without a deadline, and the entries for a dead peer are never freed. So a sender first
// reserves its entries here, which never waits. They are freed in lots, from half of the depth on: a mark is set behind
// the messages so far, and a later sender finds that it has been passed.
#pragma once

#include "jit_templates/group/poll.cuh"
#include "jit_templates/group/teams.cuh"
#include "jit_templates/hw/gin.cuh"

namespace laneway {

// With links between all pairs of ranks, the lanes share one way to each peer. With links only along rails each lane
// has its own. Either way a rank's incoming ways are dealt over GIN's contexts, and have their signals there.
struct Way {
  int context;
  int firstSignal;

  // The receiver's own team takes no signals.
  static Way between(const Peers& peers, int sender, int receiver) {
    const int team = teamOf(sender) - (sender > receiver ? 1 : 0);
    if constexpr (spec::kAllPairs) {
      const int number = seatAt(team, placeOf(sender));
      return {(number + receiver) % peers.contexts, number / peers.contexts * static_cast<int>(kCallBanks)};
    }
    const int turn = Lane::number() / peers.contexts;
    return {Lane::number() % peers.contexts, (turn * (kTeams - 1) + team) * railSignals(spec::kOrdered)};
  }
};

// One thread's end of a queue.
class SendQueue {
 public:
  SendQueue(const Peers& peers, int seat)
      : peers_(peers), seat_(seat), way_(Way::between(peers, ownSeat(peers), seat)) {}

  // Returns false if there is no room now. Otherwise the thread must post that many messages and `commit` them, with no
  // wait in between. An empty queue takes any number.
  bool reserve(int messages) const {
    if constexpr (spec::kQueuesSuffice) return true;
    int32_t* used = &words().used;
    const int depth = hw::queueDepth(peers_, way_.context, seat_);
    const auto fits = [&](int32_t before) { return before == 0 || before + messages <= depth; };
    // Only those who see room add, or a crowd of waiters would keep the count above the depth.
    const auto seen = static_cast<int32_t>(hw::peek(reinterpret_cast<uint32_t*>(used)));
    if (seen + messages > depth / 2) reclaim();
    if (!fits(seen)) return false;
    if (fits(hw::add(used, messages))) return true;
    hw::add(used, -messages);
    return false;
  }
  // A send has its place in the queue when it returns, so a later mark covers it.
  void commit(int messages) const {
    if constexpr (!spec::kQueuesSuffice) hw::add(&words().posted, messages);
  }

  // One message each; see hw/gin.cuh. Signals are numbered from 0.
  void put(void* window, uint64_t to, uint64_t from, uint32_t bytes, int signal) const {
    hw::put(peers_, way_.context, seat_, window, to, from, bytes, way_.firstSignal + signal);
  }
  void queuePut(uint64_t to, uint64_t from, uint32_t bytes) const {
    hw::queuePut(peers_, way_.context, seat_, to, from, bytes);
  }
  void signalAfterPuts(int signal) const {
    hw::signalAfterPuts(peers_, way_.context, seat_, way_.firstSignal + signal);
  }
  void putWord(uint64_t to, uint64_t value) const { hw::putWord(peers_, way_.context, seat_, to, value); }

  QueueWords& words() const {
    const int own = spec::kAllPairs ? seat_ : way_.context * kTeams + teamOf(seat_);
    return peers_.state->queues[spec::kQueuePerPeer ? own : way_.context];
  }

 private:
  void reclaim() const {
    QueueWords& queue = words();
    if (hw::exchangeInOrder(&queue.reclaiming, 1) != 0) return;
    if (queue.marked == 0 || hw::hasPassed(peers_, way_.context, queue.mark)) {
      hw::add(&queue.used, -queue.marked);
      queue.marked = static_cast<int32_t>(hw::exchangeInOrder(reinterpret_cast<uint32_t*>(&queue.posted), 0));
      queue.mark = hw::markQueue(peers_, way_.context, seat_);
    }
    hw::exchangeInOrder(&queue.reclaiming, 0);
  }

  const Peers& peers_;
  int seat_;
  Way way_;
};

// A word that no call depends on is dropped if its queue stays full. That happens only behind a dead peer.
inline LANEWAY_APART void offerWord(const Peers& peers, int seat, uint64_t offset, uint64_t value) {
  const SendQueue queue(peers, seat);
  if (!pollAtMost(lesser(sendingNs(peers), kLastWordsNs), [&] { return queue.reserve(1); })) return;
  queue.putWord(offset, value);
  queue.commit(1);
}

// Stores a word in any rank's part of the group's window, even once the group has failed. It announces no other data.
inline void postWord(const Peers& peers, int seat, uint64_t offset, uint64_t value) {
  if (isTeammate(peers, seat)) {
    hw::postCredit(wordsOn(peers, placeOf(seat), offset), value);
  } else if constexpr (kAcrossTeams) {
    offerWord(peers, seat, offset, value);
  }
}

// Waits until the sources of all puts so far may be overwritten. Returns false after `limitNs`, or once `givesUp()`.
// Contexts take turns, so that one with a dead peer holds up no other.
template <class GivesUp>
bool flushAll(const Peers& peers, uint64_t limitNs, GivesUp givesUp) {
  const uint64_t start = hw::nanoseconds();
  int done = 0;
  while (done < peers.contexts) {
    for (int context = done; context < peers.contexts; ++context) {
      if (hw::flush(peers, context) && context == done) ++done;
    }
    if (done < peers.contexts && (hw::nanoseconds() - start > limitNs || givesUp())) return false;
  }
  return true;
}
inline LANEWAY_APART bool flushAll(const Peers& peers, uint64_t limitNs) {
  return flushAll(peers, limitNs, [] { return false; });
}

}  // namespace laneway
