// The backward pass of a weighted combine, which is a dispatch of the sum's gradient with another ending. A row's
// gradient is that times its weight, and the weight's gradient is the dot product of that with the row.
#pragma once

#include "jit_templates/ht/delivery.cuh"
#include "jit_templates/rows/reduce.cuh"

namespace laneway::ht {

// Collective over the warp. Writes `weight` times the tile to `output`, and returns this thread's part of the tile's
// dot product with `forward`. The output may be `forward` itself.
template <class Element>
float weighTile(const char* tile, const char* forward, char* output, uint32_t bytes, float weight) {
  constexpr int kVectors = 4;
  constexpr uint32_t kStride = hw::kWarpWidth * kVectorBytes;
  constexpr uint32_t kRoundBytes = kVectors * kStride;
  float product = 0;
  LANEWAY_ROLLED
  for (uint32_t first = hw::thread() * kVectorBytes; first < bytes; first += kRoundBytes) {
    hw::Vector rows[kVectors];
    // Prefetching whole rows would push the rings out of L2.
    const uint32_t ahead = first + kRoundBytes * (first == 0 ? 1 : 2);
    if (leadsWarp() && ahead < bytes)
      hw::prefetch(forward + ahead, lesser(first + 3 * kRoundBytes, bytes) - ahead, hw::Use::kOnce);
    LANEWAY_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      if (first + vector * kStride < bytes)
        rows[vector] = hw::loadVector(forward + first + vector * kStride, hw::Use::kOnce);
    }
    LANEWAY_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const uint32_t at = first + vector * kStride;
      if (at >= bytes) break;
      const hw::Vector gradient = *reinterpret_cast<const hw::Vector*>(tile + at);
      VectorSum<Element> weighted;
      weighted.add(weight, gradient);
      // Never clipped, since loss scaling looks for gradients that overflow.
      hw::storeVector(output + at, weighted.rounded(/*clips=*/false), hw::Use::kOnce);
      LANEWAY_UNROLL
      for (int element = 0; element < VectorSum<Element>::kElements; ++element) {
        product =
            hw::multiplyAdd(elementOf<Element>(gradient, element), elementOf<Element>(rows[vector], element), product);
      }
    }
  }
  return product;
}

// Like `deliver`, with the whole warp on one record. One warp must get all tiles of a row, so that its dot product has
// one order.
inline void deliverGradients(const DispatchCall& call, Copy& copy, const Tray& tray, const Tile& tile,
                             Arrival arrival) {
  if (arrival.dropped) copy.clear(tray.tile(), call.tiling.recordBytes, Sharer::among(1));
  dealRows(call, tray.columns(), arrival, Sharer::alone(), [&](int32_t row) {
    const char* forward = tileIn(call.forwardRows, call.tiling, row, tile);
    char* output = tileIn(call.output.data, call.tiling, row, tile);
    const float weight = call.forwardWeights[row];
    float product = 0;
    if (arrival.dropped) {
      copy.store(onceForWarp({output, tray.tile(), tile.bytes}), hw::Use::kOnce);
    } else if (call.dtype == Dtype::kBf16) {
      product = weighTile<Bf16>(tray.tile(), forward, output, tile.bytes, weight);
    } else if (call.dtype == Dtype::kFp16) {
      product = weighTile<Fp16>(tray.tile(), forward, output, tile.bytes, weight);
    } else {
      product = weighTile<Fp32>(tray.tile(), forward, output, tile.bytes, weight);
    }
    LANEWAY_UNROLL
    for (int bit = 1; bit < hw::kWarpWidth; bit *= 2) product += partnersValue(product, bit);
    if (leadsWarp()) call.outputWeights[row] = product + (tile.index == 0 ? 0 : call.outputWeights[row]);
  });
}

}  // namespace laneway::ht
