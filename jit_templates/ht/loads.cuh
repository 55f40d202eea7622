// What ranks with tables tell each other before they route: a digest of the table, and for quotas each expert's load.
//
// Every word carries the number of its call, so none needs a fence or a flag. One bank is enough, since a rank reads
// these before it sends routing's flags, and no rank starts its next routing before it has had those.
//
// A wait that fails sets `failedEarly`, and the steps after it go on without sending anything.
#pragma once

#include "jit_templates/ht/route_bank.cuh"

namespace laneway::ht {

inline bool hasFailedEarly() { return hw::peek(&routing().failedEarly) != 0; }

// Collective over the lane.
inline void announceTable(const RouteCall& call, uint32_t digest) {
  if (Lane::number() != 0) return;
  if (Lane::thread() == 0) routing().tableDigest = digest;
  const uint64_t offset = call.layout.digests + sizeof(uint64_t) * ownSeat(call.peers);
  Lane::deal(spec::kRanks, [&](int seat) {
    if (isTeammate(call.peers, seat) || relaysFor(call.peers, seat))
      postWord(call.peers, seat, offset, flagValue(routing().call, digest));
  });
}

// Collective over the lane, once it has synchronized after `announceTable`. Only the first lane looks, since no rank
// can end a routing without it.
inline void compareTables(const RouteCall& call) {
  if (Lane::number() != 0) return;
  const Peers& peers = call.peers;
  // Inside the poll, since a thread that has left its loop still waits for the rest of its warp.
  const auto passOn = [&](int seat, int64_t digest) {
    LANEWAY_ROLLED
    for (int place = 0; relaysFor(peers, seat) && place < spec::kTeamSize; ++place) {
      if (place != ownPlace(peers))
        hw::postCredit(wordsOn(peers, place, call.layout.digests) + seat, flagValue(routing().call, 0) + digest);
    }
  };
  const auto hear = [&](int seat) {
    int64_t digest = 0;
    WaitMeter meter(peers, rankAt(peers, seat), 0);
    const auto relayIsLate = [&] { return isBehindRelay(peers, seat) && digestFrom(call, relayOf(peers, seat)) < 0; };
    const auto came = [&] {
      digest = digestFrom(call, seat);
      if (!meter(digest >= 0, relayIsLate)) return false;
      passOn(seat, digest);
      return true;
    };
    if (!await(peers, came)) return Bank::timeOut(call, &routing().failedEarly);
    if (digest == routing().tableDigest) return;
    hw::setBits(&routing().failedEarly, 1);
    failGroup(peers, {IncidentKind::kBadTable, Operation::kRoute, rankAt(peers, seat), 0, routing().call});
  };
  // The rail goes first, since the teammates wait for it.
  Lane::deal(spec::kRanks,
             [&](int index) { hear(seatAt(index % kTeams, (ownPlace(peers) + index / kTeams) % spec::kTeamSize)); });
  Lane::sync();
}

// For one thread. Gives the count in a word of this rank's window once it has come, or 0 if the call has failed.
inline LANEWAY_APART int32_t awaitLoad(const RouteCall& call, const uint64_t* word) {
  int64_t count = 0;
  if (hasFailedEarly()) return 0;
  if (await(call.peers, [&] { return (count = progressIn(routing().loadsCall, hw::loadFlag(word))) >= 0; }))
    return static_cast<int32_t>(count);
  Bank::timeOut(call, &routing().failedEarly);
  return 0;
}

// Adds up how many tokens name each expert, in three hops. Each lane is the clerk of a run of the experts: it adds
// their counts over this rank's lanes, sends those sums to every rank, and adds what has come for all of its lanes.
// So a lane reads a few words for each expert, however many ranks there are. All calls are collective over the lane.
class Loads {
 public:
  // `totals` and `earlier` are shared memory, with a word for each expert.
  Loads(const RouteCall& call, int32_t* totals, int32_t* earlier)
      : call_(call),
        peers_(call.peers),
        experts_(call.placement.experts),
        own_(Lane::runOf(experts_)),
        totals_(totals),
        earlier_(earlier) {}

  // The lane must synchronize before the next step.
  void begin() const {
    if (Lane::thread() == 0) routing().loadsCall = ++ownWords<uint32_t>(peers_, call_.layout.loadCalls)[Lane::number()];
    Lane::deal(experts_, [&](int expert) { totals_[expert] = earlier_[expert] = 0; });
  }

