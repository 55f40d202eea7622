// A combine by columns, which a kernel of the caller's can feed. It has the rings, the terms and the bits of a plain
// one, but a narrow tile of every token goes before the next tile of any. A tile waits for the flag of its columns.
#pragma once

#include "jit_templates/ht/returns.cuh"
#include "jit_templates/ht/ring.cuh"
#include "jit_templates/ht/signal.cuh"
#include "jit_templates/ht/sum_list.cuh"
#include "jit_templates/ht/walk.cuh"

namespace laneway::ht {

// The call's tiling has whole rows, and numbers the steps within one tile of the columns.
inline uint32_t columnTiles(const CombineCall& call) { return divideUp(call.tiling.rowBytes, call.ring.recordBytes); }
inline Span columnTile(const CombineCall& call, uint32_t index) {
  return cut(index, call.ring.recordBytes, call.tiling.rowBytes);
}
inline uint32_t stepsPerTile(const CombineCall& call) {
  return laneTokens(greater(longestBatch(call.map), call.tokens));
}

// For each thread on its own. Calls `use(row)` for the rows of the job's token, in column order.
template <class Use>
void forRowsOf(const CombineCall& call, const Job& job, Use use) {
  constexpr int kInFlight = 8;
  const Arrival arrival = job.arrival();
  if (arrival.dropped) return;
  if (!arrival.several) return within(arrival.row, call.rows) ? use(arrival.row) : void();
  const int32_t* columns = columnsOf(call.map, job.home, tileAt(call.tiling, job.step).token);
  LANEWAY_ROLLED
  for (int first = 0; first < call.map.topk; first += kInFlight) {
    int32_t rows[kInFlight];
    LANEWAY_UNROLL
    for (int next = 0; next < kInFlight; ++next)
      rows[next] = first + next < call.map.topk ? hw::loadEntry(columns + first + next) : kNowhere;
    LANEWAY_UNROLL
    for (int next = 0; next < kInFlight; ++next) {
      if (within(rows[next], call.rows)) use(rows[next]);
    }
  }
}

// Collective over the warp. Lists the term of each job, which goes to its record `firstStep` steps later.
inline void listTerms(const CombineCall& call, SumList& list, const Bundle& bundle, Span tile, uint32_t firstStep) {
  const Job& job = bundle.job;
  const bool holds = hw::thread() < bundle.jobs;
  const uint32_t term = lesser<uint32_t>(job.arrival().term, call.ring.recordsPerStep - 1);
  int rows = 0;
  if (holds) forRowsOf(call, job, [&](int32_t /*row*/) { ++rows; });
  list.fill(holds ? recordOf(call, call.ring, job.home, firstStep + job.step, term) : nullptr,
            lesser(rows, call.map.localExperts), !job.arrival().several, [&](auto add) {
              forRowsOf(call, job, [&](int32_t row) { add(tileIn(call.input, call.tiling, row, tile), row); });
            });
  list.weigh(call.weighing == Weighing::kApply ? call.inputWeights : nullptr);
}

// Collective over the warp. Tells a paced link of the records that have gone to each home.
inline void paceRecords(const CombineCall& call, Copy& copy, int home, uint32_t bytes) {
  if constexpr (!spec::kPaced) return;
  const uint32_t alike = hw::match(home);
  if (home >= 0 && firstAmong(alike) == hw::thread())
    copy.countStores(bytes * hw::countBits(alike), hopTo(call.peers, home));
  copy.drain();
}

inline void pushByColumns(const CombineCall& call) {
  Copy copy;
  SumList list(call);
  Walk walk(call, {call.slots.bundle, Skipped::kNone});
  const uint32_t steps = stepsPerTile(call);
  Bundle next = walk.next();
  for (uint32_t index = 0; index < columnTiles(call); ++index, next = walk.again()) {
    const Span tile = columnTile(call, index);
    const uint32_t first = index * steps;
    writtenUpTo(first + lesser(next.firstStep(), steps));
    if (!warpAll(awaitPeers<false>(call, [&] { return isMarked(call, tile.offset / call.signal.partSize); }))) return;
    while (next.jobs != 0) {
      listTerms(call, list, next, tile, first);
      if (!awaitRoomOn(call, next.job.home, first + next.job.step)) return;
      const int home = hw::thread() < next.jobs ? next.job.home : -1;
      next = walk.next();
      list.sum(tile.bytes, hw::Use::kAgain);
      paceRecords(call, copy, home, tile.bytes);
      writtenUpTo(first + lesser(next.firstStep(), steps));
    }
  }
  writtenUpTo(kFinished);
}

// The reducers take turns, each of a few tokens in one tile.
inline void reduceByColumns(const CombineCall& call) {
  SumList list(call);
  const int self = ownSeat(call.peers);
  const uint32_t tokens = laneTokens(call.tokens);
  const uint32_t steps = stepsPerTile(call);
  const uint32_t most = lesser(call.tokensPerTurn, hw::kWarpWidth);
  const uint32_t turns = divideUp(tokens, most);
  for (uint32_t turn = Lane::warp() - call.crew.producers; turn < turns * columnTiles(call);
       turn += call.crew.consumers) {
    const Span tile = columnTile(call, turn / turns);
    const uint32_t earlier = turn % turns * most;
    const uint32_t first = turn / turns * steps + earlier;
    const int sums = static_cast<int>(lesser(most, tokens - earlier));
    readUpTo(first);
    const int token = tileAt(call.tiling, earlier + hw::thread()).token;
    const int terms = hw::thread() < sums ? termsOf(call.map, 0, token) : 0;
    list.fill(
        hw::thread() < sums ? tileIn(call.output, call.tiling, token, tile) : nullptr, terms, false, [&](auto add) {
          const char* records = recordOf(call, call.ring, self, first + hw::thread());
          Sharer::alone().deal(
              terms, [&](int term) { add(records + term * call.ring.recordBytes, token * call.map.topk + term); });
        });
    if (!awaitTeam(call, kProduced, first + sums)) return;
    list.weigh(call.weighing == Weighing::kApply ? returnsOf(call, self, 0) : nullptr);
    list.sum(tile.bytes, hw::Use::kOnce);
  }
  readUpTo(kFinished);
}

}  // namespace laneway::ht
