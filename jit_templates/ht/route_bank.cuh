// Where routing's picks and manifests lie, and the flags that say so. A home leaves them in its own window and puts
// them into those of its relays, so every rank reads them inside its team.
//
// Calls alternate between two banks. A bank is free again two calls later, because every lane signals and awaits
// every lane of every rank in each call.
#pragma once

#include "jit_templates/ht/picks.cuh"
#include "jit_templates/ht/rail.cuh"
#include "jit_templates/ht/wait.cuh"

namespace laneway::ht {

struct RouteState {
  char* windows[spec::kTeamSize];
  int32_t batches[spec::kRanks];
  int32_t sentBefore[spec::kRanks];  // this rank's tokens for each rank in the runs before this lane's
  uint32_t call;
  uint32_t loadsCall;  // counts the calls that exchange loads; see loads.cuh
  uint32_t tableDigest;
  uint32_t failedEarly;  // before the flags were sent
  uint32_t failed;
  uint32_t hasLongBatch;  // some home has more tokens than the row map can hold
};
inline RouteState& routing() { return Lane::state<RouteState>(); }

// In a group with tables, the first word that a rank sends in a call; see loads.cuh.
inline int64_t digestFrom(const RouteCall& call, int seat) {
  return progressIn(routing().call, hw::loadFlag(ownWords(call.peers, call.layout.digests) + seat));
}

inline Rail railTo(const RouteCall& call, int team) { return {call.peers, call.layout.rails, team}; }

// This call's bank.
class Bank {
 public:
  explicit Bank(const RouteCall& call)
      : call_(call), peers_(call.peers), layout_(call.layout), bank_(static_cast<int>(routing().call % 2)) {}

  // What one lane of a home has for a seat. For a home elsewhere the seat must be in this team.
  uint32_t* manifest(int home, int lane, int seat) const {
    if (isTeammate(peers_, home)) return at<uint32_t>(placeOf(home), ownManifests(lane)) + seat * layout_.manifestWords;
    return at<uint32_t>(placeOf(home), relayedManifests(teamOf(home), lane)) + placeOf(seat) * layout_.manifestWords;
  }
  uint64_t* picks(int home) const { return at<uint64_t>(placeOf(home), picksOf(teamOf(home))); }

  // Collective over the lane. Tells every rank that this lane's picks are ready and waits for all of theirs. The flag
  // carries the batch's shape. Returns false if the group has failed.
  bool exchangeFlags() const {
    const uint64_t own = flagValue(routing().call, call_.map.topk * kTopkUnit + call_.announcedTokens);
    Lane::deal(spec::kTeamSize, [&](int place) { hw::postFlag(flag(place, ownSeat(peers_), Lane::number()), own); });
    if constexpr (kAcrossTeams) {
      if (Lane::warp() == kMaxWarps - 1) forOtherTeams(peers_, [&](int team) { sendTo(team, own); });
      Lane::deal(spec::kRanks, [&](int seat) {
        if (!isTeammate(peers_, seat)) relay(teamOf(seat), placeOf(seat));
      });
    }
    Lane::deal(spec::kRanks * Lane::kCount, [&](int index) { awaitFlag(index / Lane::kCount, index % Lane::kCount); });
    Lane::sync();
    if (routing().failed != 0) return false;
    if (Lane::warp() == kMaxWarps - 1) forOtherTeams(peers_, [&](int team) { railTo(call_, team).take(); });
    return true;
  }

  // For one thread. Sends a batch to a team, or sets `failed`.
  template <class ParcelAt>
  static void send(const RouteCall& call, int team, uint32_t* failed, int count, ParcelAt parcelAt) {
    const Rail rail = railTo(call, team);
    if (!await(call.peers, [&] { return rail.hasRoom(); })) return timeOut(call, failed);
    rail.send(count, Sharer::alone(), parcelAt);
  }

  // For one thread whose wait has ended in vain. Sets `failed`.
  static LANEWAY_APART void timeOut(const RouteCall& call, uint32_t* failed = &routing().failed) {
    const Peers& peers = call.peers;
    hw::setBits(failed, 1);
    if (hasFailed(peers)) return;  // saves the search
    const Bank bank(call);
    const int peer = suspect(peers, [&](int home, int lane) {
      if (bank.shapeIn(bank.flag(ownPlace(peers), home, lane)) >= 0) return int64_t{1};
      return spec::kTables && digestFrom(call, home) >= 0 ? 0 : kAbsent;
    });
    failGroup(peers, {IncidentKind::kTimeout, Operation::kRoute, peer, Lane::number(), routing().call});
  }

