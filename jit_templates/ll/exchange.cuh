// The one signal of a low-latency call: each lane tells the same lane of every rank that its part has been sent.
//
// Calls alternate between two banks. A bank is free again two calls later, because every pair of ranks that are active
// for each other signals in every call, tokens or not. Sending waits for a peer only to write into its output.
#pragma once

#include "jit_templates/group/call.cuh"
#include "jit_templates/group/writers.cuh"
#include "jit_templates/hw/lsa.cuh"
#include "jit_templates/ll/post.cuh"

namespace laneway::ll {

constexpr uint32_t kSharedStateBytes = sharedStateBytes(spec::kRanks);

// All calls that are not static are collective over the block.
class Exchange {
 public:
  // The block must synchronize before any other call. `salt` must be equal on all ranks, as the signature must. A
  // block that is a `writer` must await the greetings, and may then write the peers' outputs.
  Exchange(const Common& common, Operation operation, uint32_t salt, bool writer = false)
      : common_(common), peers_(common.peers), operation_(operation) {
    blockFor(kWarps, spec::kRanks, [&](int rank) {
      const int place = placeOf(seatOf(peers_, rank));
      shared().controls[rank] = hw::peerWindow(peers_, place);
      shared().inboxes[rank] = hw::windowOn(common.inbox.window, place);
      if (spec::kMasks) shared().active[rank] = hw::peek(activeWord(rank)) != 0;
      shared().late[rank] = 0;
    });
    if (hw::warp() == kWarps - 1) startCall(salt);
    if (hw::warp() != kWarps - 2 || !leadsWarp()) return;
    shared().writer = writer;
    if (writer) beginWriting(peers_);
  }

  static bool failedAtEntry() { return shared().failedAtEntry; }
  // Whether this block has found that the group has failed. It then tells no peer that its part has been sent.
  static bool failed() { return hw::peek(&shared().failed) != 0; }
  // For any one thread. The first is for the hot loops, and leaves it to `post` or `end` to fail the group.
  static void spoil() { hw::setBits(&shared().failed, 1); }
  void fail(IncidentKind kind, int peer = -1, int64_t found = 0, int64_t limit = 0) const {
    failGroup(peers_, {kind, operation_, peer, hw::block(), call(), found, limit});
    spoil();
  }
  static uint32_t call() { return shared().call; }
  static uint32_t salt() { return shared().salt; }
  static bool active(int rank) { return !spec::kMasks || shared().active[rank]; }
  // What the rank's flag said, or -1 if it is masked. Valid after `await`.
  static int32_t* batches() { return shared().batches; }

  // This call's region of `sender` in the inbox of `rank`, or of its relay if it is in another team.
  char* region(int rank, int sender) const { return inbox(rank) + regionOffset(sender); }
  static char* inbox(int rank) { return shared().inboxes[rank]; }
  uint64_t regionOffset(int sender) const { return (call() % 2 * spec::kRanks + sender) * common_.inbox.regionBytes; }
  uint64_t outboxOffset() const {
    return 2 * spec::kRanks * common_.inbox.regionBytes + call() % 2 * common_.inbox.outboxBytes;
  }
  // Where a sender has left what it sent to this rank.
  char* regionFrom(int sender) const { return region(!near(sender) && common_.relayed ? sender : peers_.rank, sender); }

  // Whether a rank is a teammate.
  bool near(int rank) const { return isTeammateRank(peers_, rank); }
  // Whether this call has messages between this rank and one in another team.
  bool linked(int rank) const { return !near(rank) && (!common_.relayed || relaysFor(peers_, seatOf(peers_, rank))); }
  Post postTo(int rank) const { return {common_, call(), rank}; }

  // Deals the numbers below `jobs` to whichever warp is free. `queue` is 0 or 1, and each is used once.
  template <class Visit>
  static void forEachJob(int queue, int jobs, Visit visit) {
    LANEWAY_ROLLED
    for (int job = hw::warp(); job < jobs; job = nextJob(queue)) visit(job);
  }
  static int nextJob(int queue) { return claimFrom(&shared().nextJobs[queue]); }

