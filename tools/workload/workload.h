// One batch of every rank: its shape, routing and data. Each rank can make all of it from a seed.
#pragma once

#include <laneway/extensions.h>

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "tools/workload/elements.h"

namespace laneway {

struct Shape {
  int ranks = 4;
  int tokens = 40;  // the most that a rank has
  int hidden = 64;
  int experts = 24;
  int topk = 4;
  ncclDataType_t dtype = ncclBfloat16;
  bool expertMajor = false;  // otherwise flat, or in low latency rank-major
  int alignment = 1;
  int capacity = 0;  // 0 leaves room for any routing
  bool clip = false;
  double skew = 0;  // the n-th most popular expert is drawn with the weight 1 / n^skew
  // For high throughput.
  bool eager = false;
  bool sourceColumns = false;
  lanewayUnusedRows_t unusedRows = LANEWAY_UNUSED_ROWS_PADDING;
  bool backward = false;  // then the tokens and the results stand for gradients
  bool weighted =
      false;  // the combine is, or backward its gradients are made in place of a dispatch; then it is expert-major
  // For low latency.
  bool lowLatency = false;
  int attentionRanks = 0;
  bool packed = false;         // expert-major. It is `weighted` at home, and only its combine can be `backward`.
  bool narrowWeights = false;  // BF16 in place of FP32
  // For both.
  bool tables = false;
  int spareSlots = 0;
  lanewaySum_t sum = LANEWAY_SUM_AUTO;
  lanewaySplit_t split = LANEWAY_SPLIT_AUTO;
  lanewayQuantization_t combinedAs = LANEWAY_QUANT_NONE;
  ncclEpDispQuant_t dispatchRecipe = NCCL_EP_DISP_QUANT_NONE;
  lanewayQuantization_t quantization = LANEWAY_QUANT_NONE;
  bool roundScales = false;
  int forwardedScales = 12;
  ncclDataType_t forwardedDtype = ncclFloat32;
  // Of the received scales.
  bool columnMajorScales = false;
  bool packedScales = false;  // four bytes in an int32

  ncclEpLayout_t layout() const;
  int expertRanks() const { return ranks - attentionRanks; }
  // The slots of a rank, and of all ranks.
  int localExperts() const { return (experts + expertRanks() - 1) / expertRanks() + spareSlots; }
  int slots() const { return expertRanks() * localExperts(); }
  // Those that a rank has without a table.
  int expertsOn(int rank) const { return (experts + ranks - 1 - rank) / expertRanks(); }
  // The rank that has a slot, or -1 if the number names none. Ids are slots in a workload that `inSlots` has made.
  int rankOf(int64_t slot) const {
    return slot < 0 || slot >= slots() ? -1 : attentionRanks + static_cast<int>(slot) / localExperts();
  }
  bool dispatchesBackward() const { return backward && !lowLatency; }
  bool weighsRows() const { return weighted && !lowLatency; }
  bool weighsAtHome() const { return lowLatency && expertMajor && (!packed || (weighted && !backward)); }
  bool takesTables() const { return tables || spareSlots != 0; }
  bool splitsByBatch() const;
  // Whether all of a token's expert-major rows go home.
  bool sumsAtHome() const;
  size_t rowBytes() const { return hidden * ElementType(dtype).bytes(); }
  lanewayQuantization_t dispatchedAs() const {
    return dispatchRecipe == NCCL_EP_DISP_QUANT_DS_FP8E3M4 ? LANEWAY_QUANT_FP8_BLOCK128 : quantization;
  }
  bool quantizes() const { return dispatchedAs() != LANEWAY_QUANT_NONE; }
  int scalesPerRow() const;
  ncclDataType_t scaleDtype() const;
  size_t scaleBytes() const { return scalesPerRow() * elementBytesOf(scaleDtype()); }
  int rowCapacity() const;
  // Low latency has a block of rows for each expert or each home, unless it is packed.
  bool hasBlocks() const { return lowLatency && !packed; }
  int blockRows() const { return expertMajor ? ranks * tokens : tokens; }
};

// The config of a group for the shape, with all else at its default.
ncclEpGroupConfig_t groupConfigFor(const Shape& shape);
lanewayGroupOptions_t groupOptionsFor(const Shape& shape);

// A row's numbers, and the same as bytes of the dtype.
struct RowData {
  std::span<const float> values;
  std::span<const char> bytes;
};

class Workload {
 public:
  // Every rank has `shape.tokens` tokens from a Router.
  Workload(const Shape& shape, uint64_t seed);

  const Shape& shape() const { return shape_; }
  void setCapacity(int rows) { shape_.capacity = rows; }

  int batch(int home) const { return static_cast<int>(ids_[home].size()) / shape_.topk; }
  void shortenBatch(int home, int tokens) { ids_[home].resize(static_cast<size_t>(tokens) * shape_.topk); }

  std::span<int64_t> ids(int home) { return ids_[home]; }
  std::span<const int64_t> ids(int home) const { return ids_[home]; }
  std::span<const int64_t> ids(int home, int token) const {
    return ids(home).subspan(static_cast<size_t>(token) * shape_.topk, shape_.topk);
  }
  // The expert of each slot, or empty if there is no table.
  const std::vector<int32_t>& table() const { return table_; }
  void place(std::vector<int32_t> table) { table_ = std::move(table); }
  // The same batch with a slot in place of each id, as if every slot had an expert of its own.
  Workload inSlots() const;
  // The ranks that a token goes to, in such a workload.
  std::set<int> ranksOf(int home, int token) const;

  float weight(int home, int token, int column) const;
  // No two tokens are alike, so a row says which one it is.
  RowData token(int home, int token) const;
  // What an expert, or in the flat layout a rank, made of the token. It differs for each, so no two can be mixed up.
  RowData result(int home, int token, int maker) const { return rowAt(hash(home, token, maker)); }
  // The number that goes with such a result: its weight, or backward the gradient of an expert's weight.
  float rowWeight(int home, int token, int maker) const { return weight(home, token, -3 - maker) - 0.25F; }

  // The scales that go with a token when they are forwarded.
  std::span<const char> scales(int home, int token) const;

  // Counts a rank as masked by all the others.
  void lose(int rank) { lost_.insert(rank); }
  bool lost(int rank) const { return lost_.contains(rank); }

  // The same routing in a shape that differs in nothing which the routing depends on.
  Workload routedAs(const Shape& shape) const;

  // Gives every token other rows and weights, and keeps the routing.
  void reseedData(uint64_t seed) { seed_ = seed; }

  // Makes all rows from these numbers instead of ordinary ones.
  void drawValuesFrom(std::span<const float> choices);

 private:
  uint64_t hash(int home, int token, int salt) const;
  RowData rowAt(uint64_t start) const;
  void encodeValues();

  Shape shape_;
  uint64_t seed_;
  std::vector<std::vector<int64_t>> ids_;
  std::vector<int32_t> table_;
  std::set<int> lost_;
  // Each row is a stretch of these, so making one costs nothing.
  size_t rowStarts_;  // a power of two
  std::vector<float> values_;
  std::vector<char> bytes_;
};

}  // namespace laneway
