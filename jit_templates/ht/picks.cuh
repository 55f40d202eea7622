// The first half of routing: a home orders its own tokens, and leaves the result in its window for all ranks to read.
//
// Tokens are counted under keys: each seat has one for each of its experts and, after them, one for itself. Block b
// takes the b-th chunk of the batch and says, for each column of each token, how many tokens before it in the chunk
// share its keys.
//
// For each seat the block also writes a manifest: the counts under that seat's keys, and then a bitmap of the chunk's
// tokens that visit it. So a rank reads the picks of only those tokens that come to it.
#pragma once

#include "jit_templates/group/incidents.cuh"
#include "jit_templates/ht/row_map.cuh"

namespace laneway::ht {

// One column of one token.
struct Pick {
  uint64_t key : 15;                  // of its expert, or kNoKey
  uint64_t term : 8;                  // the position of the expert's rank among those of its team that the token visits
  uint64_t leads : 1;                 // no earlier column names that rank
  uint64_t several : 1;               // the token names other experts on that rank
  uint64_t repeats : 1;               // an earlier column names the same expert; `expertPlace` is that column
  uint64_t expertPlace : kTokenBits;  // tokens before this one in the chunk that name the expert
  uint64_t rankPlace : kTokenBits;    // and that visit the rank
  uint64_t lastTerm : 1;              // across teams: the token visits no later rank of that team
  uint64_t unused : 1;
};
constexpr int kNoKey = 0x7FFF;
static_assert(sizeof(Pick) == sizeof(uint64_t) && kMaxExperts + kMaxRanks < kNoKey);

inline int keysPerRank(const RowMap& map) { return map.localExperts + 1; }
inline int keysPerTeam(const RowMap& map) { return spec::kTeamSize * keysPerRank(map); }
inline int keyCount(const RowMap& map) { return spec::kRanks * keysPerRank(map); }

// This block's tokens in a batch.
struct Chunk {
  int first;
  int tokens;
};

inline Chunk chunkOf(int batch) {
  const int size = divideUp(batch, NBLOCKS);
  const int first = lesser(hw::block() * size, batch);
  return {first, lesser(size, batch - first)};
}

// Collective over the block. Starts the loads of its first ids, which would otherwise follow those of the call's start.
inline void prefetchIds(const RouteCall& call) {
  const Chunk chunk = chunkOf(call.tokens);
  const int64_t index = chunk.first * call.map.topk + threadInBlock();
  if (threadInBlock() < chunk.tokens * call.map.topk)
    hw::prefetchLine(static_cast<const char*>(call.ids) + index * (call.wideIds ? 8 : 4));
}

// Orders a chunk in rounds. A bitmap for each key has a bit for each token of the round, so a token's place under a key
// is a count of bits, whatever order the threads run in. All public calls are collective over the block.
class ChunkOrder {
 public:
  // `memory` is shared memory for (1 + bitmapWords) words a key. An id beyond the experts sets `failed`.
  ChunkOrder(const RouteCall& call, uint32_t callNumber, uint32_t* memory, uint32_t* failed)
      : call_(call),
        callNumber_(callNumber),
        experts_(spec::kRanks * call.map.localExperts),
        keys_(keyCount(call.map)),
        counts_(memory),
        bitmaps_(memory + keys_),
        failed_(failed) {}

  // Writes the chunk's picks into `picks`, which holds the whole batch, and its manifest for each seat.
  void write(uint64_t* picks, uint32_t* manifests) const {
    const Chunk chunk = chunkOf(call_.tokens);
    const int roundTokens = call_.bitmapWords * kBitsPerWord;
    blockFor(kMaxWarps, keys_, [&](int key) { counts_[key] = 0; });
    LANEWAY_ROLLED
    for (int done = 0; done < chunk.tokens; done += roundTokens) {
      order({chunk.first + done, lesser(roundTokens, chunk.tokens - done)}, picks,
            manifests + keysPerRank(call_.map) + done / kBitsPerWord);
    }
    blockFor(kMaxWarps, keys_, [&](int key) {
      const int seat = call_.byKeysPerRank.divide(key);
      manifests[seat * call_.layout.manifestWords + key - seat * keysPerRank(call_.map)] = counts_[key];
    });
    hw::syncBlock();
  }

