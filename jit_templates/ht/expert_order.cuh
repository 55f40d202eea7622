// The order in which a dispatch by experts takes a lane's arriving tokens: by their first local expert, and within an
// expert about by their number. So the homes take turns, and no link is hot.
#pragma once

#include "jit_templates/ht/pipe.cuh"

namespace laneway::ht {

// The least of a token's rows, as which any other entry of its columns is too large.
inline uint32_t firstRowOf(const RowMap& map, int home, int token) {
  constexpr int kInFlight = 8;
  const int32_t* columns = columnsOf(map, home, token);
  uint32_t row = ~0U;
  LANEWAY_ROLLED
  for (int first = 0; first < map.topk; first += kInFlight) {
    LANEWAY_UNROLL
    for (int next = 0; next < kInFlight; ++next)
      row = lesser(row, static_cast<uint32_t>(hw::loadEntry(columns + lesser(first + next, map.topk - 1))));
  }
  return row;
}

inline int zoneOf(uint32_t row, const uint32_t* starts, int zones) {
  int zone = 0;
  LANEWAY_ROLLED
  for (int candidates = zones; candidates > 1; candidates -= candidates / 2) {
    if (starts[zone + candidates / 2] <= row) zone += candidates / 2;
  }
  return zone;
}

// Collective over a warp. Replaces each count by the sum of those before it.
inline void sumUp(int32_t* counts, int entries) {
  int32_t before = 0;
  LANEWAY_ROLLED
  for (int first = 0; first < entries; first += hw::kWarpWidth) {
    const int index = first + hw::thread();
    const int32_t own = index < entries ? counts[index] : 0;
    const int32_t through = before + sumThroughThread(own);
    if (index < entries) counts[index] = through - own;
    before = hw::shuffle(through, hw::kWarpWidth - 1);
  }
}

// Collective over the lane, whose room it takes. Lists the arrivals among a run of the lane's tokens, each as its place
// in the run times the ranks, plus its home. Returns their number.
inline int sortByExperts(const PipeCall& call, Run run, uint32_t* order) {
  auto* places = reinterpret_cast<int32_t*>(Lane::room());
  const int experts = call.map.localExperts;
  auto* starts = reinterpret_cast<uint32_t*>(places + experts);
  Lane::deal(experts, [&](int expert) {
    places[expert] = 0;
    starts[expert] = call.map.zones[expert].start;
  });
  LANEWAY_ROLLED
  for (int pass = 0; pass < 2; ++pass) {
    Lane::sync();
    const auto enter = [&](int home, int token, Arrival /*arrival*/) {
      const uint32_t row = firstRowOf(call.map, home, token);
      if (row >= static_cast<uint32_t>(call.rows)) return;
      const int32_t place = hw::add(places + zoneOf(row, starts, experts), 1);
      if (pass == 1 && place < run.tokens * spec::kRanks)
        order[place] = (token / Lane::kCount - run.first) * spec::kRanks + home;
    };
    forEachArrival(call.map, ownSeat(call.peers), run.first * Lane::kCount + Lane::number(), run.tokens, Lane::kCount,
                   enter);
    Lane::sync();
    if (pass == 0 && Lane::warp() == 0) sumUp(places, experts);
  }
  const int jobs = lesser(places[experts - 1], run.tokens * spec::kRanks);
  Copy::seal();
  Lane::sync();
  return jobs;
}

}  // namespace laneway::ht