  // A rank's output may be written once it has begun the call with the same signature, which covers where the output
  // lies. These two tell each rank so, and wait for the same from it. They serve one team without masks.
  void greet() const {
    fromLastWarp(spec::kRanks,
                 [&](int rank) { hw::postCredit(flag(rank, peers_.rank, hw::block()), flagOf(kGreeting)); });
  }
  void awaitGreetings() const {
    if (hw::warp() == kWarps / 2 && !peersPersist(peers_)) spoil();
    fromLastWarp(spec::kRanks, [&](int sender) { awaitFlag(sender, hw::block(), /*greetingSuffices=*/true); });
    hw::syncBlock();
  }

  // Says to each active rank that all which the block has written is there, and passes it `batchFor(rank)`. Across
  // teams the last block to get here first calls `sendRest`, which is collective.
  template <class BatchFor, class SendRest>
  void post(BatchFor batchFor, SendRest sendRest) const {
    const auto flagFor = [&](int rank) { return flagOf(batchFor(rank)); };
    syncAndReport();
    fromLastWarp(spec::kRanks, [&](int rank) {
      if (active(rank) && near(rank) && !failed()) hw::postFlag(flag(rank, peers_.rank, hw::block()), flagFor(rank));
    });
    if constexpr (kAcrossTeams) {
      if (!finishesLast()) return;
      sendRest();
      hw::syncBlock();
      blockFor(kWarps, spec::kRanks, [&](int rank) {
        if (active(rank) && linked(rank)) postTo(rank).close(flagFor(rank));
      });
    }
  }

  // Waits for every active rank. Returns false if the group has failed. With masks a late rank is masked instead, and
  // all blocks must agree on that, so each of them waits for all of its lanes.
  bool await() const {
    constexpr int kLanes = spec::kMasks ? NBLOCKS : 1;
    // Other threads then write the batches than `post` read them with.
    if constexpr (spec::kMasks || kAcrossTeams) hw::syncBlock();
    // A relay's teammates wait for it, so it hears its rail before any of them.
    if (kAcrossTeams && common_.relayed) {
      blockFor(kWarps, kTeams, [&](int team) {
        if (team != ownTeam(peers_)) relay(rankAt(peers_, railSeat(peers_, team)));
      });
    }
    fromLastWarp(spec::kRanks * kLanes, [&](int index) {
      const int sender = index % spec::kRanks;
      const int lane = spec::kMasks ? index / spec::kRanks : hw::block();
      if (active(sender) && (lane == hw::block() || near(sender))) awaitFlag(sender, lane);
    });
    hw::syncBlock();
    if constexpr (spec::kMasks) {
      if (!failed()) blockFor(kWarps, spec::kRanks, [&](int sender) { settle(sender); });
      hw::syncBlock();
    }
    hw::letNextKernelLaunch();
    return warpAll(!failed());
  }

  // The block's last step. `clear` is as for `endCall`.
  template <class Clear>
  void end(Clear clear) const {
    syncAndReport();
    if (hw::warp() != 0) return;
    if (shared().writer && leadsWarp()) endWriting(peers_);
    endCall(peers_, !failedAtEntry() && !failed(), [&] {
      if (common_.receives) clear();
    });
  }

 private:
  // What a flag may hold in place of a batch. The other is -1, for a home that was masked.
  static constexpr int32_t kGreeting = -2;

  struct Shared {
    char* controls[spec::kRanks];
    char* inboxes[spec::kRanks];
    int32_t batches[spec::kRanks];
    uint32_t late[spec::kRanks];
    int32_t nextJobs[2];
    uint32_t call;
    uint32_t salt;
    uint32_t signature;
    uint32_t failed;
    uint32_t pulsedAt;
    bool last;
    bool writer;
    bool failedAtEntry;
    bool active[spec::kRanks];
  };
  static_assert(sizeof(Shared) <= kSharedStateBytes);
  static Shared& shared() { return *reinterpret_cast<Shared*>(hw::sharedMemory()); }

  // Like `blockFor`. The first warps have the first jobs, and can prepare them meanwhile.
  template <class Visit>
  static void fromLastWarp(int count, Visit visit) {
    constexpr int kThreads = kWarps * hw::kWarpWidth;
    LANEWAY_ROLLED
    for (int index = kThreads - 1 - threadInBlock(); index < count; index += kThreads) visit(index);
  }

