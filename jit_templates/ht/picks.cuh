// The first half of routing: a home orders its own tokens, and leaves the result in its window for all ranks to read.
//
// Tokens are counted under keys: each seat has one for each of its slots and, after them, one for itself. Lane b
// takes the b-th run of the batch and says, for each column of each token, how many tokens before it in the run
// share its keys.
//
// For each seat the lane also writes a manifest: the counts under that seat's keys, and then a bitmap of the run's
// tokens that visit it. So a rank reads the picks of only those tokens that come to it.
#pragma once

#include "jit_templates/group/incidents.cuh"
#include "jit_templates/ht/ordinals.cuh"
#include "jit_templates/ht/row_map.cuh"

namespace laneway::ht {

// One column of one token.
struct Pick {
  uint64_t key : 15;                      // of its slot, or kNoKey
  uint64_t term : 8;                      // its position among the terms that the token gets from that team
  uint64_t leads : 1;                     // no earlier column names that rank
  uint64_t several : 1;                   // the token names other experts on that rank
  uint64_t repeats : 1;                   // an earlier column names the same expert; `earlierOfExpert` is that column
  uint64_t earlierOfExpert : kTokenBits;  // tokens before this one in the run that name the expert
  uint64_t earlierOfRank : kTokenBits;    // and that visit the rank
  uint64_t lastTerm : 1;                  // it is the last of those; in one team, only with a term for each column
  uint64_t unused : 1;
};
constexpr int kNoKey = 0x7FFF;
static_assert(sizeof(Pick) == sizeof(uint64_t) && kMaxSlots + kMaxRanks < kNoKey);

inline int keysPerRank(const RowMap& map) { return map.localExperts + 1; }
inline int keysPerTeam(const RowMap& map) { return spec::kTeamSize * keysPerRank(map); }
inline int keyCount(const RowMap& map) { return spec::kRanks * keysPerRank(map); }

// Collective over the lane. Starts the loads of its first ids, which would otherwise follow those of the call's start.
inline void prefetchIds(const RouteCall& call) {
  const Run run = Lane::runOf(call.tokens);
  if (Lane::thread() < run.tokens * call.map.topk)
    hw::prefetchLine(call.ids.address(run.first * call.map.topk + Lane::thread()));
}

// Under a table, the batch's ids as slots; see quotas.cuh.
inline bool hasTable(const RouteCall& call) { return spec::kTables && call.table.experts != nullptr; }
inline int32_t* placedIds(const RouteCall& call) { return ownWords<int32_t>(call.peers, call.layout.slots); }

class RunOrder {
 public:
  // `memory` is as for `Ordinals`. An id beyond the experts sets `failed`.
  RunOrder(const RouteCall& call, uint32_t callNumber, uint32_t* memory, uint32_t* failed)
      : call_(call),
        callNumber_(callNumber),
        placement_(call.placement),
        ordinals_(call, keyCount(call.map), memory),
        failed_(failed) {}

  // Collective over the lane. Writes the run's picks into `picks`, which holds the whole batch, and its manifest for
  // each seat.
  void write(uint64_t* picks, uint32_t* manifests) const {
    const Run run = Lane::runOf(call_.tokens);
    ordinals_.count(
        run, [&](int token, int index) { mark(token, index); },
        [&](Run round) {
          describe(round, picks, manifests + keysPerRank(call_.map) + (round.first - run.first) / kBitsPerWord);
        });
    Lane::deal(keyCount(call_.map), [&](int key) {
      const int seat = call_.byKeysPerRank.divide(key);
      manifests[seat * call_.layout.manifestWords + key - seat * keysPerRank(call_.map)] = ordinals_.total(key);
    });
    Lane::sync();
  }

 private:
  // `visitors` is the round's first word in the bitmap of the first manifest.
  void describe(Run round, uint64_t* picks, uint32_t* visitors) const {
    const int topk = call_.map.topk;
    Lane::deal(round.tokens * topk, [&](int index) {
      const int token = call_.byTopk.divide(index);
      picks[round.first * topk + index] = hw::bitCast<uint64_t>(pick(round.first, token, index - token * topk));
    });
    Lane::deal(round.tokens, [&](int token) {
      const int team = ownTeam(call_.peers);
      termsWord(call_.map, team, round.first + token) = static_cast<uint16_t>(visits(team, spec::kTeamSize, token));
      if constexpr (kAcrossTeams) listTrips(round.first, token);
    });
    Lane::deal(spec::kRanks * divideUp(round.tokens, kBitsPerWord), [&](int index) {
      const int seat = index % spec::kRanks;
      const int word = index / spec::kRanks;
      visitors[seat * call_.layout.manifestWords + word] = ordinals_.word(rankKey(seat), word);
    });
  }

