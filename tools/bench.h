// `laneway bench`: verifies one shape through the public interface, then times it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "emulator/control.h"
#include "tools/workload/workload.h"

namespace laneway {

struct BenchOptions {
  Shape shape;  // its `tokens` sizes the group
  int tokens = 0;
  int sms = 0;  // 0 leaves it to the library
  int rounds = 15;
  int calls = 20;  // of one operation in a round, one behind the other
  bool graph = false;
  bool window = false;
  uint64_t seed = 1;
  // For low latency.
  bool sendOnly = false;
  bool masks = false;
};

constexpr std::array kOperationNames{"route", "dispatch", "combine"};
template <class Value>
using PerOperation = std::array<Value, kOperationNames.size()>;

// In low latency an update does no work.
constexpr size_t firstOperation(const Shape& shape) { return shape.lowLatency ? 1 : 0; }

// Over the rounds, of the slowest rank in each.
struct Timing {
  double medianUs = 0;
  double fastestUs = 0;
  double slowestUs = 0;
  double hostUs = 0;  // the median time that the host takes to queue a call
};

struct BenchResult {
  BenchOptions options;
  std::string device;
  int devices = 0;
  int dispatchSms = 0;
  int combineSms = 0;
  // The mean over the ranks of the tokens that arrive, their own included, times the bytes of a row.
  double payloadBytes = 0;
  uint64_t bufferBytes = 0;
  // Only from a GPU.
  std::optional<PerOperation<Timing>> timings;
  double deviceBytes = 0;  // the fall in free memory for each rank, which includes NCCL's share
  double startupSeconds = 0;
  int compiledPrograms = 0;
  // Only from the emulator: [rank][peer].
  PerOperation<std::vector<std::vector<LanewayLinkTraffic>>> traffic;
};

BenchResult runBench(const BenchOptions& options);

}  // namespace laneway
