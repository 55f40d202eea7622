// The flags through which a kernel of the caller's follows a dispatch, or feeds a combine. A dispatch sets all of them
// after its last row, and a combine waits for all of them before its first.
#pragma once

#include "jit_templates/ht/pipe.cuh"

namespace laneway::ht {

// Collective over the warp that has ended its lane's call. A failed call sets every flag, so that nobody hangs on it.
inline LANEWAY_APART void raiseSignal(const PipeCall& call) {
  if (!finishesLast(&call.peers.state->finishedLanes)) return;
  const int64_t rows = hasFailed(call.peers) ? call.rows : lesser(call.map.header->totalRows, call.rows);
  warpFor(call.signal.parts, [&](int part) {
    if (int64_t{part} * call.signal.rowsPerPart < rows) hw::postSignal(call.signal.flags + part, part);
  });
}

// Collective over the lane. The wait is this rank's own fault, so its peers are not told that it is stalled.
inline LANEWAY_APART void awaitSignal(const PipeCall& call) {
  Lane::sync();
  Lane::deal(call.signal.parts, [&](int part) {
    if (pollFor(call.peers, call.peers.timeoutNs, [&] { return hw::loadSignal(call.signal.flags + part) == part; }))
      return;
    failCall(call, IncidentKind::kNoSignal, -1, part);
    hw::exchange(&pipe().failedAtEntry, 1);
  });
  Lane::sync();
}

}  // namespace laneway::ht
