// The kinds of rows that a dispatch moves, each with a kernel of its own. A kind says how a stager fills a tray with
// one of its rank's tiles, and which jobs a puller takes.
#pragma once

#include "jit_templates/ht/gradient.cuh"
#include "jit_templates/ht/walk.cuh"
#include "jit_templates/rows/quantized.cuh"

namespace laneway::ht {

// Tokens and any scales as they are, if all of them move by vectors.
struct Copied {
  static constexpr bool kAnyLayout = false;
  static void beginFilling(const DispatchCall& call, Copy& copy, const Tray& tray, const Tile& tile) {
    const Span scales = scalesOf(call.tiling, tile);
    beginLoads(call, copy, tray, tile, scales.bytes);
    copy.load(onceForWarp({tray.scales(), call.inputScales.denseRow(tile.token) + scales.offset, scales.bytes}),
              hw::Use::kOnce);
  }
  static void endFilling(const DispatchCall& /*call*/, Copy& copy, const Tray& /*tray*/, const Tile& /*tile*/) {
    copy.endLoads();
  }
  // The stager delivers the tokens that its own rank needs, from the same tray.
  static constexpr Skipped kSkipped = Skipped::kSelf;
  static int keeper(const DispatchCall& /*call*/) { return -1; }

  static void beginLoads(const DispatchCall& call, Copy& copy, const Tray& tray, const Tile& tile, uint32_t moreBytes) {
    copy.reclaim();
    copy.beginLoads(leadsWarp() ? tile.bytes + moreBytes : 0);
    copy.load(onceForWarp({tray.tile(), tileIn(call.input, call.tiling, tile.token, tile), tile.bytes}),
              hw::Use::kOnce);
  }
};

// Tokens that the stager quantizes, or that the caller has, with scales in any layout.
struct Quantized : Copied {
  static constexpr bool kAnyLayout = true;
  static const char* inputOf(const DispatchCall& call, const Tile& tile) {
    return call.input + (static_cast<uint64_t>(tile.token) * call.tiling.rowBytes << call.quantization.inputShift);
  }
  static void beginFilling(const DispatchCall& call, Copy& copy, const Tray& tray, const Tile& tile) {
    if (call.quantization.format == FormatId::kPlain) return beginLoads(call, copy, tray, tile, 0);
    // Prefetching further ahead than this pushes the rings out of L2.
    const int shift = call.quantization.inputShift;
    if (leadsWarp() && tile.bytes != 0)
      hw::prefetch(inputOf(call, tile) + (tile.offset << shift), tile.bytes << shift, hw::Use::kOnce);
    copy.reclaim();
  }
  static void endFilling(const DispatchCall& call, Copy& copy, const Tray& tray, const Tile& tile) {
    if (call.quantization.format != FormatId::kPlain)
      return quantizeSpan(call.quantization, inputOf(call, tile), tile, storingAt(tray.tile()),
                          storingAt(tray.scales()));
    gather(call.inputScales, tile.token, scalesOf(call.tiling, tile), storingAt(tray.scales()));
    copy.endLoads();
  }
};

// The gradient of a weighted combine's sums, which has a delivery of its own; see gradient.cuh.
struct Gradients : Copied {
  static constexpr Skipped kSkipped = Skipped::kNone;
  static int keeper(const DispatchCall& call) {
    return call.tiling.tiles > 1 ? Lane::warp() - call.crew.producers : -1;
  }
  static void deliverBundle(const DispatchCall& call, Copy& copy, const Tray& first, const Bundle& bundle) {
    LANEWAY_ROLLED
    for (int holder = 0; holder < bundle.jobs; ++holder) {
      const Job job{hw::shuffle(bundle.job.step, holder), 0, hw::shuffle(bundle.job.entry, holder)};
      deliverGradients(call, copy, first.of(holder), tileAt(call.tiling, job.step), job.arrival());
    }
  }
};

// Fills the tray with the record of one of this rank's tiles, and with the token's columns.
template <class Rows>
void makeRecord(const DispatchCall& call, Copy& copy, const Tray& tray, const Tile& tile) {
  Rows::beginFilling(call, copy, tray, tile);
  // One loop, so that both loads are in flight at once.
  warpFor(needsColumns(call, tile) ? call.map.topk : 0, [&](int column) {
    const int32_t entry = hw::loadEntry(columnsOf(call.map, ownSeat(call.peers), tile.token) + column);
    if (carriesWeights(call.tiling, tile))
      tray.weights()[column] = call.inputWeights[tile.token * call.map.topk + column];
    tray.columns()[column] = entry;
  });
  Rows::endFilling(call, copy, tray, tile);
  Copy::seal();
}

}  // namespace laneway::ht
