// The flags through which a kernel of the caller's follows a dispatch, or feeds a combine.
#pragma once

#include "jit_templates/ht/pipe.cuh"

namespace laneway::ht {

// The rows that a dispatch's flags speak of.
inline int32_t receivedRows(const PipeCall& call) { return lesser(greater(call.map.header->totalRows, 0), call.rows); }

// Counts the rows of a dispatch that have landed, over all lanes, and sets each flag with the last of its rows. The
// counters are the rank's, and each is 0 again once its flags are set.
class LandedRows {
 public:
  explicit LandedRows(const DispatchCall& call) : call_(call), received_(receivedRows(call)) {}

  // For each thread on its own, which must have seen all of the row's stores land. Every received row must be counted
  // once, and so must those after them if the call zeroes these.
  void count(int32_t row) const {
    const int32_t counter = row >> call_.counterBits;
    const int32_t first = counter << call_.counterBits;
    if (first >= received_) return;
    const int32_t rows = lesser(1 << call_.counterBits, (call_.zeroesTail ? call_.rows : received_) - first);
    uint32_t* landed = &call_.peers.state->landedRows[counter];
    if (hw::countFinished(landed) + 1 != static_cast<uint32_t>(rows)) return;
    hw::exchange(landed, 0);
    const int32_t end = divideUp(lesser(first + rows, received_), call_.signal.partSize);
    LANEWAY_ROLLED
    for (int32_t part = first / call_.signal.partSize; part < end; ++part)
      hw::postSignal(call_.signal.flags + part, part);
  }

 private:
  const DispatchCall& call_;
  int32_t received_;
};

// Collective over a warp, after all lanes. Only a row map that was overwritten leaves a counter with some of its rows.
inline void checkCounters(const DispatchCall& call) {
  bool settled = true;
  warpFor(divideUp(call.rows, 1 << call.counterBits),
          [&](int counter) { settled = settled & (hw::peek(&call.peers.state->landedRows[counter]) == 0); });
  if (!warpAll(settled) && leadsWarp()) failCall(call, IncidentKind::kUnprepared, -1, call.tokens, -1);
}

// Collective over the warp that has ended its lane's dispatch. One by rings sets its flags here. A failed one sets
// every flag, so that nobody hangs on it.
inline LANEWAY_APART void finishSignal(const DispatchCall& call) {
  if (!finishesLast(&call.peers.state->finishedLanes)) return;
  if (pipe().byExperts) checkCounters(call);
  const bool failed = !warpAll(!hasFailed(call.peers));
  if (pipe().byExperts && !failed) return;
  warpFor(divideUp(failed ? call.rows : receivedRows(call), call.signal.partSize),
          [&](int part) { hw::postSignal(call.signal.flags + part, part); });
}

inline bool isMarked(const PipeCall& call, int part) { return hw::loadSignal(call.signal.flags + part) == part; }

// Collective over the lane, before a combine greets. Waits for the first `parts` flags. The wait is this rank's own
// fault, so its peers are not told that it is stalled.
inline LANEWAY_APART void awaitSignal(const PipeCall& call, int parts) {
  Lane::sync();
  Lane::deal(parts, [&](int part) {
    const bool marked = pollFor(call.peers, call.peers.timeoutNs, [&] { return isMarked(call, part); });
    if (marked && !hasFailed(call.peers)) return;
    failCall(call, IncidentKind::kNoSignal, -1, part);
    hw::exchange(&pipe().failedAtEntry, 1);
  });
  Lane::sync();
}

}  // namespace laneway::ht
