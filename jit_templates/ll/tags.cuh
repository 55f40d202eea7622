// Data that announces itself. The rows of a small batch need no fence, since every word of them has the call's tag.
//
// A vector travels as two words that are each atomic: a head with 14 of its bytes, and a tail with the other two. Both
// have the tag, which is the low half of the call's number. So any bits can be carried, and nothing is restored. The
// banks hold nothing but heads and tails, each kind in fixed places, so stale data is never taken for a tag.
//
// Tags repeat after 65536 calls. The first two of each such round use none and sweep the two banks instead, so a tag
// that was left behind is gone before it is due again.
//
// Only a call that is one kernel has tags, so its peers have ended the call before last. Groups with masks have none,
// since only there can a writer be late, and a lost rank's rows must count all or not at all.
#pragma once

#include "jit_templates/ll/members.cuh"
#include "jit_templates/rows/strided.cuh"

namespace laneway::ll {

constexpr uint32_t kTagMask = 0xFFFF;

inline uint32_t tag() { return exchange().call & kTagMask; }
constexpr bool sweeps(uint32_t call) { return (call & kTagMask) < kTagBanks; }
// Whether the rows of a home with this batch have tags, on their way out and back.
inline bool isTagged(int32_t batch) { return kMayTag && batch <= exchange().taggedTokens; }

// The offset in the group's window of this call's bank.
inline uint64_t tagBankAt(const ExchangeCall& call) {
  return call.control.tags + exchange().call % kTagBanks * call.control.tagBankBytes;
}
inline char* tagBankOn(const ExchangeCall& call, int rank) { return exchange().controls[rank] + tagBankAt(call); }

// Collective over the lane, before its flags.
inline void sweepTags(const ExchangeCall& call) {
  if (!kMayTag || !sweeps(exchange().call)) return;
  auto* vectors = reinterpret_cast<hw::Vector*>(tagBankOn(call, call.peers.rank));
  const Run run = Lane::runOf(static_cast<int>(call.control.tagBankBytes / kVectorBytes));
  Lane::deal(run.tokens, [&](int index) { vectors[run.first + index] = {}; });
}

// Where the two words of a vector of a record lie. They may also hold a number or a byte.
class Place {
 public:
  Place(const char* record, uint32_t index)
      : block_(const_cast<char*>(record) + index / kHeadsInBlock * kTagBlockBytes), index_(index % kHeadsInBlock) {}
  static Place ofByte(const char* record, uint32_t offset) { return {record, offset / kVectorBytes}; }
  // The offset of a head in its record.
  static uint32_t headAt(uint32_t index) {
    return index / kHeadsInBlock * kTagBlockBytes + index % kHeadsInBlock * kVectorBytes;
  }

  // That of the same thread when the warp has gone on by whole passes, which is a constant distance.
  Place after(uint32_t passes) const { return {block_, index_ + passes * hw::kWarpWidth}; }
  hw::Vector* head() const { return reinterpret_cast<hw::Vector*>(block_) + index_; }
  uint32_t* tail() const { return reinterpret_cast<uint32_t*>(block_ + kHeadsInBlock * kVectorBytes) + index_; }

