#include "tools/workload/workload.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "tools/workload/placement.h"
#include "tools/workload/quantization.h"
#include "tools/workload/router.h"

namespace laneway {
namespace {

constexpr size_t kFewestRowStarts = 1 << 15;

}  // namespace

ncclEpLayout_t Shape::layout() const {
  if (expertMajor) return NCCL_EP_LAYOUT_EXPERT_MAJOR;
  return lowLatency ? NCCL_EP_LAYOUT_RANK_MAJOR : NCCL_EP_LAYOUT_FLAT;
}

bool Shape::splitsByBatch() const {
  return split == LANEWAY_SPLIT_BY_BATCH ||
         (split == LANEWAY_SPLIT_AUTO && takesTables() && expertMajor && !lowLatency);
}

bool Shape::sumsAtHome() const {
  const bool usually = takesTables() && slots() > experts;
  return expertMajor && (lowLatency || (sum == LANEWAY_SUM_AUTO ? usually : sum == LANEWAY_SUM_INVARIANT));
}

int Shape::scalesPerRow() const {
  if (quantizes()) return (hidden + blockOf(dispatchedAs()) - 1) / blockOf(dispatchedAs());
  return dispatchRecipe == NCCL_EP_DISP_QUANT_FWD ? forwardedScales : 0;
}

ncclDataType_t Shape::scaleDtype() const {
  if (!quantizes()) return forwardedDtype;
  if (dispatchedAs() == LANEWAY_QUANT_FP8_BLOCK128) return ncclFloat32;
  return quantization == LANEWAY_QUANT_NVFP4 ? ncclFloat8e4m3 : ncclUint8;
}

int Shape::rowCapacity() const {
  if (hasBlocks())
    return static_cast<int>(
        std::min<int64_t>(int64_t{tokens} * (expertMajor ? slots() : ranks), std::numeric_limits<int>::max()));
  if (capacity != 0) return capacity;
  const int64_t arrivals = int64_t{ranks} * tokens;
  const int64_t rows =
      expertMajor ? arrivals * std::min(topk, localExperts()) + int64_t{localExperts()} * (alignment - 1) : arrivals;
  return static_cast<int>(std::min<int64_t>(rows, std::numeric_limits<int>::max()));
}

ncclEpGroupConfig_t groupConfigFor(const Shape& shape) {
  ncclEpGroupConfig_t config = NCCL_EP_GROUP_CONFIG_INIT;
  config.algorithm = shape.lowLatency ? NCCL_EP_ALGO_LOW_LATENCY : NCCL_EP_ALGO_HIGH_THROUGHPUT;
  config.num_attn_ranks = shape.attentionRanks;
  config.num_experts = shape.experts;
  config.max_dispatch_tokens_per_rank = shape.tokens;
  config.max_recv_tokens_per_rank = shape.lowLatency || shape.eager ? 0 : shape.rowCapacity();
  config.max_token_bytes =
      static_cast<unsigned>(shape.rowBytes() + (shape.quantizes() ? 0 : (shape.scaleBytes() + 15) / 16 * 16));
  // Most frameworks leave it unset, which allows up to 64.
  config.num_topk = shape.topk > 64 || shape.eager ? shape.topk : 0;
  return config;
}

lanewayGroupOptions_t groupOptionsFor(const Shape& shape) {
  return {sizeof(lanewayGroupOptions_t), shape.tables ? 1U : 0U, static_cast<unsigned>(shape.spareSlots), shape.sum};
}

Workload::Workload(const Shape& shape, uint64_t seed)
    : shape_(shape),
      seed_(seed),
      ids_(shape.ranks),
      rowStarts_(std::max(kFewestRowStarts, std::bit_ceil(static_cast<size_t>(shape.ranks) * shape.tokens))),
      values_(rowStarts_ + shape.hidden + shape.scaleBytes()) {
  std::mt19937_64 random(seed);
  Router router(shape, random);
  for (std::vector<int64_t>& ids : ids_) ids = router.nextBatch();
  for (int home = shape.attentionRanks; home < shape.ranks && shape.attentionRanks != 0; ++home) ids_[home].clear();
  // Sizes differ widely, so that a sum in another order or with another rounding has other bits.
  std::normal_distribution<float> normal;
  for (float& value : values_) value = std::ldexp(normal(random), 8 - static_cast<int>(random() % 28));
  encodeValues();
}

Workload Workload::routedAs(const Shape& shape) const {
  Workload other(shape, seed_);
  other.ids_ = ids_;
  other.table_ = table_;
  return other;
}

Workload Workload::inSlots() const {
  Workload other = *this;
  other.ids_ = slotsOf(*this);
  other.table_.clear();
  other.shape_.experts = shape_.slots();
  other.shape_.spareSlots = 0;
  other.shape_.sum = shape_.sumsAtHome() ? LANEWAY_SUM_INVARIANT : LANEWAY_SUM_BY_RANK;
  return other;
}

void Workload::drawValuesFrom(std::span<const float> choices) {
  std::mt19937_64 random(seed_);
  for (float& value : values_) value = choices[random() % choices.size()];
  encodeValues();
}

void Workload::encodeValues() {
  const ElementType type(shape_.dtype);
  bytes_.resize(values_.size() * type.bytes());
  for (size_t index = 0; index < values_.size(); ++index) {
    values_[index] = type.round(values_[index]);
    type.write(values_[index], &bytes_[index * type.bytes()]);
  }
}

uint64_t Workload::hash(int home, int token, int salt) const {
  uint64_t state = seed_;
  for (const int part : {home, token, salt}) {
    state = (state + static_cast<uint64_t>(part) + 1) * 0x9E3779B97F4A7C15;
    state ^= state >> 29;
  }
  return state;
}

float Workload::weight(int home, int token, int column) const {
  const float weight = static_cast<float>(hash(home, token, column) % 9999 + 1) / 10000;
  return shape_.narrowWeights ? ElementType(ncclBfloat16).round(weight) : weight;
}

std::span<const char> Workload::scales(int home, int token) const {
  return std::span(bytes_).subspan(hash(home, token, -2) % rowStarts_, shape_.scaleBytes());
}

// An odd factor permutes the starts.
RowData Workload::token(int home, int token) const {
  return rowAt(hash(0, 0, -1) + (static_cast<uint64_t>(home) * shape_.tokens + token) * (hash(0, 1, -1) | 1));
}

RowData Workload::rowAt(uint64_t start) const {
  start %= rowStarts_;
  const size_t elementBytes = bytes_.size() / values_.size();
  return {std::span(values_).subspan(start, shape_.hidden),
          std::span(bytes_).subspan(start * elementBytes, shape_.hidden * elementBytes)};
}

std::set<int> Workload::ranksOf(int home, int token) const {
  std::set<int> ranks;
  for (const int64_t id : ids(home, token)) ranks.insert(shape().rankOf(id));
  ranks.erase(-1);
  return ranks;
}

}  // namespace laneway
