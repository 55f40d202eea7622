// One rank's part of the model: every router, and its own experts. Nothing here talks to another rank.
//
// A layer adds to each token x the weighted sum of its experts' SwiGLU(norm(x)).
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "arithmetic.h"
#include "placement.h"

namespace moe {

// Products take rows in tiles, so they have few shapes, and the constructor can load cuBLAS's kernel for each. Loading
// one later would wait for the whole GPU, on which a thread rank may be waiting for this one.
constexpr size_t kTileRows = 128;

constexpr size_t wholeTiles(size_t rows) { return (rows + kTileRows - 1) / kTileRows * kTileRows; }

class Model {
 public:
  Model(const Options& options, const Placement& placement, int rank, CUstream stream)
      : options_(options), stream_(stream), arithmetic_(arithmeticOn(stream)) {
    const size_t hidden = options.hidden;
    const std::span<const int32_t> own = placement.expertsOn(rank);
    for (size_t layer = 0; layer < options.layers; ++layer) {
      const size_t router = 3 * kMostExperts * layer;
      layers_.push_back({makeWeights(router, std::array{0}, hidden, options.experts),
                         makeWeights(router + kMostExperts, own, hidden, 2 * options.inner),
                         makeWeights(router + 2 * size_t{kMostExperts}, own, options.inner, hidden)});
    }
    check(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(table), reinterpret_cast<CUdeviceptr>(placement.table().data()),
                        placement.table().size_bytes(), stream),
          "copy the placement");
    read(1);
    route(0, 1);
    runTile(0, 0, 0);
    runBlocks(0);
    addSums(1);
    write(1);
  }

  // Low latency brings a block of rows for each slot, and high throughput whole tiles.
  size_t blockRows() const { return options_.ranks * options_.smallBatch; }
  size_t capacity() const {
    const size_t local = options_.slots();
    return options_.ranks * options_.largeBatch * std::min(options_.topk, local) + local * kTileRows;
  }

  void read(size_t tokens) { arithmetic_->run(Copy{batch, tokens_}, tokens * options_.hidden); }
  void addSums(size_t tokens) { arithmetic_->run(Add{sums, tokens_}, tokens * options_.hidden); }
  void write(size_t tokens) { arithmetic_->run(Copy{tokens_, batch}, tokens * options_.hidden); }

  // Fills `normalized`, `ids` and `weights`.
  void route(size_t layer, size_t tokens) {
    const size_t hidden = options_.hidden;
    const size_t experts = options_.experts;
    arithmetic_->run(Normalize{tokens_, normalized, hidden}, tokens);
    for (size_t row = 0; row < tokens; row += kTileRows) {
      arithmetic_->multiply(
          {normalized + row * hidden, layers_[layer].router, logits_ + row * experts, kTileRows, hidden, experts});
    }
    arithmetic_->run(Route{logits_, batchTokens, ids, weights, experts, options_.topk}, tokens);
  }

  // These replace received rows with their results. Unused rows hold anything, and harm no other row.
  void runTile(size_t layer, size_t slot, size_t firstRow) { runExperts(layer, slot, 1, firstRow, kTileRows); }
  void runBlocks(size_t layer) { runExperts(layer, 0, options_.slots(), 0, blockRows()); }

 private:
  struct Layer {
    const float* router;
    const float* up;
    const float* down;
  };

  // A matrix for each of `numbers`, which count from `firstMatrix`. That of an empty slot is 0.
  const float* makeWeights(size_t firstMatrix, std::span<const int32_t> numbers, size_t inputs, size_t outputs) {
    const size_t size = inputs * outputs;
    auto* made = allocate<float>(numbers.size() * size, stream_);
    for (size_t at = 0; at < numbers.size(); ++at) {
      if (numbers[at] >= 0)
        arithmetic_->run(Fill{made + at * size, firstMatrix + numbers[at], sqrtf(3.0F / inputs)}, size);
    }
    return made;
  }

  void runExperts(size_t layer, size_t first, size_t experts, size_t firstRow, size_t rowsEach) {
    const size_t hidden = options_.hidden;
    const size_t inner = options_.inner;
    float* own = rows + firstRow * hidden;
    arithmetic_->multiply(
        {own, layers_[layer].up + first * hidden * 2 * inner, projected_, rowsEach, hidden, 2 * inner, experts});
    arithmetic_->run(Gate{projected_, gated_, inner}, experts * rowsEach * inner);
    arithmetic_->multiply(
        {gated_, layers_[layer].down + first * inner * hidden, own, rowsEach, inner, hidden, experts});
  }

  const Options& options_;
  CUstream stream_;
  std::unique_ptr<Arithmetic> arithmetic_;
  std::vector<Layer> layers_;
  const size_t mostTokens_ = wholeTiles(options_.largeBatch);
  const size_t rowsAtOnce_ = std::max(kTileRows, options_.slots() * blockRows());
  float* tokens_ = allocate<float>(mostTokens_ * options_.hidden, stream_);
  float* logits_ = allocate<float>(mostTokens_ * options_.experts, stream_);
  float* projected_ = allocate<float>(rowsAtOnce_ * 2 * options_.inner, stream_);
  float* gated_ = allocate<float>(rowsAtOnce_ * options_.inner, stream_);

 public:
  // The host fills these two, and reads the results from the first.
  float* const batch = allocate<float>(mostTokens_ * options_.hidden, stream_, /*pinned=*/true);
  size_t* const batchTokens = allocate<size_t>(1, stream_, /*pinned=*/true);
  // What dispatch and combine read and write.
  int32_t* const table = allocate<int32_t>(options_.ranks * options_.slots(), stream_);
  float* const normalized = allocate<float>(mostTokens_ * options_.hidden, stream_);
  int* const ids = allocate<int>(mostTokens_ * options_.topk, stream_);
  float* const weights = allocate<float>(mostTokens_ * options_.topk, stream_);
  float* const rows = allocate<float>(std::max(capacity(), rowsAtOnce_) * options_.hidden, stream_);
  float* const rowWeights = allocate<float>(capacity(), stream_);
  int* const expertRows = allocate<int>(options_.slots(), stream_, /*pinned=*/true);
  float* const sums = allocate<float>(mostTokens_ * options_.hidden, stream_);
};

}  // namespace moe
