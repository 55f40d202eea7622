// Random shapes, routings and call sequences. Every rank draws the same ones from the seed.
#include <algorithm>
#include <cstdlib>
#include <deque>
#include <random>
#include <set>

#include "jit_templates/ll/parameters.h"
#include "runtime/format.h"
#include "tests/scenarios/common.h"

namespace laneway {
namespace {

class Dice {
 public:
  explicit Dice(uint64_t seed) : random_(seed) {}
  int upTo(int largest) { return static_cast<int>(random_() % (largest + 1)); }
  bool oneIn(int chances) { return upTo(chances - 1) == 0; }
  template <class Value>
  Value among(std::initializer_list<Value> values) {
    return values.begin()[upTo(static_cast<int>(values.size()) - 1)];
  }

 private:
  std::mt19937_64 random_;
};

constexpr int kMostRowBytes = 512;

// A third of the groups are too small for their traffic, and drop.
Shape drawGroupShape(Dice& dice, int ranks) {
  Shape shape{.ranks = ranks,
              .tokens = 1 + dice.upTo(dice.among({10, 90})),
              .hidden = kMostRowBytes / 2,
              .experts = ranks * (1 + dice.upTo(9))};
  shape.capacity = shape.tokens + (dice.oneIn(3) ? dice.upTo(shape.tokens * ranks) : 8 * ranks * shape.tokens + 200);
  return shape;
}

Workload drawWorkload(Dice& dice, Shape shape) {
  shape.dtype = dice.among({ncclBfloat16, ncclFloat16, ncclFloat32});
  shape.hidden = 8 * (1 + dice.upTo(kMostRowBytes / 32 - 1));
  shape.topk = 1 + dice.upTo(std::min(shape.experts, 8) - 1);
  if (shape.lowLatency && dice.oneIn(3)) shape.hidden -= dice.upTo(7);
  shape.narrowWeights = shape.lowLatency && dice.oneIn(2);
  shape.expertMajor = dice.oneIn(2);
  shape.alignment = shape.expertMajor ? 1 << dice.upTo(4) : 1;
  shape.packed = shape.lowLatency && shape.expertMajor && dice.oneIn(2);
  if (shape.packed) shape.capacity = 0;
  shape.narrowWeights = shape.narrowWeights && !shape.packed;
  if (!shape.hasBlocks()) {
    shape.backward = dice.oneIn(3);
    shape.weighted = dice.oneIn(3) && (shape.expertMajor || !shape.backward);
  }
  if (shape.dtype == ncclBfloat16 && !((shape.weighted || shape.packed) && shape.backward) && dice.oneIn(2)) {
    shape.hidden = 8 * (1 + dice.upTo(kMostRowBytes / 16 - 1));
    shape.combinedAs = dice.among({LANEWAY_QUANT_NONE, LANEWAY_QUANT_MXFP8, LANEWAY_QUANT_NVFP4});
    shape.quantization = dice.among(
        {LANEWAY_QUANT_FP8_BLOCK128, LANEWAY_QUANT_FP8_BLOCK128_UE8M0, LANEWAY_QUANT_MXFP8, LANEWAY_QUANT_NVFP4});
    shape.columnMajorScales = dice.oneIn(2);
    shape.packedScales = shape.quantization != LANEWAY_QUANT_FP8_BLOCK128 && dice.oneIn(2);
  }
  Workload workload(shape, dice.upTo(1 << 30));
  for (int home = 0; home < shape.ranks; ++home) {
    if (dice.oneIn(2)) workload.shortenBatch(home, dice.oneIn(3) ? 0 : dice.upTo(shape.tokens));
    // Skew, repeats and absent ids.
    const int rarity = dice.among({1, 3, 1000});
    const int hotExperts = 1 + dice.upTo(shape.experts - 1);
    for (int64_t& id : workload.ids(home)) id = dice.oneIn(rarity) ? dice.upTo(hotExperts) - 1 : id;
  }
  return workload;
}

// Makes each layer's calls in order, some twice, shuffled with those of the other layers.
void runInterleaved(const Trial& trial, const OwnedGroup& group, const std::vector<Workload>& workloads, Dice dice) {
  std::deque<Layer> layers;
  std::vector<OwnedHandle> handles;
  for (const Workload& workload : workloads) {
    const Shape& shape = workload.shape();
    const bool windows = !trial.lowLatency && dice.oneIn(2);
    const bool signals = !trial.lowLatency && shape.expertMajor && dice.oneIn(2);
    layers.emplace_back(trial.rank, workload,
                        CallStyle{.idDtype = dice.among({ncclInt32, ncclInt64}),
                                  .counterDtype = dice.among({ncclInt32, ncclInt64}),
                                  .globalIds = dice.oneIn(2),
                                  .sendOnly = !signals && dice.oneIn(2),
                                  .tokensInWindow = windows,
                                  .resultsInWindow = windows,
                                  .signalRows = signals ? 1 << dice.upTo(5) : 0,
                                  .signalColumns = signals && shape.combinedAs == LANEWAY_QUANT_NONE ? 256 : 0,
                                  .inputInWindow = signals && dice.oneIn(2)});
    handles.push_back(initHandle(group, workload.shape()));
  }
  trial.rank.meet();
  const std::array calls{&Layer::update, &Layer::dispatch, &Layer::combine};
  std::vector<size_t> made(layers.size());
  while (std::ranges::min(made) < calls.size()) {
    const int index = dice.upTo(static_cast<int>(layers.size()) - 1);
    if (made[index] == calls.size()) continue;
    if (dice.oneIn(5)) dawdle(trial, dice.upTo(trial.rank.ranks() - 1), std::chrono::milliseconds(10));
    (layers[index].*calls[made[index]])(handles[index]);
    if (!dice.oneIn(4)) ++made[index];
  }
  trial.rank.meet();
  for (const Layer& layer : layers) layer.checkAll();
}

// The tokens of `home` that name an expert on `rank`.
size_t tokensBetween(const Workload& workload, int home, int rank) {
  const auto livesThere = [&](int64_t id) { return workload.shape().rankOf(id) == rank; };
  size_t tokens = 0;
  for (int token = 0; token < workload.batch(home); ++token)
    tokens += std::ranges::any_of(workload.ids(home, token), livesThere) ? 1 : 0;
  return tokens;
}

// The tokens of `home` that have a row. Low latency skips those that only name an expert which their batch has used up.
size_t tokensWithRows(const Received& received, int home) {
  std::set<int> tokens;
  for (const ReceivedRow& row : received.rows) {
    if (row.home == home) tokens.insert(row.token);
  }
  return tokens.size();
}

Workload withPlainRows(const Workload& workload) {
  Shape shape = workload.shape();
  shape.backward = shape.weighted = shape.packed = shape.columnMajorScales = shape.packedScales = false;
  shape.quantization = shape.combinedAs = LANEWAY_QUANT_NONE;
  return workload.routedAs(shape);
}

// A token crosses once to each rank that needs it, and one row comes back. Low-latency expert-major returns all rows.
void checkTraffic(const Trial& trial, const OwnedGroup& group, const Workload& workload, bool pushes) {
  const Shape& shape = workload.shape();
  const int self = trial.rank.index();
  Layer layer(trial.rank, workload);
  const OwnedHandle handle = initHandle(group, shape);
  layer.update(handle);
  takeTraffic(trial);
  layer.dispatch(handle);
  const auto out = takeTraffic(trial);
  layer.combine(handle);
  const auto back = takeTraffic(trial);
  for (int peer = 0; peer < shape.ranks; ++peer) {
    if (peer == self) continue;
    const Received& received = layer.reference().received(self);
    size_t rows = shape.lowLatency ? tokensWithRows(received, peer) : tokensBetween(workload, peer, self);
    size_t loaded = pushes ? 0 : rows * shape.rowBytes();
    size_t stored = pushes ? tokensBetween(workload, self, peer) * shape.rowBytes() : 0;
    if (shape.lowLatency) {
      // A pick for each column, from each lane that shares in its token, and each lane's counts.
      const unsigned lanes = infoOf(group).dispatch_sms;
      const size_t shares = size_t{1} << ll::shareBitsFor(workload.batch(self), static_cast<int>(lanes));
      stored += workload.ids(self).size() * 8 * shares + lanes * 4 * (shape.expertMajor ? shape.localExperts() : 1);
      rows = std::ranges::count(received.rows, peer, &ReceivedRow::home);
    } else {
      loaded += rows * ((shape.topk * sizeof(float) + 15) / 16 * 16);
    }
    expect(out[peer].loadedBytes == loaded && out[peer].storedBytes == stored,
           "dispatch loaded {} bytes from rank {} and stored {}, not {} and {}", out[peer].loadedBytes, peer,
           out[peer].storedBytes, loaded, stored);
    expect(back[peer].loadedBytes == 0 && back[peer].storedBytes == rows * shape.rowBytes(),
           "{} rows for rank {} took {} bytes", rows, peer, back[peer].storedBytes);
  }
}

// Each case runs at two SM counts against a reference that knows of none, so their bits are equal.
void randomCases(const Trial& trial) {
  const int cases = std::getenv("LANEWAY_FULL_TESTS") == nullptr ? 4 : 12;
  Dice dice(trial.seed * 1000 + trial.rank.ranks());
  for (int number = 0; number < cases; ++number) {
    const Shape shape = trial.fit(drawGroupShape(dice, trial.rank.ranks()));
    const bool masks = trial.lowLatency && trial.rank.ranks() % 4 == 0 && trial.usualRanks == 4 && dice.oneIn(2);
    std::vector<Workload> workloads;
    for (int layers = 1 + dice.upTo(2); layers > 0; --layers) workloads.push_back(drawWorkload(dice, shape));
    const Dice sequence(dice.upTo(1 << 30));
    for (const int sms : {kUsualSms, dice.among({1, 16})}) {
      during(formatted("case {} on {} SMs", number, sms), [&] {
        ncclEpGroupConfig_t config = droppingConfigFor(shape, sms);
        config.enable_mask = masks ? 1 : 0;
        const OwnedGroup group = createGroup(trial.rank, config);
        runInterleaved(trial, group, workloads, sequence);
        if (!trial.target().emulated || trial.target().acrossTeams()) return;
        const Variable withoutTags(trial, "LANEWAY_TAGGED_TOKENS", "0");
        checkTraffic(trial, createGroup(trial.rank, config), withPlainRows(workloads[0]),
                     masks || (trial.lowLatency && trial.target().ownGpus));
      });
    }
  }
}

// The same with experts that the ranks need not divide, spare slots, and a table and a split for each layer.
void checkPlacements(const Trial& trial, lanewaySum_t sum) {
  const int cases = std::getenv("LANEWAY_FULL_TESTS") == nullptr ? 6 : 24;
  Dice dice(trial.seed * 1000 + trial.rank.ranks());
  for (int number = 0; number < cases; ++number) {
    Shape shape = trial.fit(drawGroupShape(dice, trial.rank.ranks()));
    shape.experts -= dice.upTo(shape.ranks - 1);
    shape.spareSlots = 1 + dice.upTo(dice.among({0, 5}));
    shape.sum = sum;
    std::vector<Workload> workloads;
    for (int layers = 2 + dice.upTo(2); layers > 0; --layers) {
      shape.split = dice.among({LANEWAY_SPLIT_AUTO, LANEWAY_SPLIT_FIRST, LANEWAY_SPLIT_EVEN});
      if (!trial.lowLatency && dice.oneIn(2)) shape.split = LANEWAY_SPLIT_BY_BATCH;
      workloads.push_back(drawWorkload(dice, shape));
      if (!dice.oneIn(5)) workloads.back().place(randomTable(shape, dice.upTo(1 << 30)));
    }
    const Dice sequence(dice.upTo(1 << 30));
    during(formatted("case {}", number), [&] {
      runInterleaved(trial, createGroup(trial.rank, droppingConfigFor(shape), groupOptionsFor(shape)), workloads,
                     sequence);
    });
  }
}

void randomPlacements(const Trial& trial) { checkPlacements(trial, LANEWAY_SUM_AUTO); }
void randomPlacementsByRank(const Trial& trial) { checkPlacements(trial, LANEWAY_SUM_BY_RANK); }

}  // namespace

std::vector<Scenario> propertyScenarios() {
  return {
      {"random cases on 1 rank", 1, randomCases, kProperty | kBothAlgorithms | kFixedRanks},
      {"random cases on 2 ranks", 2, randomCases, kProperty | kBothAlgorithms | kFixedRanks},
      {"random cases on 3 ranks", 3, randomCases, kProperty | kBothAlgorithms | kFixedRanks},
      {"random cases on 4 ranks", 4, randomCases, kProperty | kBothAlgorithms},
      {"placement: random cases", 4, randomPlacements, kProperty | kProtocol | kBothAlgorithms},
      {"placement: random cases with sums by rank", 4, randomPlacementsByRank},
      {"random cases on 8 ranks", 8, randomCases, kProperty | kBothAlgorithms | kFixedRanks},
  };
}

}  // namespace laneway
