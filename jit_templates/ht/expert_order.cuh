// The order in which a dispatch by experts takes a lane's arriving tokens: by their first local expert, and within an
// expert about by their number. So the homes take turns, and no link is hot.
#pragma once

#include "jit_templates/ht/pipe.cuh"

namespace laneway::ht {

// The expert whose zone has the token's first row, or -1 if none of its rows is among the call's.
inline int firstExpertOf(const PipeCall& call, int home, int token, Arrival arrival) {
  const RowMap& map = call.map;
  auto row = static_cast<uint32_t>(arrival.row);
  Sharer::alone().deal(arrival.several ? map.topk : 0, [&](int column) {
    row = lesser(row, static_cast<uint32_t>(hw::loadEntry(columnsOf(map, home, token) + column)));
  });
  if (row >= static_cast<uint32_t>(call.rows)) return -1;
  int expert = 0;
  LANEWAY_ROLLED
  for (int candidates = map.localExperts; candidates > 1; candidates -= candidates / 2) {
    if (static_cast<uint32_t>(map.zones[expert + candidates / 2].start) <= row) expert += candidates / 2;
  }
  return expert;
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
  Lane::deal(experts, [&](int expert) { places[expert] = 0; });
  LANEWAY_ROLLED
  for (int pass = 0; pass < 2; ++pass) {
    Lane::sync();
    const auto enter = [&](int home, int token, Arrival arrival) {
      const int expert = firstExpertOf(call, home, token, arrival);
      if (expert < 0) return;
      const int32_t place = hw::add(places + expert, 1);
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
