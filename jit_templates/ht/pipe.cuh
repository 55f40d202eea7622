// The flow control of dispatch and combine: in each lane, producers fill a ring and consumers on any rank empty it.
//
// Every worker warp announces, in shared memory, the first step that it has not finished. A herald warp for each side
// posts the least of these to the same lane of every rank. So workers never pay for a system-scope release, steps that
// end during one release share the next flag, and no flag is held back by a worker that waits. One listener warp polls
// the flags and repeats them in shared memory, which keeps that round trip out of every worker's cycle too.
//
// This cannot deadlock: whoever holds the oldest unfinished step of a lane depends only on older steps, or on the
// producers of the same step.
#pragma once

#include "jit_templates/ht/greeting.cuh"

namespace laneway::ht {

// Collective over a warp. Meets one warp of every rank on an LSA barrier session, or returns false if the group fails.
inline LANEWAY_APART bool meet(const PipeCall& call, int session) {
  hw::Barrier barrier(call.devComm, session);
  barrier.arrive();
  return warpAll(awaitPeers(call, [&] { return barrier.passed(); }));
}

// One warp's view of its lane. All calls are collective over the warp; a wait returns false if the group has failed.
class Pipe {
 public:
  // The producers are the first warps of the block, and the consumers follow.
  enum class Role : uint8_t { kProducer, kConsumer, kProducersHerald, kConsumersHerald, kListener };

  // Collective over the block. If `lane().failedAtEntry` after it, nothing may trust the row map.
  Pipe(const PipeCall& call, Crew crew, Operation operation) : call_(call), crew_(crew) {
    blockFor(crew.warps(), spec::kRanks, [&](int rank) {
      lane().windows[rank] = hw::peerWindow(call.peers, rank);
      lane().heard[kProduced][rank] = lane().heard[kConsumed][rank] = 0;
    });
    if (leadsWarp()) lane().positions[hw::warp()] = 0;
    if (role() == Role::kListener && leadsWarp()) startCall(operation);
    hw::syncBlock();
    // A rank without a routing still greets, so that its peers fail now instead of at the timeout.
    if (lane().signature == kNoSignature && role() == Role::kListener) greet(call, /*publishes=*/false);
  }

  Role role() const {
    if (hw::warp() < crew_.workers()) return hw::warp() < crew_.producers ? Role::kProducer : Role::kConsumer;
    return static_cast<Role>(static_cast<int>(Role::kProducersHerald) + hw::warp() - crew_.workers());
  }

  // Where a record of `step` lies in the ring of `rank`.
  char* record(const Ring& ring, int rank, uint32_t step, uint32_t term = 0) const {
    const uint32_t index = step % ring.depth * ring.recordsPerStep + term;
    return lane().windows[rank] + call_.layout.ring + hw::block() * call_.layout.laneBytes + index * ring.recordBytes;
  }

  // Says that this warp is done with all steps before `step`.
  void reach(uint32_t step) const {
    hw::syncWarp();
    if (!leadsWarp()) return;
    if (role() == Role::kProducer) return hw::announce(&lane().positions[hw::warp()], step);
    hw::announceCredit(&lane().positions[hw::warp()], step);
  }
  void finish() const { reach(kFinished); }

  // Whether every worker of the block has finished. Valid once the block has synchronized after its work.
  bool completed() const {
    bool finished = lane().greeted != 0;
    warpFor(crew_.workers(), [&](int worker) { finished = finished && lane().positions[worker] == kFinished; });
    return warpAll(finished);
  }

  // Waits until `rank`, or every rank, has produced `step`. The greetings have been heard then.
  bool awaitProduced(int rank, uint32_t step) const { return awaitOne(kProduced, rank, step + 1); }
  bool awaitProduced(uint32_t step) const { return awaitAll(kProduced, step + 1); }

  // These wait until the step whose place in a ring `step` takes is done with. In a ring that many ranks fill, its one
  // reader consumes no step before all have produced it.
  bool awaitRoomOn(int rank, const Ring& ring, uint32_t step) const {
    return step < ring.depth || awaitOne(kConsumed, rank, step - ring.depth + 1);
  }
  // Readers of this rank's own ring pass over the steps that they do not need, even those that are still being written.
  bool awaitOwnRoom(const Ring& ring, uint32_t step) const {
    return step < ring.depth ||
           (awaitAll(kConsumed, step - ring.depth + 1) && awaitProduced(call_.peers.rank, step - ring.depth));
  }

