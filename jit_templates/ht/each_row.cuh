// The pushers of a group whose sums are invariant. They add nothing, and copy each row into a record of its own.
//
// In the expert-major layout every column that names an expert is then a term. A team numbers its terms in the order of
// columns, so in one team the reducers need to know no more. A relay passes its team's terms on as they are, and the
// home merges those of all teams by the row map's `origins`.
#pragma once

#include "jit_templates/ht/pushers.cuh"

namespace laneway::ht {

// The terms that a job has rows for, as its tray lists them, and whether it owes others.
struct Owed {
  int rows = 0;
  bool zeros = false;
};
inline uint32_t termOf(WeightedRow listed) { return hw::bitCast<uint32_t>(listed.weight); }

// Collective over the warp. The list has each row's term in place of a weight.
inline Owed listOwed(const CombineCall& call, const Tray& tray, Sharer sharer, const Job& job, int token) {
  Owed owed;
  hw::syncWarp();
  if (sharer.hasPart()) {
    forEachTerm<kColumnsInFlight / 2>(call.map, call.rows, job.home, token, job.arrival(), [&](int32_t row, int term) {
      owed.zeros = owed.zeros || row < 0;
      if (row < 0 || owed.rows == call.map.localExperts) return;
      if (sharer.leads()) tray.rows()[owed.rows] = {row, hw::bitCast<float>(term)};
      ++owed.rows;
    });
  }
  hw::syncWarp();
  return owed;
}

// For each of a job's sharers on its own. Clears the first `bytes` of the terms that have no row. `records` are those
// of the job's step.
inline void sendZeros(const CombineCall& call, Job job, int token, char* records, uint32_t bytes, Sharer sharer) {
  forEachTerm<1>(call.map, call.rows, job.home, token, job.arrival(), [&](int32_t row, int term) {
    sharer.deal(row < 0 ? static_cast<int>(divideUp(bytes, kVectorBytes)) : 0, [&](int vector) {
      hw::storeVector(records + term * call.ring.recordBytes + vector * kVectorBytes, {}, hw::Use::kKept);
    });
  });
}

// The same for the whole warp, once there is room. Returns false if the group has failed.
inline bool sendZerosInTurn(const CombineCall& call, const Job& job, const Tile& tile, uint32_t bytes, Sharer sharer) {
  if (!awaitRoomOn(call, job.home, job.step)) return false;
  sendZeros(call, job, tile.token, recordOf(call, call.ring, job.home, job.step), bytes, sharer);
  return true;
}

// A job's rows share its tray, and pass through it in as many rounds as they need. This rank's own take the ring too.
inline void pushRows(const CombineCall& call) {
  Copy copy = warpsCopy();
  const Tray first(call, Lane::warp() * call.trays.bundle);
  Walk walk(call, {call.trays.bundle, Skipped::kNone, lagOf(call)});
  for (Bundle next = walk.next(); next.jobs != 0;) {
    const Job job = next.job;
    const Sharer sharer = walk.sharerOf(next);
    const Tray tray = first.of(sharer.job);
    const Tile tile = walk.tileOf(job);
    const Owed owed = listOwed(call, tray, sharer, job, tile.token);
    const Pieces pieces = owed.rows == 0 ? Pieces{} : Pieces::of(call.trays, owed.rows, tile.bytes);
    copy.drain();
    writtenUpTo(next.firstStep());
    if (!warpAll(!owed.zeros) && !sendZerosInTurn(call, job, tile, tile.bytes, sharer)) return;
    for (uint32_t round = 0;; ++round) {
      loadPieces(copy, tray, pieces, sharer, round, hw::Use::kOnce,
                 [&](WeightedRow listed) { return Origin{tileIn(call.input, call.tiling, listed.row, tile), {}}; });
      const bool last = warpAll(pieces.bytesIn(round + 1) == 0);
      if (last) next = walk.next();
      copy.endLoads();
      if (round == 0 && !awaitRoomOn(call, job.home, job.step)) return;
      char* records = recordOf(call, call.ring, job.home, job.step);
      const Hop hop = hopTo(call.peers, placeOf(job.home));
      copy.storeEach(sharer, pieces.rows, hw::Use::kKept, [&](int row) {
        return Transfer{records + termOf(tray.rows()[row]) * call.ring.recordBytes + pieces.offsetIn(round),
                        tray.tile() + row * pieces.pieceBytes, pieces.bytesIn(round), hop};
      });
      if (last) break;
      copy.reclaim();
    }
  }
  copy.drain();
  writtenUpTo(kFinished);
}

// The same for quantized records, one at a time.
inline void pushQuantizedRows(const CombineCall& call) {
  Copy copy = warpsCopy();
  const Tray tray(call, Lane::warp());
  Walk walk(call, {1, Skipped::kNone, lagOf(call)});
  for (Bundle bundle = walk.next(); bundle.jobs != 0; bundle = walk.next()) {
    const Job& job = bundle.job;
    const Tile tile = walk.tileOf(job);
    const Owed owed = listOwed(call, tray, Sharer::among(1), job, tile.token);
    if (owed.zeros) {
      copy.drain();
      writtenUpTo(job.step);
      if (!sendZerosInTurn(call, job, tile, call.ring.recordBytes, Sharer::among(1))) return;
    }
    LANEWAY_ROLLED
    for (int index = 0; index < owed.rows; ++index) {
      const WeightedRow listed = tray.rows()[index];
      hw::syncWarp();
      if (leadsWarp()) tray.rows()[0] = listed;
      hw::syncWarp();
      const Arrival single{listed.row, static_cast<uint8_t>(termOf(listed)), false, false};
      if (!pushRecord(call, copy, tray, {job.step, job.home, hw::bitCast<uint64_t>(single)}, walk.tileOf(job), 1))
        return;
    }
  }
  copy.drain();
  writtenUpTo(kFinished);
}

}  // namespace laneway::ht
