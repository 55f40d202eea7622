// Quantizing BF16 rows and summing quantized ones, with any codec.
#pragma once

#include "jit_templates/rows/fp8.cuh"
#include "jit_templates/rows/nvfp4.cuh"

namespace laneway {

// `load(offset)` gives a vector of the BF16 input, and `store(offset, word)` takes a word of any type. All calls are
// collective over the warp.
template <FormatId kId>
struct Quantizer : Codec<kId> {
  using Own = Codec<kId>;
  using Codes = Own::Codes;
  static constexpr RowFormat format() { return formatOf(kId); }

  // A thread has the loads of `kPasses` units in flight. It stores whole units, also at the end of the row.
  template <int kPasses, class Load, class StoreValues, class StoreScale>
  static void encode(uint32_t values, float rowScale, bool roundScales, Load load, StoreValues storeValues,
                     StoreScale storeScale) {
    struct alignas(2 * sizeof(Codes)) UnitCodes {
      Codes halves[2];
    };
    constexpr uint32_t kStride = hw::kWarpWidth * kUnitValues;
    LANEWAY_ROLLED
    for (uint32_t first = 0; first < values; first += kPasses * kStride) {
      const auto startOf = [&](int pass) { return first + pass * kStride + hw::thread() * kUnitValues; };
      Unit units[kPasses];
      float largest[kPasses];
      LANEWAY_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) loadUnit(units[pass], startOf(pass), values, load);
      LANEWAY_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) largest[pass] = Own::largestIn(units[pass]);
      spreadOverBlocks(largest);
      LANEWAY_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint32_t start = startOf(pass);
        if (start >= values) continue;
        const auto [bits, factor] = Own::scaleFor(largest[pass], rowScale, roundScales);
        storeValues(format().valueBytes(start),
                    UnitCodes{{Own::narrow(units[pass][0], factor), Own::narrow(units[pass][1], factor)}});
        if (start % format().block != 0) continue;
        if constexpr (format().scale == ScaleType::kFp32) {
          storeScale(format().scaleBytes(start), bits);
        } else {
          storeScale(format().scaleBytes(start), static_cast<uint8_t>(bits));
        }
      }
    }
  }

  // Writes a span of a BF16 row of `rowBytes` into its record. Offsets of the input are in the span.
  template <int kPasses, class Load, class Store>
  static void encodeRecord(uint32_t rowBytes, Span span, float rowScale, Load load, Store store) {
    const uint32_t first = span.offset / 2;
    if (format().hasRowScale && first == 0 && leadsWarp()) store(format().rowScaleOffset(rowBytes / 2), rowScale);
    const uint32_t scales = format().scalesOffset(rowBytes / 2) + format().scaleBytes(first);
    encode<kPasses>(
        span.bytes / 2, rowScale, false, load,
        [&](uint32_t offset, auto codes) { store(format().valueBytes(first) + offset, codes); },
        [&](uint32_t offset, auto scale) { store(scales + offset, scale); });
  }

  // The largest size in those blocks that are finite, for `rowScaleFor`.
  template <class Load>
  static float largestFinite(uint32_t values, Load load) {
    static_assert(format().block == kUnitValues);
    float largest = 0;
    warpFor(static_cast<int>(divideUp(values, kUnitValues)), [&](int index) {
      Unit unit;
      loadUnit(unit, index * kUnitValues, values, load);
      if (const float size = Own::largestIn(unit); isFinite(size)) largest = greater(largest, size);
    });
    return hw::bitCast<float>(warpMax(hw::bitCast<uint32_t>(largest)));  // sizes are ordered as their bits are
  }

  // For any one thread.
  static Addend addendOf(const char* record, uint32_t rowBytes, float weight) {
    if (!format().hasRowScale) return {record, weight};
    const float inverse =
        1 / hw::loadPeer(reinterpret_cast<const float*>(record + format().rowScaleOffset(rowBytes / 2)));
    return {record, weight, isFinite(inverse) ? inverse : 1};
  }

  // Listed records of BF16 rows of `rowBytes`, for `reduce`.
  struct Terms {
    struct Loaded {
      Codes codes;
      uint32_t scale;
    };
    const Addend* list;
    int count;
    uint32_t rowBytes;

    Loaded load(int term, uint32_t offset) const {
      static_assert(format().scale != ScaleType::kFp32);
      const auto* record = reinterpret_cast<const uint8_t*>(list[term].row);
      return {hw::loadPeer(reinterpret_cast<const Codes*>(record) + offset / kVectorBytes),
              hw::loadPeer(record + format().scalesOffset(rowBytes / 2) + offset / 2 / format().block)};
    }
    void add(VectorSum<Bf16>& sum, int term, const Loaded& loaded) const {
      const float scale = Own::widenScale(loaded.scale) * (format().hasRowScale ? list[term].inverseScale : 1);
      sum.add(scale * list[term].weight, [&](int value) { return Own::widen(loaded.codes, value); });
    }
  };

 private:
  // Beyond the row it repeats the last vector, which changes no block's largest size.
  template <class Load>
  static void loadUnit(Unit& unit, uint32_t start, uint32_t values, Load load) {
    unit[0] = load(lesser(2 * start, 2 * values - kVectorBytes));
    unit[1] = load(lesser(2 * start + kVectorBytes, 2 * values - kVectorBytes));
  }

  // Unit `pass * kWarpWidth + thread` brings its largest size and gets that of its block.
  template <int kPasses>
  static void spreadOverBlocks(float (&largest)[kPasses]) {
    LANEWAY_UNROLL
    for (int bit = 1; bit * kUnitValues < format().block; bit *= 2) {
      LANEWAY_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const float other =
            bit < hw::kWarpWidth ? partnersValue(largest[pass], bit) : largest[pass ^ bit / hw::kWarpWidth];
        largest[pass] = greater(largest[pass], other);
      }
    }
  }
};

// Calls `use(Quantizer<id>{})`. With `kCombining`, only the formats that combine are compiled.
template <bool kCombining, int kFirst = 1, class Use>
void withQuantizer(FormatId id, Use use) {
  constexpr auto kId = static_cast<FormatId>(kFirst);
  if constexpr (kId != FormatId::kEnd) {
    if constexpr (!kCombining || formatOf(kId).combines) {
      if (id == kId) return use(Quantizer<kId>{});
    }
    withQuantizer<kCombining, kFirst + 1>(id, use);
  }
}

// Quantizes those values of a dispatch's row that become a span of it. Offsets are in the span and in its scales.
template <class StoreValues, class StoreScale>
void quantizeSpan(const Quantization& quantization, const char* row, Span span, StoreValues storeValues,
                  StoreScale storeScale) {
  withQuantizer</*kCombining=*/false>(quantization.format, [&]<class Chosen>(Chosen) {
    constexpr RowFormat kFormat = Chosen::format();
    const uint32_t first = kFormat.valuesIn(span.offset);
    Chosen::template encode<4>(
        kFormat.valuesIn(span.bytes), kFormat.hasRowScale ? *quantization.rowScale : 1, quantization.roundScales,
        [&](uint32_t offset) { return hw::loadVector(row + 2 * first + offset, hw::Use::kOnce); }, storeValues,
        storeScale);
  });
}

}  // namespace laneway
