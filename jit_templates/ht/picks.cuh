// The first half of routing: a home orders its own tokens, and leaves the result in its window for all ranks to read.
//
// Tokens are counted under keys: each seat has one for each of its experts and, after them, one for itself. Lane b
// takes the b-th run of the batch and says, for each column of each token, how many tokens before it in the run
// share its keys.
//
// For each seat the lane also writes a manifest: the counts under that seat's keys, and then a bitmap of the run's
// tokens that visit it. So a rank reads the picks of only those tokens that come to it.
#pragma once

#include "jit_templates/group/incidents.cuh"
#include "jit_templates/ht/row_map.cuh"

namespace laneway::ht {

// One column of one token.
struct Pick {
  uint64_t key : 15;     // of its expert, or kNoKey
  uint64_t term : 8;     // the position of the expert's rank among those of its team that the token visits
  uint64_t leads : 1;    // no earlier column names that rank
  uint64_t several : 1;  // the token names other experts on that rank
  uint64_t repeats : 1;  // an earlier column names the same expert; `earlierOfExpert` is that column
  uint64_t earlierOfExpert : kTokenBits;  // tokens before this one in the run that name the expert
  uint64_t earlierOfRank : kTokenBits;    // and that visit the rank
  uint64_t lastTerm : 1;                  // across teams: the token visits no later rank of that team
  uint64_t unused : 1;
};
constexpr int kNoKey = 0x7FFF;
static_assert(sizeof(Pick) == sizeof(uint64_t) && kMaxExperts + kMaxRanks < kNoKey);

inline int keysPerRank(const RowMap& map) { return map.localExperts + 1; }
inline int keysPerTeam(const RowMap& map) { return spec::kTeamSize * keysPerRank(map); }
inline int keyCount(const RowMap& map) { return spec::kRanks * keysPerRank(map); }

// Collective over the lane. Starts the loads of its first ids, which would otherwise follow those of the call's start.
inline void prefetchIds(const RouteCall& call) {
  const Run run = Lane::runOf(call.tokens);
  if (Lane::thread() < run.tokens * call.map.topk)
    hw::prefetchLine(call.ids.address(run.first * call.map.topk + Lane::thread()));
}

// Orders a run in rounds. A bitmap for each key has a bit for each token of the round, so a token's place under a key
// is a count of bits, whatever order the threads run in. All public calls are collective over the lane.
class RunOrder {
 public:
  // `memory` is shared memory for (1 + bitmapWords) words a key. An id beyond the experts sets `failed`.
  RunOrder(const RouteCall& call, uint32_t callNumber, uint32_t* memory, uint32_t* failed)
      : call_(call),
        callNumber_(callNumber),
        placement_(call.placement),
        keys_(keyCount(call.map)),
        counts_(memory),
        bitmaps_(memory + keys_),
        failed_(failed) {}

  // Writes the run's picks into `picks`, which holds the whole batch, and its manifest for each seat.
  void write(uint64_t* picks, uint32_t* manifests) const {
    const Run run = Lane::runOf(call_.tokens);
    const int roundTokens = call_.bitmapWords * kBitsPerWord;
    Lane::deal(keys_, [&](int key) { counts_[key] = 0; });
    LANEWAY_ROLLED
    for (int done = 0; done < run.tokens; done += roundTokens) {
      order({run.first + done, lesser(roundTokens, run.tokens - done)}, picks,
            manifests + keysPerRank(call_.map) + done / kBitsPerWord);
    }
    Lane::deal(keys_, [&](int key) {
      const int seat = call_.byKeysPerRank.divide(key);
      manifests[seat * call_.layout.manifestWords + key - seat * keysPerRank(call_.map)] = counts_[key];
    });
    Lane::sync();
  }

