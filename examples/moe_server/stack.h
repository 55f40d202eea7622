// The stack of layers, spread over the ranks with Laneway. Making it and running it are collective, so a rank without
// tokens takes part too.
#pragma once

#include <laneway/laneway.hpp>

#include "model.h"

namespace moe {

// A group for each algorithm, and one handle on each that serves every layer.
class Stack {
 public:
  Stack(const Options& options, Model& model, ncclComm_t comm, CUstream stream)
      : options_(options),
        model_(model),
        stream_(stream),
        lowLatency(comm, groupOptions(NCCL_EP_ALGO_LOW_LATENCY, options.smallBatch, 0)),
        highThroughput(comm, groupOptions(NCCL_EP_ALGO_HIGH_THROUGHPUT, options.largeBatch, model.capacity())) {
    if (options.hasTable()) {
      const laneway::Tensor table(model.table, ncclInt32, {static_cast<size_t>(options.ranks), options.slots()});
      small_.place(table);
      large_.place(table);
    }
    CUgraph graph = nullptr;
    check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "capture");
    queueSmallBatch();
    check(cuStreamEndCapture(stream, &graph), "capture");
    check(cuGraphInstantiate(&graph_, graph, 0), "make the graph");
  }

  // One launch for all layers. A lost rank is masked. Its experts' rows go to their replicas, and an expert that has
  // none counts as zero.
  void runSmallBatch() {
    check(cuGraphLaunch(graph_, stream_), "launch the graph");
    finish();
    if (const auto status = lowLatency.status(); status.failed != 0) throw std::runtime_error(status.message);
  }

  // High throughput has no masks. If a rank is lost, this returns false, and must not be called again.
  bool runLargeBatch() {
    try {
      model_.read(*model_.batchTokens);
      for (size_t layer = 0; layer < options_.layers; ++layer) runLargeLayer(layer, *model_.batchTokens);
      model_.write(*model_.batchTokens);
    } catch (const laneway::Error& error) {
      if (error.code() != ncclRemoteError) throw;
    }
    finish();
    return highThroughput.status().failed == 0;
  }

  void finish() const { check(cuStreamSynchronize(stream_), "finish the kernels"); }

 private:
  // NCCL_EP_COMM_SMS beats `sms`. The other SMs are left to cuBLAS.
  laneway::GroupOptions groupOptions(ncclEpAlgorithm_t algorithm, unsigned tokens, unsigned capacity) const {
    return {.algorithm = algorithm,
            .experts = static_cast<unsigned>(options_.experts),
            .topk = static_cast<unsigned>(options_.topk),
            .maxTokens = tokens,
            .maxRowBytes = static_cast<unsigned>(options_.hidden * sizeof(float)),
            .capacity = capacity,
            .sms = 8,
            .masks = algorithm == NCCL_EP_ALGO_LOW_LATENCY,
            .timeout = options_.timeout(),
            .spareSlots = static_cast<unsigned>(options_.spareSlots)};
  }

  laneway::Tensor ids(size_t tokens) const { return {model_.ids, ncclInt32, {tokens, options_.topk}}; }
  laneway::Tensor weights(size_t tokens) const { return {model_.weights, ncclFloat32, {tokens, options_.topk}}; }
  laneway::Tensor rows(const float* data, size_t count) const { return {data, ncclFloat32, {count, options_.hidden}}; }
  laneway::Counters counters() const { return {.expertRows = {model_.expertRows, ncclInt32, {options_.slots()}}}; }

  void queueSmallBatch() {
    const size_t tokens = options_.smallBatch;
    const laneway::Rows blocks{
        .tokens = {model_.rows, ncclFloat32, {options_.slots(), model_.blockRows(), options_.hidden}}};
    model_.read(tokens);
    for (size_t layer = 0; layer < options_.layers; ++layer) {
      model_.route(layer, tokens);
      small_.update(ids(tokens), stream_);
      small_.dispatch({.tokens = rows(model_.normalized, tokens)}, blocks, stream_, counters());
      model_.runBlocks(layer);
      small_.combine(blocks, {.tokens = rows(model_.sums, tokens), .weights = weights(tokens)}, stream_);
      model_.addSums(tokens);
    }
    model_.write(tokens);
  }

  void runLargeLayer(size_t layer, size_t tokens) {
    const laneway::Rows received{.tokens = rows(model_.rows, model_.capacity()),
                                 .weights = {model_.rowWeights, ncclFloat32, {model_.capacity()}}};
    model_.route(layer, tokens);
    large_.update(ids(tokens), stream_, counters());
    finish();
    // It refuses if the Update has failed, so the counts below are sound.
    large_.dispatch({.tokens = rows(model_.normalized, tokens), .weights = weights(tokens)}, received, stream_);
    for (size_t slot = 0, row = 0; slot < options_.slots(); ++slot) {
      for (const size_t end = row + model_.expertRows[slot]; row < end; row += kTileRows)
        model_.runTile(layer, slot, row);
    }
    large_.combine(received, {.tokens = rows(model_.sums, tokens)}, stream_);
    model_.addSums(tokens);
  }

  const Options& options_;
  Model& model_;
  CUstream stream_;
  CUgraphExec graph_ = nullptr;

 public:
  const laneway::Group lowLatency;
  const laneway::Group highThroughput;

 private:
  laneway::Handle small_{lowLatency, NCCL_EP_LAYOUT_EXPERT_MAJOR, static_cast<int>(options_.topk)};
  laneway::Handle large_{highThroughput, NCCL_EP_LAYOUT_EXPERT_MAJOR, static_cast<int>(options_.topk), kTileRows};
};

}  // namespace moe
