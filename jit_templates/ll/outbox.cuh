// The rows of a combine that go to another team. A put needs its source in a window, so each is first made here.
//
// The outbox holds what an even routing sends. Beyond that it is used again, once the earlier rows have left this rank.
// With masks it holds what any routing sends, since the rows for a dead peer never leave.
#pragma once

#include "jit_templates/ll/members.cuh"

namespace laneway::ll {

// Collective over the warp. `make(at)` writes the record, of which `bytes` then go to offset `to` in the inbox of
// `home`.
template <class Make>
void sendThroughOutbox(const CombineCall& call, int home, uint64_t to, uint32_t bytes, Make make) {
  const Peers& peers = call.peers;
  RankState& state = *peers.state;
  const uint64_t capacity = call.inbox.outboxBytes / call.recordBytes;
  const uint64_t ticket = hw::shuffle(leadsWarp() ? hw::add(&state.outboxTaken, 1) : 0, 0);
  const auto earlier = static_cast<int64_t>(ticket - ticket % capacity);
  if (leadsWarp() && earlier != 0) {
    const auto allSent = [&] { return hw::loadFinished(&state.outboxSent) >= earlier; };
    const auto forsaken = [&] {
      heedNotices(peers);
      return hasFailed(peers);
    };
    if (hasFailed(peers) || !pollFor(peers, kNoLimit, allSent) || !flushAll(peers, peers.timeoutNs, forsaken))
      failCall(call, IncidentKind::kNetwork);
  }
  hw::syncWarp();
  const uint64_t from = outboxOffset(call) + ticket % capacity * call.recordBytes;
  make(exchange().inboxes[peers.rank] + from);
  hw::syncWarp();
  if (!leadsWarp()) return;
  batchTo(call, home).put(call.inbox.window, {to, from, bytes});
  hw::countFinished(&state.outboxSent);
}

}  // namespace laneway::ll
