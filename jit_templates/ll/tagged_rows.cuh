// Sending the rows of a small batch as they are, with tags.
//
// The time of such a call is that of its longest chain of instructions and loads. So many warps each take a small
// piece, and have it and its receivers in hand before the call's number is known.
#pragma once

#include "jit_templates/ll/batch_order.cuh"

namespace laneway::ll {

// The bytes that cross a link for that many in vectors, and that many single ones.
constexpr uint32_t bytesWithTags(uint32_t vectorBytes, uint32_t singleBytes = 0) {
  return vectorBytes + vectorBytes / 4 + 4 * singleBytes;
}

// All calls are collective over the warp.
class TaggedRows {
 public:
  // It loads nothing unless the batch may have tags.
  TaggedRows(const DispatchCall& call, const BatchOrder& order)
      : call_(call), order_(order), part_(call.tokenPart), ranks_(warpList<int32_t>(call.map.topk)) {
    const Share& share = order.share();
    if (!kMayTag || call.tokens > call.taggedTokens || share.tokens == 0 || Lane::warp() >= kSenders) return;
    const Span span = share.partOf(0, roundUp(part_.rowBytes, kThreadsPerWarp * kVectorBytes), part_.rowBytes);
    first_ = span.offset + Lane::warp() * kPieceBytes;
    end_ = span.offset + span.bytes;
    if (first_ >= end_) return;
    load(share.first, first_);
    listRanks(share.first);
  }

  void send() {
    const Share& share = order_.share();
    LANEWAY_ROLLED
    for (int token = share.first; first_ < end_ && token < share.first + share.tokens; ++token) {
      if (token != share.first) listRanks(token);
      LANEWAY_ROLLED
      for (uint32_t at = first_; at < end_; at += kSenders * kPieceBytes) {
        if (token != share.first || at != first_) load(token, at);
        post(token, at);
      }
    }
    if (call_.scalePart.rowBytes != 0 && Lane::warp() == kSenders && share.index() == 0) postScales();
  }

 private:
  // The other warps count, and send the picks and the flags.
  static constexpr int kSenders = kWarps - 4;
  static constexpr int kVectors = 2;
  static constexpr uint32_t kStride = hw::kWarpWidth * kVectorBytes;
  static constexpr uint32_t kPieceBytes = kVectors * kStride;

  void listRanks(int token) {
    hw::syncWarp();
    copies_ = order_.listVisits(token, ranks_, [](int rank) { return rank; });
  }
  void pace(uint32_t bytes) const {
    warpFor(spec::kPaced ? copies_ : 0, [&](int copy) { bookStores(call_, ranks_[copy], bytes); });
    paceTagged();
  }

  void load(int token, uint32_t piece) {
    const uint32_t at = piece + hw::thread() * kVectorBytes;
    LANEWAY_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      if (part_.input.movesByVectors() && at + vector * kStride < end_)
        held_[vector] = hw::loadVector(part_.input.denseRow(token) + at + vector * kStride, hw::Use::kOnce);
    }
  }

  void post(int token, uint32_t piece) const {
    const Span span{piece, lesser(kPieceBytes, end_ - piece)};
    const uint64_t record = taggedRecordAt(call_, call_.peers.rank, token);
    const uint32_t at = piece + hw::thread() * kVectorBytes;
    const uint32_t own = tag();
    pace(bytesWithTags(span.bytes));
    LANEWAY_ROLLED
    for (int copy = 0; !part_.input.movesByVectors() && copy < copies_; ++copy)
      postWords(part_.input, token, span, exchange().controls[ranks_[copy]] + record, /*asVectors=*/true);
    LANEWAY_ROLLED
    for (int copy = 0; part_.input.movesByVectors() && copy < copies_; ++copy) {
      const Place place = Place::ofByte(exchange().controls[ranks_[copy]] + record, at);
      LANEWAY_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        if (at + vector * kStride < end_) postVector(place.after(vector), held_[vector], own);
      }
    }
  }

  void postScales() {
    const Share& share = order_.share();
    const Part& scales = call_.scalePart;
    LANEWAY_ROLLED
    for (int token = share.first; token < share.first + share.tokens; ++token) {
      listRanks(token);
      pace(bytesWithTags(0, scales.rowBytes));
      const uint64_t offset = taggedRecordAt(call_, call_.peers.rank, token) + call_.tagged.scales;
      Sharer::alone().deal(copies_, [&](int copy) {
        postWords(scales.input, token, {0, scales.rowBytes}, exchange().controls[ranks_[copy]] + offset,
                  /*asVectors=*/false);
      });
    }
  }

  const DispatchCall& call_;
  const BatchOrder& order_;
  const Part& part_;
  int32_t* ranks_;
  int copies_ = 0;
  // This warp's first piece of each row, and the end of the lane's share of it.
  uint32_t first_ = 0;
  uint32_t end_ = 0;
  hw::Vector held_[kVectors] = {};
};

}  // namespace laneway::ll