  uint32_t* activeWord(int rank) const { return reinterpret_cast<uint32_t*>(&peers_.state->active[rank]); }
  uint64_t* ownWords(uint64_t offset) const { return reinterpret_cast<uint64_t*>(peers_.localWindow + offset); }
  uint64_t* flag(int rank, int sender, int lane) const {
    auto* flags = reinterpret_cast<uint64_t*>(shared().controls[rank] + common_.control.flags);
    return flags + (call() % 2 * spec::kRanks + sender) * common_.control.lanes + lane;
  }
  uint64_t flagFrom(int sender, int lane) const {
    if constexpr (kAcrossTeams) {
      if (linked(sender)) return postTo(sender).flag();
    }
    return hw::loadFlag(flag(peers_.rank, sender, lane));
  }
  uint32_t batchMask() const { return (1U << common_.batchBits) - 1; }
  uint64_t flagOf(int32_t batch) const {
    return flagValue(call(), shared().signature | ((batch - kGreeting) & batchMask()));
  }
  int32_t batchIn(uint64_t value) const { return static_cast<int32_t>(value & batchMask()) + kGreeting; }

  // Collective over a warp. A rank joins the newest era that an active rank has announced; see masks.cu.
  void startCall(uint32_t salt) const {
    uint64_t* clocks = ownWords(common_.control.clocks);
    auto clock = hw::bitCast<Clock>(clocks[hw::block()]);
    const bool healthy = leadsWarp() && beginCall(peers_, operation_);
    if (spec::kMasks && common_.sends) {
      int32_t ahead = 0;
      warpFor(spec::kRanks, [&](int rank) {
        const auto era = static_cast<uint32_t>(hw::loadFlag(ownWords(common_.control.eras) + rank));
        if (hw::peek(activeWord(rank)) != 0) ahead = greater(ahead, static_cast<int32_t>(era - clock.era));
      });
      const uint32_t era = clock.era + warpMax(ahead);
      // Eras start far apart, so that no flag of an earlier one is taken for a new one.
      if (era != clock.era) clock = {era * 0x9E3779B1, era};
    }
    hw::syncWarp();
    if (!leadsWarp()) return;
    clock.call += common_.sends ? 1 : 0;
    LANEWAY_ROLLED
    for (int lane = hw::block(); lane < common_.control.lanes; lane += NBLOCKS)
      clocks[lane] = hw::bitCast<uint64_t>(clock);
    if (hw::block() == 0) hw::exchange(&peers_.state->call, clock.call);
    shared().call = clock.call;
    shared().salt = salt;
    shared().signature = (common_.signature + salt) << common_.batchBits;
    shared().failedAtEntry = !healthy;
    shared().failed = shared().pulsedAt = 0;
    shared().nextJobs[0] = shared().nextJobs[1] = kWarps;
  }

  // Only an unsound row map spoils a call while the group is healthy.
  void syncAndReport() const {
    hw::syncBlock();
    if (threadInBlock() == 0 && failed()) fail(IncidentKind::kUnprepared, -1, 0, -1);
  }

  bool finishesLast() const {
    if (threadInBlock() == 0) {
      RankState& state = *peers_.state;
      const bool last = isLastOf(NBLOCKS, &state.finishedLanes[0]);
      if (last) state.outboxTaken = state.outboxSent = 0;
      // A rank that failed while it sent has left rows out.
      shared().last = last && !hasFailed(peers_);
    }
    hw::syncBlock();
    return shared().last;
  }

  // Passes the flag of a sender on this rail on to this lane of each teammate. It does so inside the poll, since a
  // thread that has left its loop still waits for the rest of its warp.
  void relay(int sender) const {
    WaitMeter meter(peers_, sender, hw::block());
    const bool came = awaitWhileAlive(sender, [&] {
      const uint64_t value = flagFrom(sender, hw::block());
      if (!meter(value >> 32 == call())) return false;
      LANEWAY_ROLLED
      for (int place = 0; place < spec::kTeamSize; ++place)
        hw::postFlag(flag(rankAt(peers_, seatAt(ownTeam(peers_), place)), sender, hw::block()), value);
      return true;
    });
    if (!came) fail(IncidentKind::kTimeout, sender);
  }

