#include "tools/demo.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "runtime/format.h"
#include "tools/output.h"
#include "tools/workload/device_tensor.h"
#include "tools/workload/owners.h"

namespace laneway {
namespace {

constexpr Shape kShape{.ranks = 4, .tokens = 64, .hidden = 128, .experts = 16, .topk = 4, .dtype = ncclFloat32};
constexpr size_t kTokens = kShape.tokens;
constexpr size_t kHidden = kShape.hidden;
constexpr size_t kTopk = kShape.topk;

using Numbers = std::vector<double>;
using Row = std::span<const double>;

Row rowOf(const Numbers& matrix, size_t row, size_t width) { return Row(matrix).subspan(row * width, width); }

Numbers randomMatrix(size_t rows, double spread, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, static_cast<float>(spread));
  Numbers matrix(rows * kHidden);
  std::ranges::generate(matrix, [&] { return normal(random); });
  return matrix;
}

Numbers multiply(const Numbers& matrix, Row token) {
  Numbers product(matrix.size() / kHidden);
  for (size_t row = 0; row < product.size(); ++row) {
    product[row] = std::inner_product(token.begin(), token.end(), rowOf(matrix, row, kHidden).begin(), 0.0);
  }
  return product;
}

// A rank's tokens, with the router's choices for them.
struct Batch {
  Numbers tokens;
  Numbers ids;
  Numbers weights;
};

// The layer's arithmetic, which runs on the host. Laneway's part is moving the rows.
class Model {
 public:
  Model() : router_(randomMatrix(kShape.experts, 1 / std::sqrt(kHidden), 1)) {
    for (int expert = 0; expert < kShape.experts; ++expert) {
      experts_.push_back(randomMatrix(kHidden, 1 / std::sqrt(kHidden), 100 + expert));
    }
  }

  // Each token takes the experts with the highest scores, weighted by their softmax.
  Batch route(int rank) const {
    Batch batch{randomMatrix(kTokens, 1, 1000 + rank), {}, {}};
    for (size_t token = 0; token < kTokens; ++token) {
      const Numbers scores = multiply(router_, rowOf(batch.tokens, token, kHidden));
      std::vector<int> best(kShape.experts);
      std::iota(best.begin(), best.end(), 0);
      std::ranges::sort(best, std::greater(), [&](int expert) { return scores[expert]; });
      best.resize(kTopk);
      double total = 0;
      for (const int expert : best) total += std::exp(scores[expert]);
      for (const int expert : best) {
        batch.ids.push_back(expert);
        batch.weights.push_back(std::exp(scores[expert]) / total);
      }
    }
    return batch;
  }

  // The weighted outputs of the experts that each of the first `rows` rows names.
  Numbers applyExperts(const Batch& batch, size_t rows) const {
    Numbers results(batch.tokens.size());
    for (size_t choice = 0; choice < rows * kTopk; ++choice) {
      if (batch.ids[choice] < 0) continue;
      const size_t row = choice / kTopk;
      const Numbers output =
          multiply(experts_[static_cast<size_t>(batch.ids[choice])], rowOf(batch.tokens, row, kHidden));
      for (size_t at = 0; at < kHidden; ++at)
        results[row * kHidden + at] += batch.weights[choice] * std::tanh(output[at]);
    }
    return results;
  }

 private:
  Numbers router_;
  std::vector<Numbers> experts_;
};

struct DeviceBatch {
  DeviceBatch(const Stream& stream, size_t rows)
      : tokens(stream, ncclFloat32, {rows, kHidden}),
        ids(stream, ncclInt64, {rows, kTopk}),
        weights(stream, ncclFloat32, {rows, kTopk}) {}

