// Low latency on the link of the scale model. Without pacing, all of this compiles to nothing.
//
// A warp books its stores as it lists their targets. A fence lasts until the link has acknowledged all of a lane's
// stores. Tagged stores have no fence, so they are held back until the link would have delivered them.
#pragma once

#include "jit_templates/ll/exchange.cuh"
#include "jit_templates/rows/pacer.cuh"

namespace laneway::ll {

inline Hop hopTo(const ExchangeCall& call, int rank) {
  return hopBetween(exchange().controls[call.peers.rank], exchange().controls[rank]);
}

// Collective over the lane, before its first barrier.
inline void startPacing() {
  if constexpr (!spec::kPaced) return;
  if (Lane::thread() == 0) exchange().startNs = pacersTime();
  Lane::deal(kWarps, [&](int warp) { exchange().dueNs[warp] = exchange().idledNs[warp] = 0; });
}

// For any one thread. A real warp would not have stopped for its earlier stores, so that time does not count.
inline void bookStores(const ExchangeCall& call, int rank, uint32_t bytes) {
  if constexpr (!spec::kPaced) return;
  Pacer pacer;
  pacer.bookStore(hopTo(call, rank), bytes, pacersTime() - exchange().idledNs[Lane::warp()]);
  if (pacer.dueNs() > exchange().startNs)
    hw::raiseTo(&exchange().dueNs[Lane::warp()], static_cast<uint32_t>(pacer.dueNs() - exchange().startNs));
}

// Collective over the warp, before the tagged stores that it has booked, or those too small to book.
inline void paceTagged() {
  if constexpr (!spec::kPaced) return;
  hw::syncWarp();
  const int64_t now = pacersTime();
  uint32_t& idledNs = exchange().idledNs[Lane::warp()];
  const int64_t dueNs = greater(exchange().startNs + exchange().dueNs[Lane::warp()], now - idledNs + kPeerLoadNs);
  idleUntil(dueNs + (spec::kAddedLatencyNs - kPeerLoadNs) / 2);
  hw::syncWarp();
  if (leadsWarp()) idledNs += static_cast<uint32_t>(pacersTime() - now);
  hw::syncWarp();
}

// For each thread that is about to post a flag, once the lane has synchronized after its stores.
inline void paceFence() {
  if constexpr (!spec::kPaced) return;
  uint32_t dueNs = 0;
  for (const uint32_t warpsNs : exchange().dueNs) dueNs = greater(dueNs, warpsNs);
  idleUntil(greater(exchange().startNs + dueNs, pacersTime()) + spec::kAddedLatencyNs);
}

}  // namespace laneway::ll