 private:
  static constexpr uint32_t kTopkUnit = 2 * kMaxTokens;

  template <class Word>
  static Word* at(int place, uint64_t offset) {
    return reinterpret_cast<Word*>(routing().windows[place] + offset);
  }
  uint64_t* flag(int place, int home, int lane) const {
    return at<uint64_t>(place, layout_.flags) + (bank_ * spec::kRanks + home) * Lane::kCount + lane;
  }
  int64_t shapeIn(const uint64_t* word) const { return progressIn(routing().call, hw::loadFlag(word)); }

  // Offsets in a window.
  uint64_t teamsManifestBytes() const { return sizeof(uint32_t) * spec::kTeamSize * layout_.manifestWords; }
  uint64_t ownManifests(int lane) const {
    return layout_.manifests + (bank_ * Lane::kCount + lane) * kTeams * teamsManifestBytes();
  }
  uint64_t relayedManifests(int team, int lane) const {
    return layout_.relayedManifests + relayedIndex(team, lane) * teamsManifestBytes();
  }
  uint64_t relayedFlag(int team) const {
    return layout_.relayedFlags + sizeof(uint64_t) * relayedIndex(team, Lane::number());
  }
  int relayedIndex(int team, int lane) const { return (bank_ * kTeams + team) * Lane::kCount + lane; }
  uint64_t picksOf(int team) const { return layout_.picks + sizeof(Pick) * (team * 2 + bank_) * layout_.picksPerBatch; }

  void sendTo(int team, uint64_t own) const {
    const Run run = Lane::runOf(call_.tokens);
    const uint64_t first = picksOf(ownTeam(peers_)) + sizeof(Pick) * run.first * call_.map.topk;
    const Parcel picks{first, first, static_cast<uint32_t>(sizeof(Pick) * run.tokens * call_.map.topk)};
    const Parcel manifests{relayedManifests(ownTeam(peers_), Lane::number()),
                           ownManifests(Lane::number()) + team * teamsManifestBytes(),
                           static_cast<uint32_t>(teamsManifestBytes())};
    send(call_, team, &routing().failed, 2, [&](int index) { return index == 0 ? picks : manifests; });
    railTo(call_, team).putWord(relayedFlag(ownTeam(peers_)), own);
  }

  // Passes on to one teammate the flag of this rail's home in another team, once its puts have landed.
  void relay(int team, int place) const {
    const Rail rail = railTo(call_, team);
    const uint64_t* word = at<uint64_t>(ownPlace(peers_), relayedFlag(team));
    const int home = railSeat(peers_, team);
    WaitMeter meter(peers_, rankAt(peers_, home), place);
    // Inside the poll, since a thread that has left its loop still waits for the rest of its warp.
    const auto passOn = [&] {
      if (!meter(shapeIn(word) >= 0 && rail.hasLanded())) return false;
      hw::postFlag(flag(place, home, Lane::number()), hw::loadFlag(word));
      return true;
    };
    if (!await(peers_, passOn)) timeOut(call_);
  }

  void awaitFlag(int home, int lane) const {
    const auto shapeFrom = [&](int seat) { return shapeIn(flag(ownPlace(peers_), seat, lane)); };
    // The wait for a home on this rail is counted above.
    const auto excused = [&] {
      return relaysFor(peers_, home) || (isBehindRelay(peers_, home) && shapeFrom(relayOf(peers_, home)) < 0);
    };
    int64_t shape = 0;
    WaitMeter meter(peers_, rankAt(peers_, home), lane);
    if (!await(peers_, [&] { return meter((shape = shapeFrom(home)) >= 0, excused); })) return timeOut(call_);
    if (const int64_t topk = shape / kTopkUnit; topk != call_.map.topk) {
      failGroup(peers_, {IncidentKind::kMismatch, Operation::kRoute, rankAt(peers_, home), lane, routing().call, topk,
                         call_.map.topk});
      hw::setBits(&routing().failed, 1);
    }
    if (lane != 0) return;
    routing().batches[home] = static_cast<int32_t>(shape % kTopkUnit);
    if (shape % kTopkUnit > call_.map.maxTokens) hw::setBits(&routing().hasLongBatch, 1);
  }

  const RouteCall& call_;
  const Peers& peers_;
  const RouteLayout& layout_;
  int bank_;
};

}  // namespace laneway::ht