 private:
  // `visitors` is the round's first word in the bitmap of the first manifest.
  void order(Chunk round, uint64_t* picks, uint32_t* visitors) const {
    const int topk = call_.map.topk;
    const int words = divideUp(round.tokens, kBitsPerWord);
    blockFor(kMaxWarps, keys_, [&](int key) {
      LANEWAY_ROLLED
      for (int word = 0; word < words; ++word) bitmaps_[word * keys_ + key] = 0;
    });
    hw::syncBlock();
    blockFor(kMaxWarps, round.tokens * topk,
             [&](int index) { mark(call_.byTopk.divide(index), idAt(round.first * topk + index)); });
    hw::syncBlock();
    blockFor(kMaxWarps, round.tokens * topk, [&](int index) {
      const int token = call_.byTopk.divide(index);
      picks[round.first * topk + index] = hw::bitCast<uint64_t>(pick(round.first, token, index - token * topk));
    });
    blockFor(kMaxWarps, round.tokens, [&](int token) {
      const int team = ownTeam(call_.peers);
      termsWord(call_.map, team, round.first + token) = static_cast<uint16_t>(visits(team, spec::kTeamSize, token));
      if constexpr (kAcrossTeams) listTrips(round.first, token);
    });
    blockFor(kMaxWarps, spec::kRanks * words, [&](int index) {
      const int seat = index % spec::kRanks;
      const int word = index / spec::kRanks;
      visitors[seat * call_.layout.manifestWords + word] = bitmaps_[word * keys_ + rankKey(seat)];
    });
    hw::syncBlock();
    blockFor(kMaxWarps, keys_, [&](int key) {
      LANEWAY_ROLLED
      for (int word = 0; word < words; ++word) counts_[key] += hw::countBits(bitmaps_[word * keys_ + key]);
    });
  }

  int64_t idAt(int index) const {
    return call_.wideIds ? static_cast<const int64_t*>(call_.ids)[index]
                         : static_cast<const int32_t*>(call_.ids)[index];
  }
  int rankKey(int seat) const { return seat * keysPerRank(call_.map) + call_.map.localExperts; }
  int expertKey(int64_t id, int rank, int seat) const {
    return static_cast<int>(id) + (seat - rank) * call_.map.localExperts + seat;
  }
  uint32_t& wordOf(int key, int token) const { return bitmaps_[token / kBitsPerWord * keys_ + key]; }
  static uint32_t bitOf(int token) { return 1U << token % kBitsPerWord; }

  void mark(int token, int64_t id) const {
    if (id >= experts_) {
      hw::setBits(failed_, 1);
      failGroup(call_.peers, {IncidentKind::kBadExpert, Operation::kRoute, -1, hw::block(), callNumber_, id, experts_});
    } else if (id >= 0) {
      const int rank = call_.byLocalExperts.divide(static_cast<int>(id));
      const int seat = seatOf(call_.peers, rank);
      hw::setBits(&wordOf(expertKey(id, rank, seat), token), bitOf(token));
      hw::setBits(&wordOf(rankKey(seat), token), bitOf(token));
    }
  }

  uint32_t placeUnder(int key, int token) const {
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
    const int64_t id = idAt(firstId + column);
    Pick result{};
    result.key = kNoKey;
    if (id < 0 || id >= experts_) return result;
    const int rank = call_.byLocalExperts.divide(static_cast<int>(id));
    const int seat = seatOf(call_.peers, rank);
    const int key = expertKey(id, rank, seat);
    const int rankStart = rank * call_.map.localExperts;
    int firstOfExpert = column;
    int firstOfRank = column;
    bool several = false;
    for (int other = 0; other < topk; ++other) {
      const int64_t otherId = idAt(firstId + other);
      if (otherId < rankStart || otherId >= rankStart + call_.map.localExperts) continue;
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
    result.expertPlace = firstOfExpert != column ? firstOfExpert : placeUnder(key, token);
    result.rankPlace = placeUnder(rankKey(seat), token);
    return result;
  }

  const RouteCall& call_;
  uint32_t callNumber_;
  int experts_;
  int keys_;
  uint32_t* counts_;   // [key]: tokens in earlier rounds
  uint32_t* bitmaps_;  // [word][key]
  uint32_t* failed_;
};

}  // namespace laneway::ht
