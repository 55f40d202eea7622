// Where a dispatch's rows lie in the caller's tensors, and the ids, weights and counters that describe them.
//
// Rank-major has a block of rows for each home, and expert-major one for each slot. Packed is expert-major without
// the gaps. An expert's rows are in the order of homes, and then of tokens.
#pragma once

#include "jit_templates/ll/picks.cuh"

namespace laneway::ll {

inline void write(SlotCounter counter, int slot, int32_t value) {
  if (slot < counter.entries) counter.data[slot] = value;
}

// Collective over a warp. Turns each expert's count into the start of its zone.
inline void packZones(const DispatchCall& call, int32_t* zones) {
  const int experts = call.placement.localExperts;
  int32_t total = 0;
  LANEWAY_ROLLED
  for (int first = 0; first < experts; first += hw::kWarpWidth) {
    const int expert = first + hw::thread();
    const int32_t rows = expert < experts ? zones[expert] : 0;
    const int32_t padded = (rows + call.alignment - 1) & -call.alignment;
    const int32_t start = total + sumThroughThread(padded) - padded;
    total = hw::shuffle(start + padded, hw::kWarpWidth - 1);
    if (expert < experts) zones[expert] = start;
    if (expert >= experts || !Lane::isLast()) continue;
    write(call.expertOffsets, expert, start);
    write(call.expertEnds, expert, start + rows);
  }
  if (!leadsWarp()) return;
  if (total > call.rows) failCall(call, IncidentKind::kShortTensor, -1, call.rows, total);
  if (Lane::isLast() && call.totalRows != nullptr) *call.totalRows = total;
}

// Collective over the lane. Leaves in the scratch the rows of each expert before each home's, and then where each
// expert's rows start.
inline void placeHomes(const DispatchCall& call) {
  const int experts = call.placement.localExperts;
  int32_t* earlier = scratch(call);
  int32_t* zones = earlier + keyCount(call);
  Lane::deal(keyCount(call), [&](int index) { earlier[index] = countFrom(call, index / experts, index % experts); });
  Lane::sync();
  Lane::deal(experts, [&](int expert) {
    int32_t rows = 0;
    for (int home = 0; home < spec::kRanks; ++home) {
      const int32_t count = earlier[home * experts + expert];
      earlier[home * experts + expert] = rows;
      rows += count;
    }
    zones[expert] = call.map.packed ? rows : expert * spec::kRanks * call.map.maxTokens;
    if (Lane::isLast()) write(call.expertRows, expert, rows);
  });
  Lane::sync();
  if (!call.map.packed) return;
  if (Lane::warp() == 0) packZones(call, zones);
  Lane::sync();
}

inline int32_t localExpertOf(const DispatchCall& call, const Pick& pick) {
  const int expert = call.placement.numberOn(call.peers.rank, pick.slot);
  return within(expert, call.placement.localExperts) ? expert : -1;
}

// The row that the pick has to itself here, or -1.
inline int32_t rowOf(const DispatchCall& call, int home, const Pick& pick) {
  const int32_t expert = localExpertOf(call, pick);
  const auto earlier = static_cast<int32_t>(pick.earlier);
  if (expert < 0) return -1;
  if (!call.map.expertMajor) return pick.leads != 0 ? home * call.map.maxTokens + earlier : -1;
  const int32_t* numbers = scratch(call) + expert;
  const int32_t row = numbers[keyCount(call)] + numbers[home * call.placement.localExperts] + earlier;
  return pick.weight != kSharesRow && row < call.rows ? row : -1;
}

inline void writeWeight(Weights weights, int64_t index, uint32_t bits) {
  if (weights.narrow) {
    static_cast<uint16_t*>(weights.data)[index] = static_cast<uint16_t>(bits >> 16);
  } else {
    static_cast<uint32_t*>(weights.data)[index] = bits;
  }
}

// One column of a rank-major row.
inline void describeRow(const DispatchCall& call, int32_t row, int column, const Pick& pick) {
  const int64_t index = int64_t{row} * call.map.topk + column;
  const int32_t expert = localExpertOf(call, pick);
  call.outputIds[index] = expert < 0 ? -1 : call.firstExpertId + expert;
  writeWeight(call.outputWeights, index, pick.weight);
}

// Enters a column in the row map and the statistics, and gives a packed row its weight.
inline void notePick(const DispatchCall& call, int home, int token, int column, const Pick& pick, int32_t row) {
  rowsOf(call.map, home, token)[column] = sealed(call.map, exchange().call, row);
  if (const int32_t expert = localExpertOf(call, pick); expert >= 0)
    hw::tally(call.peers.state->expertTokens() + expert, 1);
  if (call.map.packed && row >= 0 && call.outputWeights.data != nullptr)
    writeWeight(call.outputWeights, row, pick.weight);
}

// Collective over the lane. Counts the rank-major rows, and gives this lane's share of the unused ones no experts.
inline void closeBlocks(const DispatchCall& call) {
  const int ids = call.map.maxTokens * call.map.topk;
  LANEWAY_ROLLED
  for (int home = kWarps - 1 - Lane::warp(); home < spec::kRanks; home += kWarps) {
    const int32_t rows = hw::shuffle(leadsWarp() ? countFrom(call, home, 0) : 0, 0);
    if (isLost()) return;
    if (call.sourceTokens != nullptr && Lane::isLast() && leadsWarp()) call.sourceTokens[home] = rows;
    const int first = rows * call.map.topk + Lane::number() * hw::kWarpWidth + hw::thread();
    LANEWAY_ROLLED
    for (int at = first; at < ids; at += Lane::kCount * hw::kWarpWidth)
      call.outputIds[static_cast<int64_t>(home) * ids + at] = -1;
  }
}

// Collective over one lane, in the packed layout.
inline void countSources(const DispatchCall& call) {
  Lane::dealFromLast(call.sourceTokens == nullptr ? 0 : spec::kRanks,
                     [&](int home) { call.sourceTokens[home] = countFrom(call, home, keysPerRank(call)); });
}

// Collective over a warp. A failed call has received no rows.
inline LANEWAY_APART void clearOutputs(const DispatchCall& call) {
  fillWords(call.expertRows.data, call.expertRows.entries, 0);
  fillWords(call.expertOffsets.data, call.expertOffsets.entries, 0);
  fillWords(call.expertEnds.data, call.expertEnds.entries, 0);
  fillWords(call.sourceTokens, spec::kRanks, 0);
  fillWords(call.totalRows, 1, 0);
  fillWords(call.outputIds, int64_t{spec::kRanks} * call.map.maxTokens * call.map.topk, -1);
}

}  // namespace laneway::ll