  int slotAt(int index) const {
    return hasTable(call_) ? placedIds(call_)[index] : placement_.slotOf(call_.ids[index]);
  }
  int rankKey(int seat) const { return seat * keysPerRank(call_.map) + call_.map.localExperts; }
  int slotKey(int slot, int rank, int seat) const {
    return seat * keysPerRank(call_.map) + placement_.numberOn(rank, slot);
  }

  void mark(int token, int index) const {
    if (const int slot = slotAt(index); slot >= 0) {
      const int rank = placement_.rankOf(slot);
      const int seat = seatOf(call_.peers, rank);
      ordinals_.mark(slotKey(slot, rank, seat), token);
      ordinals_.mark(rankKey(seat), token);
    } else if (const int64_t id = call_.ids[index]; id >= placement_.experts) {
      hw::setBits(failed_, 1);
      failGroup(call_.peers,
                {IncidentKind::kBadExpert, Operation::kRoute, -1, Lane::number(), callNumber_, id, placement_.experts});
    }
  }

  // How many of a team's first `places` ranks the token visits.
  int visits(int team, int places, int token) const {
    int visited = 0;
    for (int place = 0; place < places; ++place)
      visited += ordinals_.isMarked(rankKey(seatAt(team, place)), token) ? 1 : 0;
    return visited;
  }

  void listTrips(int firstToken, int token) const {
    uint16_t* words = call_.map.trips + (firstToken + token) * (1 + call_.map.mostTrips);
    uint16_t trips = 0;
    LANEWAY_ROLLED
    for (int team = 0; team < kTeams; ++team) {
      if (team != ownTeam(call_.peers) && visits(team, spec::kTeamSize, token) != 0)
        words[++trips] = static_cast<uint16_t>(team);
    }
    words[0] = trips;
  }

  Pick pick(int firstToken, int token, int column) const {
    const int topk = call_.map.topk;
    const int firstId = (firstToken + token) * topk;
    const int slot = slotAt(firstId + column);
    Pick result{};
    result.key = kNoKey;
    if (slot < 0) return result;
    const int rank = placement_.rankOf(slot);
    const int seat = seatOf(call_.peers, rank);
    const int key = slotKey(slot, rank, seat);
    int firstOfExpert = column;
    int firstOfRank = column;
    bool several = false;
    int earlierOfTeam = 0;
    int lastOfTeam = column;
    for (int other = 0; other < topk; ++other) {
      const int otherSlot = slotAt(firstId + other);
      if (spec::kInvariant && otherSlot >= 0 &&
          teamOf(seatOf(call_.peers, placement_.rankOf(otherSlot))) == teamOf(seat)) {
        earlierOfTeam += other < column ? 1 : 0;
        lastOfTeam = other;
      }
      if (!placement_.isOn(rank, otherSlot)) continue;
      firstOfRank = lesser(firstOfRank, other);
      if (otherSlot == slot) firstOfExpert = lesser(firstOfExpert, other);
      several = several || otherSlot != slot;
    }
    result.key = key;
    if (hasTermPerColumn(call_.map)) {
      result.term = earlierOfTeam;
      result.lastTerm = lastOfTeam == column;
    } else {
      const int term = visits(teamOf(seat), placeOf(seat), token);
      result.term = term;
      result.lastTerm =
          kAcrossTeams && firstOfRank == column && visits(teamOf(seat), spec::kTeamSize, token) == term + 1;
    }
    result.leads = firstOfRank == column;
    result.several = several;
    result.repeats = firstOfExpert != column;
    result.earlierOfExpert = firstOfExpert != column ? firstOfExpert : ordinals_.earlierUnder(key, token);
    result.earlierOfRank = ordinals_.earlierUnder(rankKey(seat), token);
    return result;
  }

  const RouteCall& call_;
  uint32_t callNumber_;
  const Placement& placement_;
  Ordinals ordinals_;
  uint32_t* failed_;
};

}  // namespace laneway::ht
