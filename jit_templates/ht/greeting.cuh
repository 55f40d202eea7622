// The start of a dispatch or combine: each lane tells the same lane of every rank which call it is in, and whether its
// received rows lie in a window.
//
// If all ranks offer the same window the call is direct: homes write and read those rows where they lie. Every rank
// hears every offer, so all decide alike. Greetings have two banks, since no rank ends a call before all have begun it.
#pragma once

#include "jit_templates/ht/lane.cuh"
#include "jit_templates/lsa.cuh"

namespace laneway::ht {

// The low bit of a greeting's flag says that it offers a window, and the rest are the signature, which is never this.
constexpr uint32_t kNoSignature = 0;
constexpr uint32_t signatureOf(uint32_t call, uint32_t update) { return (call + update * 0x9E3779B1) << 2 | 2; }

inline Greeting* greetingIn(char* window, const PipeCall& call, int sender) {
  const uint32_t bank = hw::block() * 2 + lane().call % 2;
  return reinterpret_cast<Greeting*>(window + call.layout.greetings) + bank * spec::kRanks + sender;
}

// Collective over a warp. With `publishes`, whoever hears the greeting also sees what the block has written.
inline LANEWAY_APART void greet(const PipeCall& call, bool publishes) {
  const bool offers = call.window != nullptr && lane().failedAtEntry == 0;
  const uint64_t flag = flagValue(lane().call, lane().signature + (offers ? 1 : 0));
  warpFor(spec::kRanks, [&](int rank) {
    Greeting* greeting = greetingIn(lane().windows[rank], call, call.peers.rank);
    if (offers) {
      const int32_t first = lesser(greater(call.map.firstRows[rank], 0), call.rows);
      hw::storePeer(&greeting->windowKey, hw::windowKey(call.peers, call.window));
      hw::storePeer(&greeting->offset, call.windowOffset + static_cast<uint64_t>(first) * call.tiling.rowBytes);
      hw::storePeer(&greeting->rows, int64_t{call.rows - first});
    }
    offers || publishes ? hw::postFlag(&greeting->flag, flag) : hw::postCredit(&greeting->flag, flag);
  });
}

// Collective over a warp. Returns false if the group has failed.
inline LANEWAY_APART bool hearGreetings(const PipeCall& call) {
  bool heard = true;
  bool direct = call.window != nullptr;
  warpFor(spec::kRanks, [&](int rank) {
    const Greeting* greeting = greetingIn(call.peers.localWindow, call, rank);
    int64_t words = 0;
    WaitMeter meter(call.peers, rank, hw::block());
    heard = heard && awaitPeers(call, [&] {
              return meter((words = progressIn(lane().call, hw::loadFlag(&greeting->flag))) >= 0);
            });
    if (heard && words / 2 != lane().signature / 2) {
      reportOn(call, IncidentKind::kMismatch, rank);
      heard = false;
    }
    direct = direct && heard && words % 2 == 1 &&
             hw::loadPeer(&greeting->windowKey) == hw::windowKey(call.peers, call.window);
    if (!direct) return;
    lane().offers[rank] = {hw::windowOn(call.window, rank) + hw::loadPeer(&greeting->offset),
                           hw::loadPeer(&greeting->rows)};
  });
  direct = warpAll(direct);
  if (!warpAll(heard)) return false;
  if (leadsWarp()) {
    lane().direct = direct;
    hw::announce(&lane().greeted, 1);
  }
  // Whatever any thread of this warp announces from here on also publishes `direct`.
  hw::syncWarp();
  return true;
}

// Collective over a warp. Returns false if the group has failed.
inline bool awaitGreetings(const PipeCall& call) { return warpAll(awaitWord(call, &lane().greeted, 1)); }

// In a direct call, the row that one of this rank's tokens has on a rank, or null if it was dropped there.
inline char* offeredRow(const Tiling& tiling, Visit visit) {
  const Offer& offer = lane().offers[visit.rank % spec::kRanks];
  return visit.place < offer.rows ? offer.first + uint64_t{visit.place} * tiling.rowBytes : nullptr;
}

}  // namespace laneway::ht
