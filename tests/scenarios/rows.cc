// One call of each kind gives the right rows, whatever the shape and the routing.
#include <algorithm>
#include <limits>
#include <numeric>

#include "tests/scenarios/common.h"

namespace laneway {
namespace {

void everyDtype(const Trial& trial) {
  for (const ncclDataType_t dtype : kDtypes) checkBothLayouts(trial, {.dtype = dtype});
}

// Each lane takes several times as many steps as its rings hold.
void ringsWrap(const Trial& trial) { checkBothLayouts(trial, {.tokens = 200, .hidden = 16}, {}, /*sms=*/1); }

// No credit waits for a token that no peer pulls, so its record may still be on its way when the ring comes round. Here
// every other round of the ring's 64 steps is of such tokens.
void tokensThatStayHome(const Trial& trial) {
  const Shape shape{.ranks = 2, .tokens = 30000, .hidden = 8, .experts = 2, .topk = 1};
  Workload workload(shape, trial.seed);
  for (int home = 0; home < shape.ranks; ++home) {
    for (int token = 0; token < shape.tokens; ++token) workload.ids(home)[token] = token / 64 % 2 == 1 ? 1 - home : -1;
  }
  checkOn(trial, createGroup(trial.rank, testConfigFor(shape, /*sms=*/1)), workload);
}

void countersAndAlignment(const Trial& trial) {
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(trial.fit({.capacity = 2000})));
  const CallStyle wide{.idDtype = ncclInt32, .counterDtype = ncclInt64, .globalIds = true};
  checkOn(trial, group, Workload(trial.fit({.capacity = 2000}), trial.seed), wide);
  for (const int alignment : {2, 16, 128}) {
    Workload workload(trial.fit({.expertMajor = true, .alignment = alignment, .capacity = 2000}), trial.seed);
    // An expert without rows has an empty zone.
    for (int home = 0; home < trial.rank.ranks(); ++home) std::ranges::replace(workload.ids(home), 1, -1);
    checkOn(trial, group, workload, alignment == 16 ? wide : CallStyle{});
  }
}

void unevenBatches(const Trial& trial) {
  for (const auto& batches : {std::array{0, 40, 1, 17}, {5, 0, 0, 0}, {0, 0, 0, 0}}) {
    checkBothLayouts(trial, {}, [&](Workload& workload) {
      for (int home = 0; home < trial.rank.ranks(); ++home) workload.shortenBatch(home, batches[home % 4]);
    });
  }
}

void oneHotExpert(const Trial& trial) {
  checkBothLayouts(trial, {.topk = 1}, [&](Workload& workload) {
    for (int home = 0; home < trial.rank.ranks(); ++home) std::ranges::fill(workload.ids(home), 13);
  });
}

void nullForAnEmptyInput(const Trial& trial) {
  const Shape shape = trial.fit({.topk = 1});
  Workload workload(shape, trial.seed);
  for (int home = 0; home < shape.ranks; ++home) std::ranges::fill(workload.ids(home), 0);
  const OwnedGroup group = createGroup(trial.rank, testConfigFor(shape));
  Layer layer(trial.rank, workload);
  if (trial.rank.index() != 0) layer.results.setRows(0);
  layer.run(initHandle(group, shape));
  expect(statusOf(group).incident == LANEWAY_INCIDENT_NONE, "{}", statusOf(group).message);
  trial.rank.meet();
}

void hiddenSizes(const Trial& trial) {
  for (const int hidden : {8, 2688, 2880, 8200, 32768}) checkBothLayouts(trial, {.tokens = 14, .hidden = hidden});
}

void topkSizes(const Trial& trial) {
  // Twice the rows that a rank can expect. Room for any routing would not fit one machine with 64 ranks.
  for (const int topk : {1, 22, 44, 64, 256})
    checkBothLayouts(trial, {.tokens = 12, .experts = 256, .topk = topk, .capacity = 24 * (topk + 1)});
}

// A token's rows on one rank are too many to sum in one piece.
void manyWideRows(const Trial& trial) {
  checkBothLayouts(trial, {.tokens = 5, .hidden = 2880, .experts = 48, .topk = 44});
}

void expertCounts(const Trial& trial) {
  for (const int experts : {4, 28, 16384}) checkBothLayouts(trial, {.tokens = 20, .experts = experts});
}

void usualShape(const Trial& trial) { checkBothLayouts(trial, {}); }

void smallCapacities(const Trial& trial) {
  for (const int capacity : {1, 100}) {
    // Each token stays at home, so every rank is exactly full.
    const Shape shape = trial.fit({.tokens = capacity, .topk = 1, .capacity = capacity});
    checkBothLayouts(trial, shape, [&](Workload& workload) {
      for (int home = 0; home < shape.ranks; ++home) std::ranges::fill(workload.ids(home), home * shape.localExperts());
    });
  }
}

void longBatch(const Trial& trial) {
  checkBothLayouts(trial, {.tokens = 32768, .hidden = 8, .experts = 8, .topk = 2}, {}, /*sms=*/16);
}

void realBatch(const Trial& trial) {
  checkBothLayouts(
      trial, {.tokens = trial.lowLatency ? 32 : 1024, .hidden = 7168, .experts = 256, .topk = 8, .capacity = 9000}, {},
      /*sms=*/16);
}

// The last expert's rows start at 4 GiB.
void hugeOffsets(const Trial& trial) {
  const Shape shape = trial.fit({.tokens = 128,
                                 .hidden = 1 << 20,
                                 .experts = 9,
                                 .topk = 1,
                                 .dtype = ncclFloat32,
                                 .expertMajor = true,
                                 .alignment = 128,
                                 .capacity = 9 * 128});
  Workload workload(shape, trial.seed);
  workload.shortenBatch(0, 9);
  std::iota(workload.ids(0).begin(), workload.ids(0).end(), 0);
  checkOn(trial, createGroup(trial.rank, testConfigFor(shape)), workload);
}

void absentAndRepeatedIds(const Trial& trial) {
  checkBothLayouts(trial, {}, [&](Workload& workload) {
    for (int home = 0; home < trial.rank.ranks(); ++home) {
      const std::span ids = workload.ids(home);
      // The first 16 tokens lack each subset of their 4 columns.
      for (size_t at = 0; at < 64; ++at) {
        if ((at / 4 >> at % 4 & 1) != 0) ids[at] = at % 2 == 0 ? -1 : std::numeric_limits<int64_t>::min();
      }
      ids[67] = ids[64];
      ids[69] = ids[70] = ids[71] = ids[68];
      ids[74] = ids[72];
      ids[75] = ids[73];
    }
  });
}

void sumsBeyondTheRange(const Trial& trial) {
  for (const bool clip : {false, true}) {
    const Variable variable(trial, "LANEWAY_CLIP", clip ? "1" : "0");
    for (const ncclDataType_t dtype : kDtypes) {
      const float largest = ElementType(dtype).largest();
      std::vector<float> values(40, largest / 4);
      values.insert(values.end(), 20, largest);
      values.insert(values.end(), 20, -largest);
      values.insert(values.end(), {std::numeric_limits<float>::quiet_NaN(), std::numeric_limits<float>::infinity()});
      checkBothLayouts(trial, {.dtype = dtype, .clip = clip && dtype != ncclFloat32},
                       [&](Workload& workload) { workload.drawValuesFrom(values); });
    }
  }
}

// Two rows on one rank are added in their own format, which must give the bits of the sum in FP32.
void sumsOfTinyValues(const Trial& trial) {
  for (const auto& [dtype, least] :
       {std::pair(ncclBfloat16, 0x1p-133F), {ncclFloat16, 0x1p-24F}, {ncclFloat32, 0x1p-149F}}) {
    const std::array values{-0.0F, -0.0F, -0.0F, 0.0F, least, -least, 127 * least, 0x1p11F * least, 1.0F, -1.0F};
    checkBothLayouts(trial, {.dtype = dtype}, [&](Workload& workload) { workload.drawValuesFrom(values); });
  }
}

void dropsOverflow(const Trial& trial) {
  for (const int capacity : {40, 101, 150}) {
    const OwnedGroup group = createGroup(trial.rank, droppingConfigFor(trial.fit({.capacity = capacity})));
    checkOn(trial, group, Workload(trial.fit({.capacity = capacity}), trial.seed));
    checkOn(trial, group, Workload(trial.fit({.expertMajor = true, .alignment = 8, .capacity = capacity}), trial.seed));
  }
}

// The figures come from NVIDIA's library, so this also checks the reference.
void dropsWholeTokensFirst(const Trial& trial) {
  const Shape shape{.tokens = 4, .experts = 8, .topk = 1, .expertMajor = true, .alignment = 4, .capacity = 8};
  Workload workload(shape, trial.seed);
  for (int home = 0; home < shape.ranks; ++home) std::ranges::copy(std::array{0, 0, 1, 1}, workload.ids(home).begin());
  const Reference reference(workload);
  const Received& received = reference.received(0);
  expect(received.totalRows == 16 && received.rows.size() == 8, "rank 0 has {} rows", received.totalRows);
  for (int row = 0; row < 8; ++row) {
    const ReceivedRow& found = received.rows[row];
    expect(row < 4 ? found.home == row / 2 && found.token == row % 2 : !found.real(), "row {} is wrong", row);
  }
  checkOn(trial, createGroup(trial.rank, droppingConfigFor(shape)), workload);
}

}  // namespace

