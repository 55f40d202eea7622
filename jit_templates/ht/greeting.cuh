// The start of a dispatch or combine: each lane tells the same lane of every rank which call it is in, and what it
// offers.
//
// If all ranks offer to dispatch by experts, they do. If all offer the same window the call is direct: the peers write
// and read that tensor where it lies. Every rank hears every offer, so all decide alike. Greetings have two banks,
// since no rank ends a call before all have begun it. Those from another team come to the relay, which passes them on.
// A call across teams is never direct.
#pragma once

#include "jit_templates/group/channel.cuh"
#include "jit_templates/ht/pipe.cuh"
#include "jit_templates/hw/lsa.cuh"

namespace laneway::ht {

// Collective over a warp. With `publishes`, whoever hears the greeting also sees what the lane has written.
inline LANEWAY_APART void greet(const PipeCall& call, bool publishes) {
  const bool offers = call.window != nullptr;
  const uint64_t flag = flagValue(
      pipe().call, pipe().signature + (offers ? kOffersWindow : 0) + (call.offersByExperts ? kOffersByExperts : 0));
  const int self = ownSeat(call.peers);
  forOtherTeams(call.peers, [&](int team) {
    Channel(call.peers, railSeat(call.peers, team)).putWord(greetingAt(call, Lane::number(), self), flag);
  });
  paceFlag();
  warpFor(spec::kTeamSize, [&](int place) {
    Greeting* greeting = greetingIn(pipe().windows[place], call, self);
    if (offers) {
      const int32_t first = call.offersByExperts ? 0 : lesser(greater(call.map.firstRows[place], 0), call.rows);
      hw::storePeer(&greeting->windowKey, hw::windowKey(call.peers, call.window));
      hw::storePeer(&greeting->offset, call.windowOffset + static_cast<uint64_t>(first) * call.tiling.rowBytes);
      hw::storePeer(&greeting->rows, int64_t{call.offersByExperts ? call.tokens : call.rows - first});
    }
    offers || publishes ? hw::postFlag(&greeting->flag, flag) : hw::postCredit(&greeting->flag, flag);
  });
}

// What the flag of a seat's greeting says, or a negative number if it has not come.
inline int64_t greetingFrom(const PipeCall& call, int seat) {
  return progressIn(pipe().call, hw::loadFlag(&greetingIn(call.peers.localWindow, call, seat)->flag));
}

// Passes on the greeting of the rank on this rail in a team, and returns false if it has not come.
inline bool relayGreeting(const PipeCall& call, int team, uint64_t startNs) {
  if (pipe().channels[team].greeted) return true;
  const int sender = railSeat(call.peers, team);
  const int64_t words = greetingFrom(call, sender);
  if (words < 0) return false;
  LANEWAY_ROLLED
  for (int place = 0; place < spec::kTeamSize; ++place) {
    if (place == ownPlace(call.peers)) continue;
    hw::postCredit(&greetingIn(pipe().windows[place], call, sender)->flag, flagValue(pipe().call, 0) + words);
  }
  if (Lane::number() == 0)
    hw::tally(&call.peers.state->waitedNs[rankAt(call.peers, sender)], hw::nanoseconds() - startNs);
  pipe().channels[team].greeted = true;
  return true;
}

// Collective over a warp. No team waits behind a late one. If a greeting does not come, the group has failed.
inline void relayGreetings(const PipeCall& call) {
  const uint64_t start = hw::nanoseconds();
  awaitPeers(call, [&] {
    bool all = true;
    forOtherTeams(call.peers, [&](int team) { all = relayGreeting(call, team, start) && all; });
    return all;
  });
  hw::syncWarp();
}

// Collective over a warp. Returns false if the group has failed. A lane that is a `writer` has begun to be one; see
// writers.cuh.
inline LANEWAY_APART bool hearGreetings(const PipeCall& call, bool writer) {
  if constexpr (kAcrossTeams) relayGreetings(call);
  bool heard = true;
  bool direct = !kAcrossTeams && call.window != nullptr;
  bool byExperts = call.offersByExperts;
  warpFor(spec::kRanks, [&](int index) {
    // Teammates come first, since one without a routing relays nothing.
    const int seat = kAcrossTeams ? (seatAt(ownTeam(call.peers), 0) + index) % spec::kRanks : index;
    const Greeting* greeting = greetingIn(call.peers.localWindow, call, seat);
    int64_t words = 0;
    WaitMeter meter(call.peers, rankAt(call.peers, seat), Lane::number());
    const auto relayIsLate = [&] {
      return isBehindRelay(call.peers, seat) && greetingFrom(call, relayOf(call.peers, seat)) < 0;
    };
    heard = heard && awaitPeers(call, [&] { return meter((words = greetingFrom(call, seat)) >= 0, relayIsLate); });
    if (heard && words >> kOfferBits != pipe().signature >> kOfferBits) {
      failCall(call, IncidentKind::kMismatch, rankAt(call.peers, seat));
      heard = false;
    }
    byExperts = byExperts && (words & kOffersByExperts) != 0;
    direct = direct && heard && (words & kOffersWindow) != 0 &&
             hw::loadPeer(&greeting->windowKey) == hw::windowKey(call.peers, call.window);
    if (!direct) return;
    pipe().offers[seat] = {hw::windowOn(call.window, seat) + hw::loadPeer(&greeting->offset),
                           hw::loadPeer(&greeting->rows)};
  });
  direct = warpAll(direct);
  byExperts = warpAll(byExperts);
  if (!warpAll(heard) || (direct && writer && !peersPersist(call.peers))) return false;
  if (leadsWarp()) {
    if (direct) pipe().direct = true;
    if (byExperts) pipe().byExperts = true;
    hw::announce(&pipe().greeted, 1);
  }
  // Whatever any thread of this warp announces from here on also publishes `direct`.
  hw::syncWarp();
  return true;
}

// Collective over a warp. Returns false if the group has failed.
inline bool awaitGreetings(const PipeCall& call) { return warpAll(awaitWord(call, &pipe().greeted, 1)); }

inline int placeVisited(Visit visit) { return static_cast<int>(visit.rank % spec::kTeamSize); }

// In a direct call, the row that one of this rank's tokens has on a rank, or null if it was dropped there.
inline char* offeredRow(const Tiling& tiling, Visit visit) {
  const Offer& offer = pipe().offers[placeVisited(visit)];
  return visit.earlier < offer.rows ? offer.first + uint64_t{visit.earlier} * tiling.rowBytes : nullptr;
}

}  // namespace laneway::ht
