// Dispatch: stagers copy each token once into the ring at its home, and the ranks that need it pull it from there.
// Those in other teams pull it from their relay, to which the gateway has put it.
//
// In a direct call the stagers write each tile to its final rows instead. Only scales and weights then take the ring,
// and its flags say that the rows have landed.
#include "jit_templates/fp8.cuh"
#include "jit_templates/ht/arrivals.cuh"
#include "jit_templates/ht/counters.cuh"
#include "jit_templates/ht/gradient.cuh"
#include "jit_templates/ht/pipe.cuh"
#include "jit_templates/ht/signal.cuh"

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
  if (lane().direct) return {call.directRing, slot.scales(), bytes - tiling.tileBytes};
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
void makeRecord(const DispatchCall& call, Slot& slot, const Tile& tile) {
  const Tiling& tiling = call.tiling;
  const bool copies = !kComputes || call.fp8 == Fp8::kOff;
  const uint32_t scaleBytes = scalesOf(tiling, tile).bytes;
  // A quantized byte is two of the input. Prefetching further ahead than this pushes the rings out of L2.
  const char* input =
      call.input + (copies ? 1 : 2) * (static_cast<uint64_t>(tile.token) * tiling.rowBytes + tile.offset);
  if (!copies && leadsWarp() && tile.bytes != 0) hw::prefetch(input, 2 * tile.bytes, hw::Use::kOnce);
  Slot::beginLoads(copies ? tile.bytes + scaleBytes : 0, hw::Use::kOnce, [&](auto load) {
    if (!copies) return;
    load(slot.tile(), input, tile.bytes);
    load(slot.scales(), scalesIn(call.inputScales, tiling, tile.token, tile), scaleBytes);
  });
  if (carriesWeights(tiling, tile)) {
    const int topk = call.map.topk;
    warpFor(topk, [&](int column) { slot.weights()[column] = call.inputWeights[tile.token * topk + column]; });
  }
  fetchColumns(call, slot, ownSeat(call.peers), tile);
  if (!copies) quantizeTile(input, tile.bytes, call.fp8, slot.tile(), slot.scales());
  slot.endLoad();
  Slot::seal();
}

// Stores the tile to its row on each rank that the token visits. Each token starts with another, so that none is hot.
void pushTile(const DispatchCall& call, const Slot& slot, const Tile& tile) {
  const int terms = termsOf(call.map, 0, tile.token);
  LANEWAY_ROLLED
  for (int first = 0; first < terms; first += hw::kWarpWidth) {
    const int term = (tile.token + first + hw::thread()) % terms;
    const auto own = hw::bitCast<uint64_t>(offeredRow(call.tiling, visitOf(call.map, tile.token, term)));
    LANEWAY_ROLLED
    for (int holder = 0; holder < lesser(terms - first, hw::kWarpWidth); ++holder) {
      char* row = hw::bitCast<char*>(hw::shuffle(own, holder));
      if (row != nullptr) Slot::store(row + tile.offset, slot.tile(), tile.bytes, hw::Use::kOnce);
    }
  }
}

// Copies this rank's tokens into its ring. Those that it needs itself go to their rows from the same slot.
template <bool kComputes>
void stageTokens(const DispatchCall& call, const Pipe& pipe, Slot& slot, int stager) {
  const int self = ownSeat(call.peers);
  const uint32_t steps = stepsFor(call.tiling, call.tokens);
  pipe.reach(stager);
  for (uint32_t step = stager; step < steps; step += call.crew.producers) {
    const Tile tile = tileAt(call.tiling, step);
    const Arrival arrival = arrivalOf(call.map, self, tile.token);
    makeRecord<kComputes>(call, slot, tile);
    if (call.window != nullptr && !awaitGreetings(call)) return;
    if (!kAcrossTeams && lane().direct) pushTile(call, slot, tile);
    const Staged staged = stagedPart(call, slot, tile);
    if (staged.bytes != 0 && !pipe.awaitOwnRoom(staged.ring, step)) return;
    Slot::store(pipe.record(staged.ring, self, step), staged.inSlot, staged.bytes, hw::Use::kAgain);
    Slot::drain();
    // Finishing now saves the herald a release.
    pipe.reach(step + call.crew.producers < steps ? step + call.crew.producers : kFinished);
    if (arrival.row >= 0 && call.forwardRows == nullptr) deliver(call, slot, tile, arrival);
  }
  pipe.finish();
}

// Copies each token that this rank needs from the ring at its home to its final rows. The next job is found during the
// load, so that the credit goes out as soon as the ring has been read.
template <bool kComputes>
void pullRows(const DispatchCall& call, const Pipe& pipe, Slot& slot, int puller) {
  const bool weighs = kComputes && call.forwardRows != nullptr;
  Arrivals arrivals(call,
                    {puller, call.crew.consumers, weighs ? Own::kAll : Own::kNone, weighs && call.tiling.tiles > 1});
  Job next = arrivals.next();
  pipe.reach(next.step);
  while (next.step != kFinished) {
    const Job job = next;
    if (!pipe.awaitProduced(job.home, job.step)) return;
    const Staged staged = stagedPart(call, slot, job.tile);
    Slot::beginLoad(staged.inSlot, pipe.record(staged.ring, job.home, job.step), staged.bytes, hw::Use::kAgain);
    fetchColumns(call, slot, job.home, job.tile);
    next = arrivals.next();
    slot.endLoad();
    pipe.reach(next.step);
    weighs ? deliverGradients(call, slot, job.tile, job.arrival) : deliver(call, slot, job.tile, job.arrival);
  }
}

template <bool kComputes>
void moveRows(const DispatchCall& call, const Pipe& pipe) {
  const int warp = hw::warp();
  if (warp < call.crew.workers()) {
    Slot slot(call.tiling);
    if (pipe.role() == Pipe::Role::kProducer) {
      stageTokens<kComputes>(call, pipe, slot, warp);
    } else {
      pullRows<kComputes>(call, pipe, slot, warp - call.crew.producers);
    }
    zeroPadding(call, slot);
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
      uncountDroppedRows(spec::kDispatchWarps, call.map, call.counters);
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
