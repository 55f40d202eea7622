// Dispatch: stagers copy each token once into the ring at its home, and the ranks that need it pull it from there.
// Those in other teams pull it from their relay, to which the gateway has put it.
//
// In a direct call the stagers write each tile to its final rows instead. Only scales and weights then take the ring,
// and its flags say that the rows have landed. With signals the call goes by experts, and takes no ring.
#include "jit_templates/group/writers.cuh"
#include "jit_templates/ht/by_experts.cuh"
#include "jit_templates/ht/counters.cuh"
#include "jit_templates/ht/gateway.cuh"
#include "jit_templates/ht/row_kinds.cuh"
#include "jit_templates/ht/signal.cuh"

namespace laneway::ht {
namespace {

// What crosses the network: this rank's records as they lie in its ring, which the whole team there then reads.
struct StagedRecords {
  static constexpr Side kMakers = kProduced;
  const DispatchCall& call;

  Parcel parcel(int team, uint32_t step) const {
    const Tile tile = tileAt(call.tiling, step);
    const uint64_t record = recordAt(call.layout.rings, call.ring, ownTeam(call.peers), step);
    return {record, record, Trips(call.map, tile.token).reach(team) ? recordBytesOf(call.tiling, tile) : 0};
  }
  uint32_t stepsTo(int /*team*/) const { return stepsOfTeam(call, ownTeam(call.peers)); }
  uint32_t stepsFrom(int team) const { return stepsOfTeam(call, team); }
  uint32_t stepsUsed() const {
    const uint32_t* heard = &pipe().heard[kConsumed][seatAt(ownTeam(call.peers), 0)];
    uint32_t used = kFinished;
    Sharer::alone().deal(spec::kTeamSize, [&](int place) { used = lesser(used, hw::observe(heard + place)); });
    return used;
  }
};

// Collective over the warp. After it `pipe().direct` is valid. Returns false if the group has failed.
bool awaitTransit(const DispatchCall& call) { return kAcrossTeams || call.window == nullptr || awaitGreetings(call); }
const Transit& transitOf(const DispatchCall& call) { return !kAcrossTeams && pipe().direct ? call.direct : call; }

// The part of a record in a tray that takes the ring, and the part of its tile among that.
struct Staged {
  Staged(const Tiling& tiling, const Transit& transit, const Tray& tray, const Tile& whole)
      : start(tray.scales() - transit.trays.rowsBytes),
        bytes(recordBytesOf(tiling, whole) - tiling.tileBytes + transit.trays.rowsBytes),
        tile{{whole.offset, lesser(whole.bytes, transit.trays.rowsBytes)}, whole.token, whole.index} {}

