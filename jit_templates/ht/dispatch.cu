// Dispatch: stagers copy each token once into the ring at its home, and the ranks that need it pull it from there.
// Those in other teams pull it from their relay, to which the gateway has put it.
//
// In a direct call the stagers write each tile to its final rows instead. Only scales and weights then take the ring,
// and its flags say that the rows have landed.
#include "jit_templates/ht/counters.cuh"
#include "jit_templates/ht/gradient.cuh"
#include "jit_templates/ht/pipe.cuh"
#include "jit_templates/ht/signal.cuh"
#include "jit_templates/ht/walk.cuh"
#include "jit_templates/rows/fp8.cuh"

namespace laneway::ht {
namespace {

// The part of a record that takes the ring. A rank that offers a window must have heard the greetings.
struct Staged {
  Ring ring;
  char* inSlot;
  uint32_t bytes;
};

uint32_t recordBytesOf(const Tiling& tiling, const Tile& tile) {
  return tiling.weightsOffset + (carriesWeights(tiling, tile) ? tiling.weightBytes : 0);
}

Parcel stagedParcel(const DispatchCall& call, int team, uint32_t step) {
  const Tile tile = tileAt(call.tiling, step);
  const uint64_t record = recordAt(call.layout.rings, call.ring, ownTeam(call.peers), step);
  return {record, record, Trips(call.map, tile.token).reach(team) ? recordBytesOf(call.tiling, tile) : 0};
}

Staged stagedPart(const DispatchCall& call, const Slot& slot, const Tile& tile) {
  const Tiling& tiling = call.tiling;
  const uint32_t bytes = recordBytesOf(tiling, tile);
  if (lane().direct) return {call.direct.ring, slot.scales(), bytes - tiling.tileBytes};
  return {call.ring, slot.tile(), bytes};
}

// Leaves the bytes at `tile`, and their scales at `scales`.
void quantizeTile(const char* input, uint32_t elements, Fp8 format, char* tile, char* scales) {
  quantizeFp8(
      elements, format, [&](uint32_t offset) { return hw::loadVector(input + offset, hw::Use::kOnce); },
      [&](uint32_t element, const hw::Vector& packed) { *reinterpret_cast<hw::Vector*>(tile + element) = packed; },
      [&]<class Scale>(uint32_t offset, Scale scale) { *reinterpret_cast<Scale*>(scales + offset) = scale; });
}

// Fills the slot with the record of one of this rank's tiles, and with the token's columns.
template <bool kComputes>
void makeRecord(const DispatchCall& call, Copy& copy, const Slot& slot, const Tile& tile) {
  const Tiling& tiling = call.tiling;
  const bool copies = !kComputes || call.fp8 == Fp8::kOff;
  const uint32_t scaleBytes = scalesOf(tiling, tile).bytes;
  // A quantized byte is two of the input. Prefetching further ahead than this pushes the rings out of L2.
  const char* input =
      call.input + (copies ? 1 : 2) * (static_cast<uint64_t>(tile.token) * tiling.rowBytes + tile.offset);
  if (!copies && leadsWarp() && tile.bytes != 0) hw::prefetch(input, 2 * tile.bytes, hw::Use::kOnce);
  const bool loads = copies && leadsWarp();
  copy.reclaim();
  copy.beginLoads(loads ? tile.bytes + scaleBytes : 0);
  if (loads) {
    copy.load(slot.tile(), input, tile.bytes, hw::Use::kOnce);
    copy.load(slot.scales(), scalesIn(call.inputScales, tiling, tile.token, tile), scaleBytes, hw::Use::kOnce);
  }
  warpFor(needsColumns(call, tile) ? call.map.topk : 0, [&](int column) {
    const int32_t entry = hw::loadEntry(columnsOf(call.map, ownSeat(call.peers), tile.token) + column);
    if (carriesWeights(tiling, tile)) slot.weights()[column] = call.inputWeights[tile.token * call.map.topk + column];
    slot.columns()[column] = entry;
  });
  if (!copies) quantizeTile(input, tile.bytes, call.fp8, slot.tile(), slot.scales());
  copy.endLoads();
  Copy::seal();
}

// Stores the tile to its row on each rank that the token visits. Each token starts with another, so that none is hot.
void pushTile(const DispatchCall& call, Copy& copy, const Slot& slot, const Tile& tile) {
  const int terms = termsOf(call.map, 0, tile.token);
  warpFor(terms, [&](int index) {
    const Visit visit = visitOf(call.map, tile.token, (tile.token + index) % terms);
    if (char* row = offeredRow(call.tiling, visit); row != nullptr)
      copy.store(row + tile.offset, slot.tile(), tile.bytes, hw::Use::kOnce, hopTo(call.peers, placeVisited(visit)));
  });
}

// Copies this rank's tokens into its ring. Those that it needs itself go to their rows from the same slot.
template <bool kComputes>
void stageTokens(const DispatchCall& call, const Pipe& pipe, Copy& copy, int stager) {
  const Slot slot(call, stager);
  const int self = ownSeat(call.peers);
  const uint32_t steps = stepsFor(call.tiling, call.tokens);
  pipe.reach(stager);
  for (uint32_t step = stager; step < steps; step += call.crew.producers) {
    const Tile tile = tileAt(call.tiling, step);
    const Arrival arrival = arrivalOf(call.map, self, tile.token);
    makeRecord<kComputes>(call, copy, slot, tile);
    if (call.window != nullptr && !awaitGreetings(call)) return;
    if (!kAcrossTeams && lane().direct) pushTile(call, copy, slot, tile);
    const Staged staged = stagedPart(call, slot, tile);
    if (staged.bytes != 0 && !pipe.awaitOwnRoom(staged.ring, step)) return;
    if (leadsWarp()) copy.store(pipe.record(staged.ring, self, step), staged.inSlot, staged.bytes, hw::Use::kAgain);
    copy.drain();
    // Finishing now saves the herald a release.
    pipe.reach(step + call.crew.producers < steps ? step + call.crew.producers : kFinished);
    if (arrival.row >= 0 && call.forwardRows == nullptr) deliver(call, copy, {slot, tile, arrival, Sharer::among(1)});
  }
  pipe.finish();
}

// Collective over the warp.
void deliverGradients(const DispatchCall& call, Copy& copy, const Slot& first, const Bundle& bundle) {
  LANEWAY_ROLLED
  for (int holder = 0; holder < bundle.jobs; ++holder) {
    const Job job{hw::shuffle(bundle.job.step, holder), 0, hw::shuffle(bundle.job.entry, holder)};
    deliverGradients(call, copy, first.of(holder), tileAt(call.tiling, job.step), job.arrival());
  }
}

// Copies each token that this rank needs from the ring at its home to its final rows. The next bundle is found during
// the loads, so that the credit goes out as soon as the ring has been read.
template <bool kComputes>
void pullRows(const DispatchCall& call, const Pipe& pipe, Copy& copy, int puller, char* room) {
  if (call.window != nullptr && !awaitGreetings(call)) return;
  const Slots& slots = lane().direct ? call.direct.slots : call.slots;
  const Slot first(call.tiling, slots, room);
  const bool weighs = kComputes && call.forwardRows != nullptr;
  Walk walk(call, {.bundle = slots.bundle,
                   .skipped = weighs ? Skipped::kNone : Skipped::kSelf,
                   .keeper = weighs && call.tiling.tiles > 1 ? puller : -1});
  Bundle next = walk.next();
  pipe.reach(next.firstStep());
  while (next.jobs != 0) {
    const Bundle bundle = next;
    const Job& job = bundle.job;
    const Sharer sharer = walk.sharerOf(bundle);
    const Slot slot = first.of(sharer.job);
    const Tile tile = tileAt(call.tiling, job.step);
    if (!pipe.awaitProduced(job.home, job.step)) return;
    const Staged staged = stagedPart(call, slot, tile);
    const uint32_t bytes = sharer.leads() ? staged.bytes : 0;
    copy.reclaim();
    copy.beginLoads(bytes);
    copy.load(staged.inSlot, pipe.record(staged.ring, job.home, job.step), bytes, hw::Use::kAgain,
              hopTo(call.peers, placeOf(job.home)));
    fetchColumns(call, slot, job.home, tile, sharer);
    next = walk.next();
    copy.endLoads();
    pipe.reach(next.firstStep());
    weighs ? deliverGradients(call, copy, first, bundle) : deliver(call, copy, {slot, tile, job.arrival(), sharer});
  }
}

template <bool kComputes>
void moveRows(const DispatchCall& call, const Pipe& pipe) {
  const int warp = hw::warp();
  if (warp < call.crew.workers()) {
    Copy copy = warpsCopy();
    // A stager has one slot, and a puller one for each job of a bundle.
    const int puller = warp - call.crew.producers;
    const Slot slot(call, puller < 0 ? warp : call.crew.producers + puller * call.slots.bundle);
    puller < 0 ? stageTokens<kComputes>(call, pipe, copy, warp)
               : pullRows<kComputes>(call, pipe, copy, puller, slot.tile());
    zeroPadding(call, copy, slot);
  } else {
    pipe.passFlags(/*publishes=*/false, [&](int team, uint32_t step) { return stagedParcel(call, team, step); });
  }
  if (call.markUnusedRows) markUnusedRows(call);
}

// Collective over a warp. The counters of the Update may stand, and a backward pass has none, so the rows themselves
// must show that the call has failed.
LANEWAY_APART void clearOutputs(const DispatchCall& call) {
  const int64_t rows = call.rows;
  zeroCounters(call.map, call.counters);
  fillWithNan(call.output, rows * call.tiling.rowBytes);
  fillWithNan(call.outputScales, rows * call.tiling.scaleRowBytes);
  fillWithNan(call.outputWeights, rows * (call.outputIds != nullptr ? call.map.topk : 1) * int64_t{sizeof(float)});
  fillWords<int64_t>(call.outputIds, rows * call.map.topk, -1);
}

template <bool kComputes>
void runDispatch(const DispatchCall& call) {
  const Pipe pipe(call, Operation::kDispatch);
  if (lane().failedAtEntry == 0) {
    moveRows<kComputes>(call, pipe);
    if (hw::block() == NBLOCKS - 1) {
      writeCounters(spec::kDispatchWarps, call.map, call.counters);
      uncountDroppedRows(spec::kDispatchWarps, call.map, ownSeat(call.peers), call.counters);
    }
  }
  hw::syncBlock();
  if (hw::warp() != 0) return;
  if (lane().writer && leadsWarp()) endWriting(call.peers);
  endCall(call.peers, pipe.completed(), [&] { clearOutputs(call); });
  if (call.signal.flags != nullptr) raiseSignal(call);
}

}  // namespace

// Quantizing and weighing need more registers than copying, so they have an entry of their own.
LANEWAY_KERNEL(dispatch, spec::kDispatchWarps, DispatchCall) { runDispatch<false>(call); }
LANEWAY_KERNEL(dispatch_computing, spec::kDispatchWarps, DispatchCall) { runDispatch<true>(call); }

}  // namespace laneway::ht
