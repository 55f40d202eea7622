// `laneway bench`: verifies one shape through the public interface, then times it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "emulator/control.h"
#include "tools/case.h"
#include "tools/launcher.h"

namespace laneway {

struct BenchOptions : Case {
  int rounds = 15;
  int calls = 20;  // of one operation in a round, one behind the other
  bool graph = false;
};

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
  int teamSize = 0;
  bool reordered = false;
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

// The ranks are threads, or else this process is the `launched` one. Then every process gets the result.
BenchResult runBench(const BenchOptions& options, const std::optional<Launched>& launched);

}  // namespace laneway
