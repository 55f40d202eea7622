// What the host passes to the low-latency kernels.
#pragma once

#include "jit_templates/group/placement.h"
#include "jit_templates/rows/format.h"

namespace laneway::ll {

// At 128 registers a thread, a warp has a whole tile of a row, or a slice of eight rows, in flight at once.
constexpr int kWarps = 16;
constexpr uint32_t kLargestTile = 8 << 10;

// Offsets in the group's window.
struct ControlLayout {
  uint64_t clocks;        // Clock[lane]
  uint64_t earlierCalls;  // uint32_t[lane]: the number of the call before the clock's
  uint64_t flags;         // uint64_t[bank][sender][lane]
  uint64_t pulses;        // uint64_t[sender]
  uint64_t verdicts;      // uint64_t[sender]
  uint64_t cleaning;      // uint64_t[sender]
  uint64_t eras;          // uint64_t[sender]
  BatchWords batches;
  uint64_t tags;  // char[kTagBanks][tagBankBytes]; see tags.cuh
  uint32_t tagBankBytes;
  int32_t lanes;  // of the larger of dispatch and combine
};

// Tagged bytes lie in blocks: a head for each of a warp's vectors, and then their tails.
constexpr uint32_t kTagBanks = 2;
constexpr uint32_t kHeadsInBlock = kThreadsPerWarp;
constexpr uint32_t kTagBlockBytes = kHeadsInBlock * (kVectorBytes + sizeof(uint32_t));
// The room for that many vectors, or numbers that take a head each, or single bytes.
constexpr uint32_t taggedBytes(uint32_t items) { return divideUp(items, kHeadsInBlock) * kTagBlockBytes; }

// Dispatch and combine count their calls together. Each cleaning of the mask starts an era.
struct alignas(8) Clock {
  uint32_t call;
  uint32_t era;
};

// A window of banks, with a region for each sender in each. Across teams an outbox for each bank follows them.
struct InboxLayout {
  void* window;  // NCCL's ncclWindow_t
  uint64_t regionBytes;
  uint64_t outboxBytes;
  uint32_t banks;  // kCallBanks, or half as many, which allow only one call in flight
};

// Of each token.
struct Tiles {
  uint32_t count;
  Divisor byCount;
  static constexpr Tiles of(uint32_t count) { return {count, Divisor::of(count)}; }
};

// What dispatch and combine have in common. One kernel may do both halves of a call, or each may have its own.
struct ExchangeCall {
  Peers peers;
  ControlLayout control;
  InboxLayout inbox;
  Operation operation;
  uint32_t signature;    // equal on all ranks if they are in the same call
  int32_t batchBits;     // of a flag, with room for the largest batch and two more values; the signature has the rest
  int32_t taggedTokens;  // the longest batch whose rows travel with tags, or -1
  bool overtaken;        // a later call has been sent before this receiving half
  bool sends;
  bool receives;
  bool relayed;  // what is for another team goes to the relay there, and not to each of its ranks
};

struct RowMapHeader {
  uint32_t stamp;     // of the handle that wrote the map
  uint32_t dispatch;  // the call that did, which is the same on all ranks
  int32_t tokens;
};

// Where the latest dispatch put the rows. The arrays are in the handle's memory, and sealed; see row_map.cuh.
struct RowMap {
  RowMapHeader* header;
  int32_t* batches;  // [home]: its token count, or -1 if it was masked
  int32_t* rows;     // [home][token][column]: the row on this rank, or -1
  int32_t* makers;   // [own token][column]: the rank that has a row for it, or -1, or the ranks plus the earlier column
                     // whose row it shares
  uint32_t stamp;    // a digest of the group, the rank and the handle's shape
  int32_t maxTokens;
  int32_t topk;
  bool expertMajor;
  bool packed;  // the experts' rows follow each other, and a token has one row for each expert
};

// Equal tiles of a row, which a warp moves in whole passes.
struct Cut {
  uint32_t rowBytes;
  uint32_t tiles;
  uint32_t tileBytes;
  uint32_t recordOffset;
};

// The tokens or the scales of a dispatch.
struct Part : Cut {
  Strided input;
  Strided output;
  void* window;  // if not null, senders write straight to the output, which lies at `windowOffset` in it
  uint64_t windowOffset;
};

struct Weights {
  void* data;
  bool narrow;  // BF16 in place of FP32
};

// What a home tells a receiver beside the picks: a count under each of its keys, in the packed layout that of the
// tokens that visit it, and the digest of the table if the group takes tables.
constexpr int countWords(int keys, bool packed, bool tables) { return keys + (packed ? 1 : 0) + (tables ? 1 : 0); }

// Offsets in a region, which starts with int32_t[lane or, from another team, place][countWords].
struct RegionLayout {
  uint64_t picks;
  uint64_t records;
  uint32_t recordBytes;
};

// The same for a home's part of a bank of tags, which starts with its counts. A record has its scales at `scales`.
struct TaggedRegion {
  uint32_t bytes;
  uint32_t picks;
  uint32_t records;
  uint32_t recordBytes;
  uint32_t scales;
};

// An int32 output for each slot, which may lack the entries of the empty ones, or be null.
struct SlotCounter {
  int32_t* data;
  int32_t entries;
};

struct DispatchCall : ExchangeCall, RegionLayout {
  TaggedRegion tagged;
  Tiles tiles;  // those of the tokens come first, then those of the scales
  RowMap map;
  Part tokenPart;
  Part scalePart;  // it has no tiles if the kernel makes it, since the scales then travel with their values
  Divisor byTopk;
  Placement placement;
  Table table;
  Ids ids;
  Weights inputWeights;
  Weights outputWeights;
  int32_t* outputIds;
  SlotCounter expertRows;
  int32_t* sourceTokens;  // [home], or null
  // The packed layout.
  SlotCounter expertOffsets;
  SlotCounter expertEnds;
  int32_t* totalRows;
  int32_t alignment;
  int32_t rows;  // of the outputs
  int32_t tokens;
  int32_t firstExpertId;  // added to local expert numbers in `outputIds`
  Quantization quantization;
  Divisor byValuesPerScale;  // in bytes
  bool pushes;               // records go to their receivers; otherwise they stay at home and are pulled
};

struct CombinePlan : Cut {
  uint32_t recordBytes;
  uint32_t taggedRecordBytes;
  uint32_t numberOffset;  // in a record, of the number that a backward call returns with it
  uint64_t senderBytes;   // the distance between the records of two senders; 0 if they share them
  int32_t recordsPerToken;
  bool recordPerColumn;  // otherwise there is one for each sender
};

struct CombineCall : ExchangeCall, CombinePlan {
  Tiles allTiles;
  RowMap map;
  Strided input;
  const float* rowScales;  // the caller's scale of each row, or null
  char* output;
  Weights weights;  // null if the sum has none
  // A backward call takes a number for each row, and gives it to each column that has the row.
  bool returnsNumbers;
  const float* rowNumbers;
  float* columnNumbers;
  int32_t tokens;
  int32_t inputRows;
  FormatId format;
  bool outputAligned;
  bool readsOwnRows;  // this rank sums its own rows from the input, and makes no records of them
};

// In a small batch, 2 to this power lanes share each token; see share.cuh.
constexpr int shareBitsFor(int batch, int lanes) {
  return (batch <= lanes / 2 ? 1 : 0) + (batch <= lanes / 4 ? 1 : 0) + (batch <= lanes / 8 ? 1 : 0);
}

struct MaskCall {
  Peers peers;
  ControlLayout control;
  uint32_t activeBits[kMaxRanks / 32];
};

// Each warp has a list in shared memory.
constexpr uint32_t listsBytes(int topk) { return kWarps * topk * sizeof(Addend); }

}  // namespace laneway::ll
