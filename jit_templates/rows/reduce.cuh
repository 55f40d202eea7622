// Summing rows: any number of loads, one store. Sums are in fp32, in the order of the terms, and rounded once.
#pragma once

#include "jit_templates/group/threads.cuh"
#include "spec.h"

namespace laneway {

// A sum beyond the format becomes its largest finite value. NaN fails both tests and stays.
constexpr float clip(float sum, float largest) {
  if (sum > largest) return largest;
  return sum < -largest ? -largest : sum;
}

// A format says how to widen and narrow the elements in one 32-bit word, and how to add two such words. That gives the
// same bits as adding in fp32 and narrowing, since fp32 has over twice the digits of a 16-bit format.
struct Bf16 {
  static constexpr int kPerWord = 2;
  static constexpr float kLargest = 0x1.FEp127F;
  static float widen(uint32_t word, int half) { return hw::bitCast<float>(half == 0 ? word << 16 : word & 0xFFFF0000); }
  static uint32_t narrow(const float* sums) { return hw::packBf16(sums[0], sums[1]); }
  static uint32_t add(uint32_t a, uint32_t b) { return hw::addBf16(a, b); }
};

struct Fp16 {
  static constexpr int kPerWord = 2;
  static constexpr float kLargest = 65504.0F;
  static float widen(uint32_t word, int half) { return hw::widenFp16(static_cast<uint16_t>(word >> 16 * half)); }
  static uint32_t narrow(const float* sums) { return hw::packFp16(sums[0], sums[1]); }
  static uint32_t add(uint32_t a, uint32_t b) { return hw::addFp16(a, b); }
};

struct Fp32 {
  static constexpr int kPerWord = 1;
  static float widen(uint32_t word, int /*half*/) { return hw::bitCast<float>(word); }
  static uint32_t narrow(const float* sums) { return hw::bitCast<uint32_t>(sums[0]); }
  static uint32_t add(uint32_t a, uint32_t b) { return hw::bitCast<uint32_t>(widen(a, 0) + widen(b, 0)); }
};

template <class Format>
float elementOf(const hw::Vector& vector, int element) {
  return Format::widen(vector.words[element / Format::kPerWord], element % Format::kPerWord);
}

// The running sums of one vector. They start at +0, so adding a vector of zeros never changes a bit.
template <class Format>
class VectorSum {
 public:
  static constexpr int kElements = 4 * Format::kPerWord;

  // Adds `weight` times `valueOf(element)` to each sum.
  template <class ValueOf>
  void add(float weight, ValueOf valueOf) {
    LANEWAY_UNROLL
    for (int element = 0; element < kElements; ++element) {
      sums_[element] = hw::multiplyAdd(valueOf(element), weight, sums_[element]);
    }
  }
  void add(float weight, const hw::Vector& term) {
    add(weight, [&](int element) { return elementOf<Format>(term, element); });
  }

  // Only the 16-bit formats clip.
  hw::Vector rounded(bool clips = spec::kClip) const {
    hw::Vector result;
    LANEWAY_UNROLL
    for (int word = 0; word < 4; ++word) {
      float pair[]{sums_[word * Format::kPerWord], sums_[(word + 1) * Format::kPerWord - 1]};
      if constexpr (Format::kPerWord == 2) {
        for (float& sum : pair) sum = clips ? clip(sum, Format::kLargest) : sum;
      }
      result.words[word] = Format::narrow(pair);
    }
    return result;
  }

 private:
  float sums_[kElements] = {};
};

struct AddPlain {
  template <class Sum>
  void operator()(Sum& sum, float weight, const hw::Vector& loaded) const {
    sum.add(weight, loaded);
  }
};

// Adds from 1 to `kCount` terms from `first`, whose loads are all in flight at once.
template <int kCount, class Sum, class OffsetOf, class Load, class Weigh, class Add>
void addTerms(Sum (&sums)[kVectorsPerThread], int first, int terms, OffsetOf offsetOf, Load load, Weigh weigh,
              Add add) {
  // Left undefined, these would be taken for live all through the loops around, and spill.
  hw::Vector loaded[kCount][kVectorsPerThread] = {};
  decltype(weigh(0)) weights[kCount];
  LANEWAY_UNROLL
  for (int term = 0; term < kCount; ++term) {
    if (term != 0 && first + term >= terms) break;
    LANEWAY_UNROLL
    for (int vector = 0; vector < kVectorsPerThread; ++vector)
      loaded[term][vector] = load(first + term, offsetOf(vector));
    weights[term] = weigh(first + term);
  }
  LANEWAY_UNROLL
  for (int term = 0; term < kCount; ++term) {
    if (term != 0 && first + term >= terms) break;
    LANEWAY_UNROLL
    for (int vector = 0; vector < kVectorsPerThread; ++vector) add(sums[vector], weights[term], loaded[term][vector]);
  }
}

// Sums bytes `begin` to `end` of `terms` rows over the warp. `load(term, offset)` gives a vector of a row, `add` adds
// it with `weigh(term)`, and `store(offset, vector)` takes a result. A thread has the loads of `kTerms` rows in flight.
// Before those come `kFirstTerms` rows, which can be more, since no sums take registers yet.
template <class Format, int kTerms, int kFirstTerms = 0, class Load, class Weigh, class Store, class Add = AddPlain>
void reduce(int terms, uint32_t begin, uint32_t end, Load load, Weigh weigh, Store store, Add add = {}) {
  constexpr uint32_t kStride = hw::kWarpWidth * kVectorBytes;
  LANEWAY_ROLLED
  for (uint32_t at = begin + hw::thread() * kVectorBytes; at < end; at += kVectorsPerThread * kStride) {
    // A vector beyond the end repeats the first, which costs less than a branch around each load.
    const auto offsetOf = [&](int vector) { return at + vector * kStride < end ? at + vector * kStride : at; };
    VectorSum<Format> sums[kVectorsPerThread];
    if constexpr (kFirstTerms != 0) {
      if (terms != 0) addTerms<kFirstTerms>(sums, 0, terms, offsetOf, load, weigh, add);
    }
    LANEWAY_ROLLED
    for (int first = kFirstTerms; first < terms; first += kTerms)
      addTerms<kTerms>(sums, first, terms, offsetOf, load, weigh, add);
    LANEWAY_UNROLL
    for (int vector = 0; vector < kVectorsPerThread; ++vector) {
      if (at + vector * kStride < end) store(at + vector * kStride, sums[vector].rounded());
    }
  }
}

}  // namespace laneway
