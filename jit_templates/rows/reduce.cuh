// Summing rows: any number of loads, one store. Sums are in fp32, in the order of the terms, and rounded once.
#pragma once

#include "jit_templates/group/threads.cuh"
#include "jit_templates/rows/format.h"
#include "spec.h"

namespace laneway {

// A sum beyond the dtype becomes its largest finite value. NaN fails both tests and stays.
constexpr float clip(float sum, float largest) {
  if (sum > largest) return largest;
  return sum < -largest ? -largest : sum;
}

// A dtype says how to widen and narrow the elements in one 32-bit word, and how to add two such words. That gives the
// same bits as adding in fp32 and narrowing, since fp32 has over twice the digits of a 16-bit dtype.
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

template <class Element>
float elementOf(const hw::Vector& vector, int element) {
  return Element::widen(vector.words[element / Element::kPerWord], element % Element::kPerWord);
}

// The running sums of one vector. They start at +0, so adding a vector of zeros never changes a bit.
template <class Element>
class VectorSum {
 public:
  static constexpr int kElements = 4 * Element::kPerWord;

  // Adds `weight` times `valueOf(element)` to each sum.
  template <class ValueOf>
  void add(float weight, ValueOf valueOf) {
    LANEWAY_UNROLL
    for (int element = 0; element < kElements; ++element) {
      sums_[element] = hw::multiplyAdd(valueOf(element), weight, sums_[element]);
    }
  }
  void add(float weight, const hw::Vector& term) {
    add(weight, [&](int element) { return elementOf<Element>(term, element); });
  }

  // Only the 16-bit dtypes clip.
  hw::Vector rounded(bool clips = spec::kClip) const {
    hw::Vector result;
    LANEWAY_UNROLL
    for (int word = 0; word < 4; ++word) {
      float pair[]{sums_[word * Element::kPerWord], sums_[(word + 1) * Element::kPerWord - 1]};
      if constexpr (Element::kPerWord == 2) {
        for (float& sum : pair) sum = clips ? clip(sum, Element::kLargest) : sum;
      }
      result.words[word] = Element::narrow(pair);
    }
    return result;
  }
  // The same, and the sums start again.
  hw::Vector taken() {
    const hw::Vector result = rounded();
    *this = {};
    return result;
  }

 private:
  float sums_[kElements] = {};
};

// The terms of a sum are a type with a `count`, a `load(term, offset)` of what a vector of the result takes from one
// row, and an `add(sum, term, loaded)`. These are listed rows of the result's own dtype.
template <class Element>
struct PlainTerms {
  const Addend* list;
  int count;

  hw::Vector load(int term, uint32_t offset) const { return hw::loadVector(list[term].row + offset, hw::Use::kOnce); }
  void add(VectorSum<Element>& sum, int term, const hw::Vector& loaded) const { sum.add(list[term].weight, loaded); }
};

// Adds from 1 to `kCount` terms from `first`, whose loads are all in flight at once.
template <int kCount, class Sum, class Terms, class OffsetOf>
void addTerms(Sum (&sums)[kVectorsPerThread], const Terms& terms, int first, OffsetOf offsetOf) {
  // Left undefined, these would be taken for live all through the loops around, and spill.
  decltype(terms.load(0, 0)) loaded[kCount][kVectorsPerThread] = {};
  LANEWAY_UNROLL
  for (int term = 0; term < kCount; ++term) {
    if (term != 0 && first + term >= terms.count) break;
    LANEWAY_UNROLL
    for (int vector = 0; vector < kVectorsPerThread; ++vector)
      loaded[term][vector] = terms.load(first + term, offsetOf(vector));
  }
  LANEWAY_UNROLL
  for (int term = 0; term < kCount; ++term) {
    if (term != 0 && first + term >= terms.count) break;
    LANEWAY_UNROLL
    for (int vector = 0; vector < kVectorsPerThread; ++vector)
      terms.add(sums[vector], first + term, loaded[term][vector]);
  }
}

// Sums a span of `terms`, and then of any `more`, over the warp. `store(offset, vector)` takes the results. A thread
// has the loads of `kTerms` rows in flight. Before those come `kFirstTerms` rows, which can be more, since no sums take
// registers yet.
template <class Element, int kTerms, int kFirstTerms = 0, class Store, class Terms, class... More>
void reduce(Span span, Store store, const Terms& terms, const More&... more) {
  constexpr uint32_t kStride = hw::kWarpWidth * kVectorBytes;
  const uint32_t end = span.offset + span.bytes;
  LANEWAY_ROLLED
  for (uint32_t at = span.offset + hw::thread() * kVectorBytes; at < end; at += kVectorsPerThread * kStride) {
    // A vector beyond the end repeats the first, which costs less than a branch around each load.
    const auto offsetOf = [&](int vector) { return at + vector * kStride < end ? at + vector * kStride : at; };
    VectorSum<Element> sums[kVectorsPerThread];
    const auto addFrom = [&](int first, const auto& some) {
      LANEWAY_ROLLED
      for (; first < some.count; first += kTerms) addTerms<kTerms>(sums, some, first, offsetOf);
    };
    if constexpr (kFirstTerms != 0) {
      if (terms.count != 0) addTerms<kFirstTerms>(sums, terms, 0, offsetOf);
    }
    addFrom(kFirstTerms, terms);
    (addFrom(0, more), ...);
    LANEWAY_UNROLL
    for (int vector = 0; vector < kVectorsPerThread; ++vector) {
      if (at + vector * kStride < end) store(at + vector * kStride, sums[vector].rounded());
    }
  }
}

}  // namespace laneway
