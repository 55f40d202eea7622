// Where a call's rows lie on their way, and how a rank reaches another's inbox.
//
// Calls take turns on the banks. Every pair of ranks that are active for each other signals in every call, tokens or
// not. A rank sends call n only once it has received call n - 2, so all its peers have sent that one, and have received
// call n - 4. So four banks are enough. With one call in flight, two are.
#pragma once

#include "jit_templates/ll/exchange.cuh"
#include "jit_templates/ll/open_batch.cuh"

namespace laneway::ll {

// Whether a rank is a teammate.
inline bool isNear(const ExchangeCall& call, int rank) { return isTeammate(call.peers, seatOf(call.peers, rank)); }

// Whether this call has messages between this rank and one in another team, and those messages.
inline bool isLinked(const ExchangeCall& call, int rank) {
  return !isNear(call, rank) && (!call.relayed || relaysFor(call.peers, seatOf(call.peers, rank)));
}
inline OpenBatch batchTo(const ExchangeCall& call, int rank) {
  return {call.peers, call.control.batches, exchange().call, seatOf(call.peers, rank)};
}

// Offsets in an inbox.
inline uint32_t bankOf(const ExchangeCall& call) { return exchange().call & (call.inbox.banks - 1); }
inline uint64_t regionOffset(const ExchangeCall& call, int sender) {
  return (bankOf(call) * spec::kRanks + sender) * call.inbox.regionBytes;
}
inline uint64_t outboxOffset(const ExchangeCall& call) {
  return call.inbox.banks * spec::kRanks * call.inbox.regionBytes + bankOf(call) * call.inbox.outboxBytes;
}

// The region of `sender` in the inbox of `rank`, or of its relay if it is in another team.
inline char* regionOn(const ExchangeCall& call, int rank, int sender) {
  return exchange().inboxes[rank] + regionOffset(call, sender);
}
// Where a sender has left what it sent to this rank.
inline char* regionFrom(const ExchangeCall& call, int sender) {
  return regionOn(call, !isNear(call, sender) && call.relayed ? sender : call.peers.rank, sender);
}

}  // namespace laneway::ll