 private:
  // `visitors` is the round's first word in the bitmap of the first manifest.
  void order(Run round, uint64_t* picks, uint32_t* visitors) const {
    const int topk = call_.map.topk;
    const int words = divideUp(round.tokens, kBitsPerWord);
    Lane::deal(keys_, [&](int key) {
      LANEWAY_ROLLED
      for (int word = 0; word < words; ++word) bitmaps_[word * keys_ + key] = 0;
    });
    Lane::sync();
    Lane::deal(round.tokens * topk,
               [&](int index) { mark(call_.byTopk.divide(index), call_.ids[round.first * topk + index]); });
    Lane::sync();
    Lane::deal(round.tokens * topk, [&](int index) {
      const int token = call_.byTopk.divide(index);
      picks[round.first * topk + index] = hw::bitCast<uint64_t>(pick(round.first, token, index - token * topk));
    });
    Lane::deal(round.tokens, [&](int token) {
      const int team = ownTeam(call_.peers);
      termsWord(call_.map, team, round.first + token) = static_cast<uint16_t>(visits(team, spec::kTeamSize, token));
      if constexpr (kAcrossTeams) listTrips(round.first, token);
    });
    Lane::deal(spec::kRanks * words, [&](int index) {
      const int seat = index % spec::kRanks;
      const int word = index / spec::kRanks;
      visitors[seat * call_.layout.manifestWords + word] = bitmaps_[word * keys_ + rankKey(seat)];
    });
    Lane::sync();
    Lane::deal(keys_, [&](int key) {
      LANEWAY_ROLLED
      for (int word = 0; word < words; ++word) counts_[key] += hw::countBits(bitmaps_[word * keys_ + key]);
    });
  }

  int rankKey(int seat) const { return seat * keysPerRank(call_.map) + call_.map.localExperts; }
  int expertKey(int expert, int rank, int seat) const {
    return seat * keysPerRank(call_.map) + placement_.numberOn(rank, expert);
  }
  uint32_t& wordOf(int key, int token) const { return bitmaps_[token / kBitsPerWord * keys_ + key]; }
  static uint32_t bitOf(int token) { return 1U << token % kBitsPerWord; }

  void mark(int token, int64_t id) const {
    if (id >= placement_.experts) {
      hw::setBits(failed_, 1);
      failGroup(call_.peers,
                {IncidentKind::kBadExpert, Operation::kRoute, -1, Lane::number(), callNumber_, id, placement_.experts});
    } else if (id >= 0) {
      const int rank = placement_.rankOf(static_cast<int>(id));
      const int seat = seatOf(call_.peers, rank);
      hw::setBits(&wordOf(expertKey(static_cast<int>(id), rank, seat), token), bitOf(token));
      hw::setBits(&wordOf(rankKey(seat), token), bitOf(token));
    }
  }

  uint32_t earlierUnder(int key, int token) const {
    uint32_t place = counts_[key] + hw::countBits(wordOf(key, token) & (bitOf(token) - 1));
    LANEWAY_ROLLED
    for (int word = 0; word < token / kBitsPerWord; ++word) place += hw::countBits(bitmaps_[word * keys_ + key]);
    return place;
  }

  // How many of a team's first `places` ranks the token visits.
  int visits(int team, int places, int token) const {
    int visited = 0;
    for (int place = 0; place < places; ++place)
      visited += (wordOf(rankKey(seatAt(team, place)), token) & bitOf(token)) != 0 ? 1 : 0;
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
    const int64_t id = call_.ids[firstId + column];
    Pick result{};
    result.key = kNoKey;
    if (!placement_.isExpert(id)) return result;
    const int rank = placement_.rankOf(static_cast<int>(id));
    const int seat = seatOf(call_.peers, rank);
    const int key = expertKey(static_cast<int>(id), rank, seat);
    int firstOfExpert = column;
    int firstOfRank = column;
    bool several = false;
    for (int other = 0; other < topk; ++other) {
      const int64_t otherId = call_.ids[firstId + other];
      if (!placement_.isOn(rank, otherId)) continue;
      firstOfRank = lesser(firstOfRank, other);
      if (otherId == id) firstOfExpert = lesser(firstOfExpert, other);
      several = several || otherId != id;
    }
    result.key = key;
    const int term = visits(teamOf(seat), placeOf(seat), token);
    result.term = term;
    result.lastTerm = kAcrossTeams && visits(teamOf(seat), spec::kTeamSize, token) == term + 1;
    result.leads = firstOfRank == column;
    result.several = several;
    result.repeats = firstOfExpert != column;
    result.earlierOfExpert = firstOfExpert != column ? firstOfExpert : earlierUnder(key, token);
    result.earlierOfRank = earlierUnder(rankKey(seat), token);
    return result;
  }

  const RouteCall& call_;
  uint32_t callNumber_;
  const Placement& placement_;
  int keys_;
  uint32_t* counts_;   // [key]: tokens in earlier rounds
  uint32_t* bitmaps_;  // [word][key]
  uint32_t* failed_;
};

}  // namespace laneway::ht