  // A sender's flag may be held up by its relay.
  int suspectFor(int sender) const {
    if (near(sender) || linked(sender)) return sender;
    const int relay = rankAt(peers_, relayOf(peers_, seatOf(peers_, sender)));
    return flagFrom(relay, hw::block()) >> 32 == call() ? sender : relay;
  }

  void awaitFlag(int sender, int lane, bool greetingSuffices = false) const {
    uint64_t value = 0;
    WaitMeter meter(peers_, sender, lane);
    const bool came = awaitWhileAlive(sender, [&] {
      value = flagFrom(sender, lane);
      return meter(value >> 32 == call() && (greetingSuffices || value != flagOf(kGreeting)),
                   [&] { return suspectFor(sender) != sender; }) ||
             (spec::kMasks && (hw::peek(&shared().late[sender]) != 0 ||
                               forsakes(noticeFrom(peers_, seatOf(peers_, sender)), sender, call())));
    });
    if (came && (value & ~uint64_t{batchMask()}) == flagValue(call(), shared().signature)) {
      if (lane == hw::block()) shared().batches[sender] = batchIn(value);
    } else if (spec::kMasks && !hasFailed(peers_)) {
      hw::setBits(&shared().late[sender], 1);
    } else {
      fail(came ? IncidentKind::kMismatch : IncidentKind::kTimeout, came ? sender : suspectFor(sender));
    }
  }

  // A rank that died in the last call may have signalled this rank but not the sender, which is then late through no
  // fault of its own. So a waiting rank sends pulses, and the deadline moves while they come from the call before.
  template <class Ready>
  bool awaitWhileAlive(int sender, Ready ready) const {
    constexpr int kPulsesPerTimeout = 4;
    uint64_t lastPulse = 0;
    LANEWAY_ROLLED
    for (int quiet = 0; quiet < kPulsesPerTimeout; ++quiet) {
      if (pollFor(peers_, peers_.timeoutNs / kPulsesPerTimeout, ready)) return true;
      if (hasFailed(peers_)) return false;
      const uint64_t pulse = exchangePulses(sender);
      if (pulse != lastPulse && pulse >> 32 == call() - 1) quiet = -1;
      lastPulse = pulse;
    }
    return false;
  }

  // Few pulses cross the network, since a dead peer's queue must not fill up.
  uint64_t exchangePulses(int sender) const {
    const uint64_t now = hw::nanoseconds();
    const uint64_t own = flagValue(call(), static_cast<uint32_t>(now >> 10));
    const auto beat = static_cast<uint32_t>(now / (peers_.timeoutNs / 8 + 1));
    const bool far = kAcrossTeams && hw::block() == 0 && hw::exchange(&shared().pulsedAt, beat) != beat;
    LANEWAY_ROLLED
    for (int rank = 0; rank < spec::kRanks; ++rank) {
      if (active(rank) && (far || near(rank)))
        postWord(peers_, rank, common_.control.pulses + sizeof(uint64_t) * peers_.rank, own);
    }
    return hw::loadFlag(ownWords(common_.control.pulses) + sender);
  }

  // The first block to get here decides for all whether the sender counts in this call. It says so only if it has seen
  // all of the sender's flags, so the data of every lane is there.
  void settle(int sender) const {
    uint64_t* word = ownWords(common_.control.verdicts) + sender;
    const bool late = !active(sender) || shared().late[sender] != 0;
    uint64_t verdict = hw::loadFlag(word);
    if (verdict >> 32 != call()) {
      const uint64_t own = flagValue(call(), late ? 0 : 1);
      const uint64_t before = hw::compareExchange(word, verdict, own);
      if (before == verdict && late && active(sender)) maskRank(peers_, operation_, sender, call());
      verdict = before == verdict ? own : before;
    }
    if (verdict % 2 == 0) {
      shared().batches[sender] = -1;
    } else if (late) {
      shared().batches[sender] = batchIn(flagFrom(sender, hw::block()));
    }
  }

  const Common& common_;
  const Peers& peers_;
  Operation operation_;
};

}  // namespace laneway::ll