  // `countOf(expert)` gives the run's. Leaves each expert's total, and if it `isSplit` the number of its tokens before
  // the run, in the order of ranks.
  template <class CountOf, class IsSplit>
  void exchange(CountOf countOf, IsSplit isSplit) const {
    Lane::deal(experts_, [&](int expert) { post(runLoad(Lane::number(), expert), countOf(expert)); });
    Lane::deal(own_.tokens * Lane::kCount, [&](int index) {
      const int expert = own_.first + index / Lane::kCount;
      hw::add(&totals_[expert], take(runLoad(index % Lane::kCount, expert)));
    });
    Lane::sync();
    sendSums();
    compareTables(call_);
    if constexpr (kAcrossTeams) relaySums();
    addHomes();
    Lane::deal(experts_ * Lane::kCount, [&](int index) {
      const int expert = index / Lane::kCount;
      const int lane = index % Lane::kCount;
      if (lane > Lane::number() || !isSplit(expert)) return;
      hw::add(&earlier_[expert], take(lane < Lane::number() ? runLoad(lane, expert) : groupLoads(expert) + 1));
    });
    Lane::dealFromLast(experts_, [&](int expert) { totals_[expert] = take(groupLoads(expert)); });
    Lane::sync();
  }

 private:
  uint64_t* runLoad(int lane, int expert) const {
    return ownWords(peers_, call_.layout.runLoads) + lane * experts_ + expert;
  }
  uint64_t homeLoadAt(int home, int expert) const {
    return call_.layout.homeLoads + sizeof(uint64_t) * (home * experts_ + expert);
  }
  static uint64_t* wordOn(int place, uint64_t offset) {
    return reinterpret_cast<uint64_t*>(routing().windows[place] + offset);
  }
  // The total, and the part of it from the ranks before this one.
  uint64_t* groupLoads(int expert) const { return ownWords(peers_, call_.layout.groupLoads) + 2 * expert; }

  static void post(uint64_t* word, uint32_t count) {
    if (!hasFailedEarly()) hw::postCredit(word, flagValue(routing().loadsCall, count));
  }
  int32_t take(const uint64_t* word) const { return awaitLoad(call_, word); }

  // Calls `visit(place, expert)` for each teammate and each of this clerk's experts.
  template <class Visit>
  void dealCopies(Visit visit) const {
    Lane::deal(own_.tokens * spec::kTeamSize,
               [&](int index) { visit(index % spec::kTeamSize, own_.first + index / spec::kTeamSize); });
  }

  void sendSums() const {
    const int self = ownSeat(peers_);
    dealCopies([&](int place, int expert) { post(wordOn(place, homeLoadAt(self, expert)), totals_[expert]); });
    Lane::sync();
    Lane::deal(own_.tokens, [&](int index) { totals_[own_.first + index] = 0; });
    if (kAcrossTeams && Lane::warp() == kMaxWarps - 1 && !hasFailedEarly()) {
      const uint64_t first = homeLoadAt(self, own_.first);
      const Parcel sums{first, first, static_cast<uint32_t>(sizeof(uint64_t) * own_.tokens)};
      forOtherTeams(peers_, [&](int team) {
        Bank::send(call_, team, &routing().failedEarly, 1, [&](int /*index*/) { return sums; });
      });
    }
    Lane::sync();
  }

  // A put may land in pieces of any size, so only its signal says that its words are whole.
  void relaySums() const {
    Lane::deal(kTeams - 1, [&](int index) {
      const Rail rail = railTo(call_, nthTeam(peers_, index));
      await(peers_, [&] { return rail.hasLanded(); }) ? rail.take() : Bank::timeOut(call_, &routing().failedEarly);
    });
    Lane::sync();
    LANEWAY_ROLLED
    for (int index = 0; index < kTeams - 1 && !hasFailedEarly(); ++index) {
      dealCopies([&](int place, int expert) {
        const uint64_t offset = homeLoadAt(railSeat(peers_, nthTeam(peers_, index)), expert);
        if (place != ownPlace(peers_)) hw::postCredit(wordOn(place, offset), hw::loadPeer(ownWords(peers_, offset)));
      });
    }
  }

  void addHomes() const {
    Lane::deal(own_.tokens * spec::kRanks, [&](int index) {
      const int expert = own_.first + index / spec::kRanks;
      const int home = index % spec::kRanks;
      const int32_t count = take(ownWords(peers_, homeLoadAt(home, expert)));
      hw::add(&totals_[expert], count);
      if (rankAt(peers_, home) < peers_.rank) hw::add(&earlier_[expert], count);
    });
    Lane::sync();
    Lane::deal(own_.tokens, [&](int index) {
      const int expert = own_.first + index;
      post(groupLoads(expert), totals_[expert]);
      post(groupLoads(expert) + 1, earlier_[expert]);
      earlier_[expert] = 0;
    });
    Lane::sync();
  }

  const RouteCall& call_;
  const Peers& peers_;
  int experts_;
  Run own_;  // of the experts
  int32_t* totals_;
  int32_t* earlier_;
};

}  // namespace laneway::ht