  DeviceTensor tokens;
  DeviceTensor ids;
  DeviceTensor weights;
};

void upload(const Numbers& numbers, const DeviceTensor& tensor) {
  tensor.writeNumbers([&](size_t index) { return numbers[index]; });
}

struct RankOutcome {
  Numbers output;
  Numbers expertRows;
  size_t rows = 0;
};

RankOutcome runLayer(const Rank& rank, const Model& model, const Batch& batch) {
  const Stream& stream = rank.stream();
  DeviceBatch own(stream, kTokens);
  DeviceBatch received(stream, kShape.rowCapacity());
  DeviceTensor expertRows(stream, ncclInt32, {static_cast<size_t>(kShape.localExperts())});
  DeviceTensor totalRows(stream, ncclInt32, {1});
  upload(batch.tokens, own.tokens);
  upload(batch.ids, own.ids);
  upload(batch.weights, own.weights);
  const OwnedGroup group = createGroup(rank, groupConfigFor(kShape));
  const OwnedHandle handle = initHandle(group, kShape);

  ncclEpLayoutInfo_t info = NCCL_EP_LAYOUT_INFO_INIT;
  info.expert_counters = expertRows.get();
  info.recv_total_counter = totalRows.get();
  info.recv_topk_idx_kind = NCCL_EP_EXPERT_ID_GLOBAL;
  ncclEpDispatchInputs_t sent = NCCL_EP_DISPATCH_INPUTS_INIT;
  sent.tokens = own.tokens.get();
  sent.topk_weights = own.weights.get();
  ncclEpDispatchOutputs_t arrived = NCCL_EP_DISPATCH_OUTPUTS_INIT;
  arrived.tokens = received.tokens.get();
  arrived.topk_weights = received.weights.get();
  arrived.topk_idx = received.ids.get();
  rank.meet();
  expectSuccess(ncclEpUpdateHandle(handle.get(), own.ids.get(), nullptr, stream.get()));
  expectSuccess(ncclEpDispatch(handle.get(), &sent, &arrived, &info, nullptr, stream.get()));
  stream.synchronize();

  const auto rows = static_cast<size_t>(totalRows.readNumbers()[0]);
  const Batch local{received.tokens.readNumbers(), received.ids.readNumbers(), received.weights.readNumbers()};
  upload(model.applyExperts(local, rows), received.tokens);

  ncclEpCombineInputs_t results = NCCL_EP_COMBINE_INPUTS_INIT;
  results.tokens = received.tokens.get();
  ncclEpCombineOutputs_t sums = NCCL_EP_COMBINE_OUTPUTS_INIT;
  sums.tokens = own.tokens.get();
  rank.meet();
  expectSuccess(ncclEpCombine(handle.get(), &results, &sums, nullptr, stream.get()));
  stream.synchronize();
  return {own.tokens.readNumbers(), expertRows.readNumbers(), rows};
}

// How many of the batch's tokens name an expert of the rank.
int tokensFor(const Batch& batch, int rank) {
  int tokens = 0;
  for (size_t token = 0; token < kTokens; ++token) {
    const auto livesThere = [&](double id) { return kShape.rankOf(static_cast<int64_t>(id)) == rank; };
    tokens += std::ranges::any_of(rowOf(batch.ids, token, kTopk), livesThere) ? 1 : 0;
  }
  return tokens;
}

void showTraffic(const std::vector<Batch>& batches, const std::vector<RankOutcome>& outcomes) {
  printTo(stdout, "\n        experts   tokens from ranks 0 to 3   rows received   rows for each expert\n");
  for (int rank = 0; rank < kShape.ranks; ++rank) {
    std::vector<int> sources(batches.size());
    std::ranges::transform(batches, sources.begin(), [&](const Batch& batch) { return tokensFor(batch, rank); });
    printTo(stdout, "rank {}  {:>2} - {:>2}   {:>6}   {:>13}   {:>5}\n", rank, rank * kShape.localExperts(),
            (rank + 1) * kShape.localExperts() - 1, fmt::join(sources, ""), outcomes[rank].rows,
            fmt::join(outcomes[rank].expertRows, ""));
  }
}

}  // namespace

void runDemo() {
  printTo(stdout, "One MoE layer on {}: {} ranks of {} tokens, hidden {}, top-{} of {} experts.\n",
          onEmulator() ? "the emulator, which runs the real kernels on the CPU" : deviceName(0), kShape.ranks, kTokens,
          kHidden, kTopk, kShape.experts);
  flushOutput();
  const Model model;
  std::vector<Batch> batches(kShape.ranks);
  for (int rank = 0; rank < kShape.ranks; ++rank) batches[rank] = model.route(rank);
  std::vector<RankOutcome> outcomes(kShape.ranks);
  runThreadRanks(kShape.ranks,
                 [&](const Rank& rank) { outcomes[rank.index()] = runLayer(rank, model, batches[rank.index()]); });
  showTraffic(batches, outcomes);

  // Outputs are below 1, and each passes through a few fp32 roundings.
  constexpr double kTolerance = 1e-6;
  double largest = 0;
  for (int rank = 0; rank < kShape.ranks; ++rank) {
    const Numbers wanted = model.applyExperts(batches[rank], kTokens);
    for (size_t at = 0; at < wanted.size(); ++at) {
      const double found = outcomes[rank].output[at];
      expect(std::abs(found - wanted[at]) <= kTolerance, "output {} of rank {} is {}, not {}.", at, rank, found,
             wanted[at]);
      largest = std::max(largest, std::abs(found - wanted[at]));
    }
  }
  printTo(stdout, "\nAll {} tokens match the same layer computed in one process (largest difference {:.1e}).\n",
          kShape.ranks * kTokens, largest);
}

}  // namespace laneway