 private:
  char* block_;
  uint32_t index_;
};

// The rest is for each thread on its own.

inline void postVector(Place place, const hw::Vector& vector, uint32_t own = tag()) {
  const auto [first, second, third, last] = vector.words;
  hw::postWhole(place.head(), hw::Vector{{first, second, third, (last & ~kTagMask) | own}});
  hw::postWhole(place.tail(), last << 16 | own);
}
// A number takes a head.
inline hw::Vector headWith(uint64_t number) {
  return {{static_cast<uint32_t>(number), static_cast<uint32_t>(number >> 32), 0, tag()}};
}
inline void postNumber(char* record, uint32_t index, uint64_t number) {
  hw::postWhole(Place(record, index).head(), headWith(number));
}
// Each byte takes a tail, so that its reader may use words of another size.
template <class Word>
void postBytes(char* record, uint32_t offset, Word word) {
  LANEWAY_UNROLL
  for (uint32_t byte = 0; byte < sizeof(Word); ++byte)
    hw::postWhole(Place(record, offset + byte).tail(), (static_cast<uint32_t>(word) >> 8 * byte & 0xFF) << 16 | tag());
}

// Waits for the 32 bits of a head or a tail that hold its tag. Returns false if the group has failed.
inline LANEWAY_APART bool awaitTag(const ExchangeCall& call, const uint32_t* word, int sender) {
  const auto came = [&] { return (hw::pollWhole(word) & kTagMask) == tag(); };
  if (hw::peek(&exchange().lost) == 0 && awaitWhileAlive(call, sender, came)) return true;
  failGroup(call.peers, {IncidentKind::kTimeout, call.operation, sender, Lane::number(), exchange().call});
  hw::setBits(&exchange().lost, 1);
  return false;
}

// Calls `look()` until it returns true, which is soon unless a peer is late. Then `wait()` takes over, which has the
// deadline. Returns false if the group has failed.
template <class Look, class Wait>
bool awaitTags(Look look, Wait wait) {
  LANEWAY_ROLLED
  for (int polls = 1; !look(); ++polls) {
    if (polls < hw::kEagerPolls) {
      hw::spin();
    } else if (!wait()) {
      return false;
    }
  }
  return true;
}

// What a poll has found in the place of a vector.
class Sighting {
 public:
  Sighting() = default;
  explicit Sighting(Place place) : head_(hw::pollWhole(place.head())), tail_(hw::pollWhole(place.tail())) {}

  bool has(uint32_t wanted) const { return (((head_.words[3] ^ wanted) | (tail_ ^ wanted)) & kTagMask) == 0; }
  hw::Vector vector() const {
    return {{head_.words[0], head_.words[1], head_.words[2], (head_.words[3] & ~kTagMask) | tail_ >> 16}};
  }