  char* start;
  uint32_t bytes;
  Tile tile;
};

// Stores the tile to its row on each rank that the token visits. Each token starts with another, so that none is hot.
void pushTile(const DispatchCall& call, Copy& copy, const Tray& tray, const Tile& tile) {
  const int terms = termsOf(call.map, 0, tile.token);
  copy.storeEach(Sharer::among(1), terms, hw::Use::kOnce, [&](int index) {
    const Visit visit = visitOf(call.map, tile.token, (tile.token + index) % terms);
    char* row = offeredRow(call.tiling, visit);
    if (row == nullptr) return Transfer{};
    return Transfer{row + tile.offset, tray.tile(), tile.bytes, hopTo(call.peers, placeVisited(visit))};
  });
}

// A stager has one tray, and a puller one for each job of a bundle.
Tray firstTrayOf(const DispatchCall& call) {
  const int puller = Lane::warp() - call.crew.producers;
  return {call, puller < 0 ? Lane::warp() : call.crew.producers + puller * call.trays.bundle};
}

// Copies this rank's tokens into its ring.
template <class Rows>
void stageTokens(const DispatchCall& call) {
  Copy copy = warpsCopy();
  const Tray tray(call, Lane::warp());
  const int self = ownSeat(call.peers);
  const uint32_t steps = stepsFor(call.tiling, call.tokens);
  if (!awaitTransit(call)) return;
  const Transit& transit = transitOf(call);
  writtenUpTo(Lane::warp());
  for (uint32_t step = Lane::warp(); step < steps; step += call.crew.producers) {
    const Tile tile = tileAt(call.tiling, step);
    const Arrival arrival = arrivalOf(call.map, self, tile.token);
    makeRecord<Rows>(call, copy, tray, tile);
    if (!kAcrossTeams && pipe().direct) pushTile(call, copy, tray, tile);
    const Staged staged(call.tiling, transit, tray, tile);
    if (staged.bytes != 0 && !awaitOwnRoom(call, transit.ring, step)) return;
    copy.store(onceForWarp({recordOf(call, transit.ring, self, step), staged.start, staged.bytes}), hw::Use::kAgain);
    copy.drain();
    // Finishing now saves the herald a release.
    writtenUpTo(step + call.crew.producers < steps ? step + call.crew.producers : kFinished);
    if (Rows::kSkipped == Skipped::kSelf && arrival.row >= 0)
      deliver<Rows::kAnyLayout>(call, copy, {tray, staged.tile, arrival, Sharer::among(1)});
  }
  writtenUpTo(kFinished);
}

// Copies each token that this rank needs from the ring at its home to its final rows. The next bundle is found during
// the loads, so that the credit goes out as soon as the ring has been read.
template <class Rows>
void pullRows(const DispatchCall& call) {
  Copy copy = warpsCopy();
  if (!awaitTransit(call)) return;
  const Transit& transit = transitOf(call);
  const Trays& trays = transit.trays;
  const Tray first(call.tiling, trays, firstTrayOf(call).tile());
  Walk walk(call, {.bundle = trays.bundle, .skipped = Rows::kSkipped, .keeper = Rows::keeper(call)});
  Bundle next = walk.next();
  readUpTo(next.firstStep());
  while (next.jobs != 0) {
    const Bundle bundle = next;
    const Job& job = bundle.job;
    const Sharer sharer = walk.sharerOf(bundle);
    const Tray tray = first.of(sharer.job);
    const Tile tile = tileAt(call.tiling, job.step);
    if (!awaitProduced(call, job.home, job.step)) return;
    const Staged staged(call.tiling, transit, tray, tile);
    const uint32_t bytes = sharer.leads() ? staged.bytes : 0;
    copy.reclaim();
    copy.beginLoads(bytes);
    copy.load(
        {staged.start, recordOf(call, transit.ring, job.home, job.step), bytes, hopTo(call.peers, placeOf(job.home))},
        hw::Use::kAgain);
    fetchColumns(call, tray, job.home, tile, sharer);
    next = walk.next();
    copy.endLoads();
    readUpTo(next.firstStep());
    if constexpr (requires { &Rows::deliverBundle; }) {
      Rows::deliverBundle(call, copy, first, bundle);
    } else {
      deliver<Rows::kAnyLayout>(call, copy, {tray, staged.tile, job.arrival(), sharer});
    }
  }
}

// A barrier also waits for the slowest teammate to begin this call, so the producers start at whichever is first.
void postCredits(const DispatchCall& call) {
  enterIf(warpAll(ringsAreFree(call)));
  if (enterIf(meet(call, Lane::number()))) postProgress<kConsumed>(call);
}

// The lane counts as a writer from before it hears the greetings until it ends.
bool isWriter(const DispatchCall& call) { return call.window != nullptr && !call.offersByExperts; }

// Collective over a warp.
bool exchangeGreetings(const DispatchCall& call) {
  greet(call, /*publishes=*/false);
  if (isWriter(call) && leadsWarp()) beginWriting(call.peers);
  return hearGreetings(call, isWriter(call));
}

void listen(const DispatchCall& call) {
  if (call.offersByExperts ? pipe().greeted == 0 : !exchangeGreetings(call)) return;
  hearPeers(call, [&] {
    forOtherTeams(call.peers, [&](int team) { tendChannel(call, StagedRecords{call}, team); });
    relayProgress(call);
  });
}

template <class Rows>
void playRole(const DispatchCall& call) {
  switch (call.crew.roleOf(Lane::warp())) {
    case Role::kProducer: return stageTokens<Rows>(call);
    case Role::kConsumer: return pullRows<Rows>(call);
    case Role::kProducersHerald: return postProgress<kProduced>(call);
    case Role::kConsumersHerald: return postCredits(call);
    case Role::kListener: return listen(call);
    case Role::kGateway:
      if constexpr (kAcrossTeams) sendChunks(call, StagedRecords{call});
  }
}

// Collective over a warp. The counters of the Update may stand, and a backward pass has none, so the rows themselves
// must show that the call has failed.
LANEWAY_APART void clearOutputs(const DispatchCall& call) {
  const int64_t rows = call.rows;
  zeroCounters(call.map, call.counters);
  fillWithNan(call.output, call.rows);
  fillWithNan(call.outputScales, call.rows);
  fillWithNan(call.outputWeights, rows * (call.outputIds != nullptr ? call.map.topk : 1) * int64_t{sizeof(float)});
  fillWords<int64_t>(call.outputIds, rows * call.map.topk, -1);
}

template <class Rows>
void dispatchByRings(const DispatchCall& call) {
  playRole<Rows>(call);
  if (Lane::warp() < call.crew.workers()) {
    zeroRows<Rows::kAnyLayout>(call, firstTrayOf(call), {call, call.zeroesPadding, call.zeroesTail}, Lane::warp(),
                               call.crew.workers());
  }
  if (call.markUnusedRows) markUnusedRows(call);
  if (!Lane::isLast()) return;
  writeCounters(call.map, call.counters);
  uncountDroppedRows(call.map, ownSeat(call.peers), call.counters);
}

// For a call that has offered to go by experts, when a peer has no signal. That is rare, so this need not be fast.
template <class Rows>
LANEWAY_APART void fallBackOnRings(const DispatchCall& call) {
  dispatchByRings<Rows>(call);
}

[[maybe_unused]] void dispatchAsAgreed(const DispatchCall& call) {
  if (Lane::warp() == 0) {
    postPosition(call, kProduced, 0, /*publishes=*/false);
    exchangeGreetings(call);
  }
  Lane::sync();
  if (pipe().byExperts) return dispatchByExperts(call);
  call.weighsRows ? fallBackOnRings<Gradients>(call) : fallBackOnRings<Quantized>(call);
}

template <void (*kMoveRows)(const DispatchCall&)>
void runDispatch(const DispatchCall& call) {
  openPipe(call, Operation::kDispatch);
  if (pipe().failedAtEntry == 0) kMoveRows(call);
  Lane::sync();
  if (Lane::warp() != 0) return;
  if (pipe().failedAtEntry == 0 && isWriter(call) && leadsWarp()) endWriting(call.peers);
  endCall(call.peers, hasCompleted(call), [&] { clearOutputs(call); });
  if (call.signal.flags != nullptr) finishSignal(call);
}

}  // namespace

LANEWAY_KERNEL(dispatch, spec::kDispatchWarps, DispatchCall) { runDispatch<dispatchByRings<Copied>>(call); }
LANEWAY_KERNEL(dispatch_quantized, spec::kDispatchWarps, DispatchCall) {
  runDispatch<dispatchByRings<Quantized>>(call);
}
LANEWAY_KERNEL(dispatch_gradients, spec::kDispatchWarps, DispatchCall) {
  runDispatch<dispatchByRings<Gradients>>(call);
}
LANEWAY_KERNEL(dispatch_by_experts, spec::kByExpertsWarps, DispatchCall) {
  if constexpr (!kAcrossTeams) runDispatch<dispatchAsAgreed>(call);
}

}  // namespace laneway::ht