  // One warp meets the peers on this lane's session, and the others wait for it and for the greetings.
  bool enter() const {
    if (!meet(call_, hw::block())) return false;
    if (leadsWarp()) hw::announce(&lane().entered, 1);
    return true;
  }
  bool awaitEntry() const { return warpAll(awaitWord(call_, &lane().entered, 1)) && awaitGreetings(call_); }

  // The work of the heralds and the listener. It ends with that of the workers. `publishes` is as for `greet`.
  void passFlags(bool publishes = false) const {
    if (role() == Role::kListener) {
      greet(call_, publishes);
      if (hearGreetings(call_)) listen();
      return;
    }
    const bool produces = role() == Role::kProducersHerald;
    herald(produces ? kProduced : kConsumed, produces ? 0 : crew_.producers,
           produces ? crew_.producers : crew_.consumers);
  }

 private:
  void startCall(Operation operation) const {
    const RowMap& map = call_.map;
    const RowMapHeader header = *map.header;
    const int32_t batch = map.batches[call_.peers.rank];
    const bool failed = hasFailed(call_.peers);
    // Handle memory is the caller's, and may hold anything.
    const bool unprepared = !failed && (header.stamp != map.stamp || batch != call_.tokens);
    lane().call = ++reinterpret_cast<uint32_t*>(call_.peers.localWindow + call_.layout.calls)[hw::block()];
    lane().signature = unprepared ? kNoSignature : signatureOf(call_.signature, header.update);
    lane().operation = operation;
    lane().greeted = lane().entered = 0;
    lane().failedAtEntry = failed || unprepared ? 1 : 0;
    const int32_t received = lesser(header.totalRows, map.capacity);
    if (unprepared) {
      reportOn(call_, IncidentKind::kUnprepared, -1, call_.tokens, header.stamp == map.stamp ? batch : -1);
    } else if (!failed && received > call_.rows) {
      reportOn(call_, IncidentKind::kShortTensor, -1, call_.rows, received);
    }
  }

  bool awaitOne(Side side, int rank, uint32_t steps) const {
    return warpAll(awaitWord(call_, &lane().heard[side][rank], steps));
  }
  bool awaitAll(Side side, uint32_t steps) const {
    bool came = true;
    warpFor(spec::kRanks, [&](int rank) { came = came && awaitWord(call_, &lane().heard[side][rank], steps); });
    return warpAll(came);
  }

  // Its first flag says that this rank has made the call, so that no peer blames it for another's absence.
  void herald(Side side, int firstWorker, int workers) const {
    for (uint32_t position = 0;;) {
      warpFor(spec::kRanks, [&](int rank) {
        uint64_t* flag = flagIn(lane().windows[rank], call_.layout, side, hw::block(), call_.peers.rank);
        const uint64_t value = flagValue(lane().call, position);
        side == kProduced&& position != 0 ? hw::postFlag(flag, value) : hw::postCredit(flag, value);
      });
      if (position == kFinished) return;
      uint32_t least = kFinished;
      warpFor(workers, [&](int worker) {
        const uint32_t* word = &lane().positions[firstWorker + worker];
        least = lesser(least, awaitWord(call_, word, position + 1) ? hw::observe(word) : 0);
      });
      position = hw::warpMin(least);
      if (position == 0) return;
      if (position == kFinished) finish();
    }
  }

  // It needs no deadline of its own, since it ends when the workers have finished or one of them has given up.
  void listen() const {
    const uint32_t* heralds = &lane().positions[crew_.workers()];
    pollFor(call_.peers, kNoLimit, [&] {
      warpFor(2 * spec::kRanks, [&](int index) {
        const Side side = index < spec::kRanks ? kProduced : kConsumed;
        const int rank = index % spec::kRanks;
        const int64_t steps = lesser<int64_t>(progressOf(call_, side, hw::block(), rank), kFinished);
        uint32_t* heard = &lane().heard[side][rank];
        if (steps > hw::observe(heard)) hw::announce(heard, static_cast<uint32_t>(steps));
      });
      return hw::observe(&heralds[0]) == kFinished && hw::observe(&heralds[1]) == kFinished;
    });
  }

  const PipeCall& call_;
  Crew crew_;
};

}  // namespace laneway::ht
