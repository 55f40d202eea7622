// A combine by columns, which a kernel of the caller's can feed. It has the rings, the terms and the bits of a plain
// one, but a narrow tile of every token goes before the next tile of any. A tile waits for the flag of its columns.
#pragma once

#include "jit_templates/ht/each_row.cuh"
#include "jit_templates/ht/signal.cuh"
#include "jit_templates/ht/sum_list.cuh"

namespace laneway::ht {

// The call's tiling has whole rows, and numbers the steps within one tile of the columns.
inline uint32_t columnTiles(const CombineCall& call) { return divideUp(call.tiling.rowBytes, call.ring.recordBytes); }
inline Span columnTile(const CombineCall& call, uint32_t index) {
  return cut(index, call.ring.recordBytes, call.tiling.rowBytes);
}
inline uint32_t stepsPerTile() { return pipe().round.tokens; }

// For one thread, before the lane synchronizes.
inline void countSteps(const CombineCall& call) {
  pipe().round = {0, laneTokens(greater(longestBatch(call.map), call.tokens))};
}

// Collective over the warp. Returns false if the group has failed.
inline LANEWAY_APART bool awaitMark(const CombineCall& call, int part) {
  return warpAll(awaitPeers<false>(call, [&] { return isMarked(call, part); }));
}

// For each thread on its own. Calls `use(row)` for the rows of the job's token, in column order.
template <class Use>
void forRowsOf(const CombineCall& call, const Job& job, Use use) {
  const Arrival arrival = job.arrival();
  const auto useIfKept = [&](int32_t row) { within(row, call.rows) ? use(row) : void(); };
  if (arrival.dropped) return;
  arrival.several ? forEachColumn(call.map, job.home, tileAt(call.tiling, job.step).token, useIfKept)
                  : useIfKept(arrival.row);
}

// Collective over the warp. Lists the term of each job, which goes to its record `firstStep` steps later.
inline void listTerms(const CombineCall& call, SumList& list, const Bundle& bundle, uint32_t firstStep) {
  const Job& job = bundle.job;
  const uint32_t term = lesser<uint32_t>(job.arrival().term, call.ring.recordsPerStep - 1);
  list.fill(hw::thread() < bundle.jobs ? recordOf(call, call.ring, job.home, firstStep + job.step, term) : nullptr,
            lesser(call.map.topk, call.map.localExperts), !job.arrival().several,
            [&](auto add) { forRowsOf(call, job, [&](int32_t row) { add(row, row); }); });
}

// The same for an invariant sum, where each of a job's rows has a record.
inline Owed listCopies(const CombineCall& call, SumList& list, const Bundle& bundle, uint32_t firstStep) {
  const Job& job = bundle.job;
  Owed owed;
  const auto describe = [&](auto add) {
    forEachTerm(call.map, call.rows, job.home, tileAt(call.tiling, job.step).token, job.arrival(),
                [&](int32_t row, int term) {
                  owed.zeros = owed.zeros || row < 0;
                  if (row >= 0) add(row, term * call.ring.recordBytes);
                });
  };
  owed.rows =
      list.fillCopies(hw::thread() < bundle.jobs ? recordOf(call, call.ring, job.home, firstStep + job.step) : nullptr,
                      lesser(call.map.topk, call.map.localExperts), describe);
  return owed;
}

// Collective over the warp. Tells a paced link of each thread's bytes for a home.
inline void paceRecords(const CombineCall& call, Copy& copy, int home, uint32_t bytes) {
  if constexpr (!spec::kPaced) return;
  const uint32_t alike = hw::match(bytes * spec::kRanks + home);
  if (bytes != 0 && firstAmong(alike) == hw::thread())
    copy.countStores(bytes * hw::countBits(alike), hopTo(call.peers, home));
}

// A bundle's terms travel while the next one's rows are loaded.
inline void pushByColumns(const CombineCall& call) {
  Copy copy;
  SumList list(call);
  Walk walk(call, {call.trays.bundle, Skipped::kNone});
  const auto reach = [&](uint32_t index, uint32_t step) {
    if constexpr (spec::kPaced) copy.drain();
    writtenUpTo(index * stepsPerTile() + lesser(step, stepsPerTile()));
  };
  Bundle next = walk.next();
  for (uint32_t index = 0; index < columnTiles(call); ++index, next = walk.again(next)) {
    const Span tile = columnTile(call, index);
    const RowSource rows{call.input + tile.offset, call.tiling.rowBytes, tile.bytes};
    const int part = static_cast<int>(tile.offset) / call.signal.partSize;
    if (!warpAll(isMarked(call, part)) || next.jobs == 0) {
      reach(index, next.firstStep());
      if (!awaitMark(call, part)) return;
    }
    while (next.jobs != 0) {
      const Job& job = next.job;
      const uint32_t firstStep = index * stepsPerTile();
      Owed owed{hw::thread() < next.jobs ? 1 : 0};
      if constexpr (spec::kInvariant) {
        owed = listCopies(call, list, next, firstStep);
      } else {
        listTerms(call, list, next, firstStep);
      }
      list.begin(rows);
      reach(index, next.firstStep());
      if constexpr (!spec::kInvariant) list.weigh(call.weighing == Weighing::kApply ? call.inputWeights : nullptr);
      if (!awaitRoomOn(call, job.home, firstStep + job.step)) return;
      paceRecords(call, copy, job.home, owed.rows * tile.bytes);
      if (owed.zeros) {
        sendZeros(call, job, tileAt(call.tiling, job.step).token,
                  recordOf(call, call.ring, job.home, firstStep + job.step), tile.bytes, Sharer::alone());
      }
      list.finish(rows, hw::Use::kAgain);
      // Claiming it sooner would double the steps of the ring that the pushers hold.
      next = walk.next();
    }
  }
  copy.drain();
  writtenUpTo(kFinished);
}

// The reducers take turns, each of a few tokens in one tile.
inline void reduceByColumns(const CombineCall& call) {
  SumList list(call);
  const int self = ownSeat(call.peers);
  const Ring& ring = call.ring;
  const uint32_t tokens = laneTokens(call.tokens);
  const uint32_t most = lesser(call.tokensPerTurn, hw::kWarpWidth);
  const uint32_t turns = divideUp(tokens, most);
  for (uint32_t turn = Lane::warp() - call.crew.producers; turn < turns * columnTiles(call);
       turn += call.crew.consumers) {
    const Span tile = columnTile(call, turn / turns);
    const uint32_t earlier = turn % turns * most;
    const uint32_t first = turn / turns * stepsPerTile() + earlier;
    const int sums = static_cast<int>(lesser(most, tokens - earlier));
    readUpTo(first);
    const int token = tileAt(call.tiling, earlier + hw::thread()).token;
    list.fill(hw::thread() < sums ? tileIn(call.output, call.tiling, token, tile) : nullptr, call.map.mostTerms, false,
              [&](auto add) {
                const uint32_t records = (first + hw::thread()) % ring.depth * ring.recordsPerStep;
                Sharer::alone().deal(termsOf(call.map, 0, token),
                                     [&](int term) { add(records + term, token * call.map.topk + term); });
              });
    if (!awaitTeam(call, kProduced, first + sums)) return;
    const RowSource records{recordOf(call, ring, self, 0), ring.recordBytes, tile.bytes};
    list.begin(records);
    list.weigh(call.weighing == Weighing::kApply ? returnsOf(call, self, 0) : nullptr);
    list.finish(records, hw::Use::kOnce);
  }
  readUpTo(kFinished);
}

}  // namespace laneway::ht