std::vector<Scenario> rowScenarios() {
  return {
      {"every dtype in both layouts", 4, everyDtype, kProtocol | kBothAlgorithms},
      {"a batch longer than the rings", 4, ringsWrap, kProtocol | kWideWarps},
      {"tokens that no peer pulls", 2, tokensThatStayHome, kFixedRanks},
      {"counters and alignment", 4, countersAndAlignment, kProtocol | kWideWarps},
      {"uneven and empty batches", 4, unevenBatches, kProtocol | kBothAlgorithms},
      {"all tokens pick one expert", 4, oneHotExpert, kBothAlgorithms},
      {"a rank that received nothing passes NULL", 4, nullForAnEmptyInput},
      {"hidden sizes from 8 to 32768", 4, hiddenSizes, kBothAlgorithms | kHeavy},
      {"top-k from 1 to 256", 4, topkSizes, kBothAlgorithms | kWideWarps},
      {"many wide rows of one token", 4, manyWideRows, kProtocol | kWideWarps},
      {"from 1 to 4096 experts a rank", 4, expertCounts, kBothAlgorithms | kHeavy},
      {"1 rank", 1, usualShape, kBothAlgorithms | kFixedRanks},
      {"3 ranks", 3, usualShape, kBothAlgorithms | kFixedRanks},
      {"6 ranks", 6, usualShape, kBothAlgorithms | kFixedRanks},
      {"capacities of 1 and 100", 4, smallCapacities, kBothAlgorithms},
      {"32768 tokens", 2, longBatch, kBothAlgorithms | kFixedRanks},
      {"a DeepSeek-V3 batch", 8, realBatch, kLargest | kBothAlgorithms | kFixedRanks},
      {"byte offsets past 4 GiB", 1, hugeOffsets, kLargest | kBothAlgorithms | kFixedRanks},
      {"absent and repeated ids", 4, absentAndRepeatedIds, kBothAlgorithms | kWideWarps},
      {"sums of subnormal values and of -0", 4, sumsOfTinyValues, kBothAlgorithms},
      {"sums beyond the range of the dtype", 4, sumsBeyondTheRange, kBothAlgorithms},
      {"overflow is dropped", 4, dropsOverflow, kProtocol | kWideWarps},
      {"expert-major drops whole tokens first", 4, dropsWholeTokensFirst, kFixedRanks},
  };
}

}  // namespace laneway
