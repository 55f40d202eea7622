// Where the ranks sit.
//
// Rows, experts and masks go by a rank's number in the caller's communicator. Its seat is its number in the one that
// the library uses, where teams are runs of seats. Its place is its position in its team, and the ranks with one place
// are a rail. What a rank sends to another team goes to its relay there, which is the rank on its rail.
#pragma once

#include "jit_templates/group/lane.cuh"

namespace laneway {

constexpr int kTeams = spec::kRanks / spec::kTeamSize;
constexpr bool kAcrossTeams = kTeams > 1;

inline int seatOf(const Peers& peers, int rank) { return kAcrossTeams ? peers.state->seats[rank] : rank; }
inline int rankAt(const Peers& peers, int seat) { return kAcrossTeams ? peers.state->ranks[seat] : seat; }
constexpr int teamOf(int seat) { return kAcrossTeams ? seat / spec::kTeamSize : 0; }
constexpr int placeOf(int seat) { return kAcrossTeams ? seat % spec::kTeamSize : seat; }
constexpr int seatAt(int team, int place) { return kAcrossTeams ? team * spec::kTeamSize + place : place; }

inline int ownSeat(const Peers& peers) { return kAcrossTeams ? peers.seat : peers.rank; }
inline int ownTeam(const Peers& peers) { return teamOf(ownSeat(peers)); }
inline int ownPlace(const Peers& peers) { return placeOf(ownSeat(peers)); }
inline bool isTeammate(const Peers& peers, int seat) { return teamOf(seat) == ownTeam(peers); }
// The seat on this rank's rail in a team.
inline int railSeat(const Peers& peers, int team) { return seatAt(team, ownPlace(peers)); }
// The teammate through which a seat reaches this team. A teammate is its own relay.
inline int relayOf(const Peers& peers, int seat) { return seatAt(ownTeam(peers), placeOf(seat)); }
// Whether this rank is the relay of a seat in another team.
inline bool relaysFor(const Peers& peers, int seat) {
  return !isTeammate(peers, seat) && placeOf(seat) == ownPlace(peers);
}
// Whether a seat's flags come through a teammate, which may hold them up.
inline bool isBehindRelay(const Peers& peers, int seat) {
  return !isTeammate(peers, seat) && placeOf(seat) != ownPlace(peers);
}

// Each team counts from the one after it, so that none is hot, and comes last itself.
inline int nthTeam(const Peers& peers, int index) { return (ownTeam(peers) + 1 + index) % kTeams; }

// Deals the other teams over the threads of the warp.
template <class Visit>
void forOtherTeams(const Peers& peers, Visit visit) {
  if constexpr (kAcrossTeams) warpFor(kTeams - 1, [&](int index) { visit(nthTeam(peers, index)); });
}

// The words at an offset in the group's window, on this rank or on a teammate.
template <class Word = uint64_t>
Word* ownWords(const Peers& peers, uint64_t offset) {
  return reinterpret_cast<Word*>(peers.localWindow + offset);
}
inline uint64_t* wordsOn(const Peers& peers, int place, uint64_t offset) {
  return reinterpret_cast<uint64_t*>(hw::peerWindow(peers, place) + offset);
}

}  // namespace laneway
