// The numbers that go home beside the rows of a combine: the weight of each term, or the gradient of each weight.
//
// They are so few that the whole batch has room in the window of the home or its relay. Each lane writes its own
// before it greets. Calls alternate between two banks, since no rank ends a call before all have ended the one before.
#pragma once

#include "jit_templates/ht/pipe.cuh"

namespace laneway::ht {

inline float* returnsOf(const CombineCall& call, int home, int token) {
  auto* returns = reinterpret_cast<float*>(pipe().windows[placeOf(home)] + call.layout.returns);
  return returns + (pipe().call % 2 * kTeams + teamOf(home)) * call.picksPerBatch + token * call.map.topk;
}

// What this rank multiplies a term with, of a token of the home on its rail in `team`.
inline float weightOfTerm(const CombineCall& call, int team, int token, int term) {
  if (call.weighing != Weighing::kApply) return 1;
  return hw::loadPeer(returnsOf(call, railSeat(call.peers, team), token) + term);
}

// A single row is weighted where it is summed, which saves a pass over it and a rounding. A sum of several already is.
inline void sendWeight(const CombineCall& call, int home, int token, Arrival arrival) {
  if constexpr (spec::kInvariant) {
    return forEachTerm(call.map, call.rows, home, token, arrival, [&](int32_t row, int term) {
      hw::storePeer(returnsOf(call, home, token) + term, row < 0 ? 0 : call.inputWeights[row]);
    });
  }
  float weight = 1;
  if (!arrival.several)
    weight = within(arrival.row, call.rows) && !arrival.dropped ? call.inputWeights[arrival.row] : 0;
  hw::storePeer(returnsOf(call, home, token) + lesser<int>(arrival.term, call.map.topk - 1), weight);
}

// Every column that names an expert here gets that expert's number, or 0 if its row was dropped.
inline void sendGradients(const CombineCall& call, int home, int token, Arrival arrival) {
  // No row moves until this is done, so the loads of several columns are in flight at once.
  constexpr int kInFlight = 8;
  const int topk = call.map.topk;
  const int32_t* columns = columnsOf(call.map, home, token);
  LANEWAY_ROLLED
  for (int first = 0; first < topk; first += kInFlight) {
    int32_t found[kInFlight];
    float gradients[kInFlight];
    LANEWAY_UNROLL
    for (int next = 0; next < kInFlight; ++next) found[next] = first + next < topk ? columns[first + next] : kNowhere;
    LANEWAY_UNROLL
    for (int next = 0; next < kInFlight; ++next) {
      const bool repeats = within(repeatOf(found[next]), topk);
      const int column = repeats ? repeatOf(found[next]) : first + next;
      if (repeats) found[next] = columns[column];
      const int32_t row = call.map.expertMajor ? found[next] : arrival.row;
      gradients[next] = 0;
      if (found[next] < 0 || !within(row, call.rows) || arrival.dropped) continue;
      const auto position = [&] { return call.map.sourceColumns ? column : positionInRow(columns, topk, found[next]); };
      gradients[next] = call.inputWeights[call.map.expertMajor ? row : int64_t{row} * topk + position()];
    }
    LANEWAY_UNROLL
    for (int next = 0; next < kInFlight; ++next) {
      if (found[next] >= 0) hw::storePeer(returnsOf(call, home, token) + first + next, gradients[next]);
    }
  }
}

// Collective over the lane.
inline LANEWAY_APART void sendReturns(const CombineCall& call) {
  const auto send = [&](int home, int token, Arrival arrival) {
    call.weighing == Weighing::kApply ? sendWeight(call, home, token, arrival)
                                      : sendGradients(call, home, token, arrival);
  };
  forEachArrival(call.map, ownSeat(call.peers), Lane::number(), laneTokens(longestBatch(call.map)), Lane::kCount, send);
  Lane::sync();
}

// Collective over the lane, after the greetings.
inline LANEWAY_APART void writeWeightGradients(const CombineCall& call) {
  const int topk = call.map.topk;
  Lane::deal(laneTokens(call.tokens) * topk, [&](int index) {
    const int token = index / topk * Lane::kCount + Lane::number();
    const int column = index % topk;
    const int32_t entry = columnsOf(call.map, ownSeat(call.peers), token)[column];
    const float gradient = hw::loadPeer(returnsOf(call, ownSeat(call.peers), token) + column);
    call.outputWeights[token * topk + column] = entry != kNowhere ? gradient : 0;
  });
}

}  // namespace laneway::ht