 private:
  hw::Vector head_{};
  uint32_t tail_ = 0;
};

inline bool awaitVector(const ExchangeCall& call, Place place, int sender) {
  return awaitTag(call, &place.head()->words[3], sender) && awaitTag(call, place.tail(), sender);
}

// It is `otherwise` if the group has failed.
inline uint64_t takeNumber(const ExchangeCall& call, int sender, const char* record, uint32_t index,
                           uint64_t otherwise) {
  const hw::Vector* head = Place(record, index).head();
  hw::Vector found{};
  const bool came = awaitTags([&] { return ((found = hw::pollWhole(head)).words[3] & kTagMask) == tag(); },
                              [&] { return awaitTag(call, &head->words[3], sender); });
  return came ? uint64_t{found.words[1]} << 32 | found.words[0] : otherwise;
}

// These give anything if the group has failed. The first takes what `postBytes` has sent.
template <class Word>
Word takeBytes(const ExchangeCall& call, int sender, const char* record, uint32_t offset) {
  uint32_t word = 0;
  uint32_t missing = 0;
  const auto look = [&] {
    word = 0;
    missing = sizeof(Word);
    LANEWAY_UNROLL
    for (uint32_t byte = 0; byte < sizeof(Word); ++byte) {
      const uint32_t tail = hw::pollWhole(Place(record, offset + byte).tail());
      if ((tail & kTagMask) != tag()) missing = byte;
      word |= tail >> 16 << 8 * byte;
    }
    return missing == sizeof(Word);
  };
  awaitTags(look, [&] { return awaitTag(call, Place(record, offset + missing).tail(), sender); });
  return static_cast<Word>(word);
}
// The bits of a vector from a byte of it to the end of that 32-bit word.
inline uint32_t takeWordOfVector(const ExchangeCall& call, int sender, const char* record, uint32_t offset) {
  const Place place = Place::ofByte(record, offset);
  awaitVector(call, place, sender);
  const auto [first, second, third, last] = Sighting(place).vector().words;
  const uint32_t lower = offset % 8 < 4 ? first : second;
  const uint32_t upper = offset % 8 < 4 ? third : last;
  return (offset % kVectorBytes < 8 ? lower : upper) >> offset % 4 * 8;
}

// All further calls are collective over the warp.

// The vectors that a thread has in flight.
constexpr int kTaggedVectors = 8;

// Posts a span of a row of a tensor of any strides, as vectors with zeros beyond its end, or as single bytes.
inline LANEWAY_APART void postWords(const Strided& input, int row, Span span, char* record, bool asVectors) {
  if (!asVectors)
    return gather(input, row, span, [&](uint32_t offset, auto word) { postBytes(record, span.offset + offset, word); });
  warpFor(static_cast<int>(divideUp(span.bytes, kVectorBytes)), [&](uint32_t index) {
    const uint32_t offset = span.offset + index * kVectorBytes;
    hw::Vector vector{};
    LANEWAY_ROLLED
    for (uint32_t at = offset + kVectorBytes; at-- != offset;) {
      const uint32_t byte = at < input.rowBytes ? hw::loadPeer(reinterpret_cast<const uint8_t*>(input.at(row, at))) : 0;
      const auto [first, second, third, last] = vector.words;
      vector = {{first << 8 | byte, second << 8 | first >> 24, third << 8 | second >> 24, last << 8 | third >> 24}};
    }
    postVector(Place::ofByte(record, offset), vector);
  });
}

// Posts a span of a row of the caller's to a record.
inline void postSpan(const Strided& input, int row, Span span, char* record) {
  if (!input.movesByVectors()) return postWords(input, row, span, record, /*asVectors=*/true);
  constexpr uint32_t kStride = hw::kWarpWidth * kVectorBytes;
  const uint32_t end = span.offset + span.bytes;
  const uint32_t own = tag();
  LANEWAY_ROLLED
  for (uint32_t at = span.offset + hw::thread() * kVectorBytes; at < end; at += kTaggedVectors * kStride) {
    const char* from = input.denseRow(row) + at;
    hw::Vector held[kTaggedVectors] = {};
    LANEWAY_UNROLL
    for (int vector = 0; vector < kTaggedVectors; ++vector) {
      if (at + vector * kStride >= end) break;
      held[vector] = hw::loadVector(from + vector * kStride, hw::Use::kOnce);
    }
    const Place place = Place::ofByte(record, at);
    LANEWAY_UNROLL
    for (int vector = 0; vector < kTaggedVectors; ++vector) {
      if (at + vector * kStride >= end) break;
      postVector(place.after(vector), held[vector], own);
    }
  }
}

// Takes a span of vectors, or of single bytes, into the listed rows of a tensor of any strides.
inline LANEWAY_APART void takeWords(const ExchangeCall& call, int sender, const char* record, bool ofVectors,
                                    const Strided& output, Span span, const int32_t* rows, int copies) {
  scatter(
      output, span, Sharer::among(1),
      [&]<class Word>(uint32_t offset, Word) {
        return ofVectors ? static_cast<Word>(takeWordOfVector(call, sender, record, span.offset + offset))
                         : takeBytes<Word>(call, sender, record, span.offset + offset);
      },
      [&](auto use) { Sharer::alone().deal(copies, [&](int copy) { use(rows[copy]); }); });
}

// Takes what `postSpan` has sent into the caller's listed rows.
inline void takeSpan(const ExchangeCall& call, int sender, const char* record, const Strided& output, Span span,
                     const int32_t* rows, int copies) {
  if (!output.movesByVectors()) return takeWords(call, sender, record, /*ofVectors=*/true, output, span, rows, copies);
  constexpr uint32_t kStride = hw::kWarpWidth * kVectorBytes;
  const uint32_t end = span.offset + span.bytes;
  const uint32_t wanted = tag();
  LANEWAY_ROLLED
  for (uint32_t at = span.offset + hw::thread() * kVectorBytes; at < end; at += kTaggedVectors * kStride) {
    const Place place = Place::ofByte(record, at);
    Sighting found[kTaggedVectors];
    int missing = 0;
    const auto look = [&] {
      LANEWAY_UNROLL
      for (int vector = 0; vector < kTaggedVectors; ++vector)
        found[vector] = at + vector * kStride < end ? Sighting(place.after(vector)) : Sighting();
      missing = -1;
      LANEWAY_UNROLL
      for (int vector = 0; vector < kTaggedVectors; ++vector)
        missing = at + vector * kStride < end && !found[vector].has(wanted) ? vector : missing;
      return missing < 0;
    };
    const bool came = awaitTags(look, [&] { return awaitVector(call, place.after(missing), sender); });
    LANEWAY_ROLLED
    for (int copy = 0; came && copy < copies; ++copy) {
      char* target = output.denseRow(rows[copy]) + at;
      LANEWAY_UNROLL
      for (int vector = 0; vector < kTaggedVectors; ++vector) {
        if (at + vector * kStride >= end) break;
        hw::storeVector(target + vector * kStride, found[vector].vector(), hw::Use::kOnce);
      }
    }
  }
}

}  // namespace laneway::ll
