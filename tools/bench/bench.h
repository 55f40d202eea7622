// Verifies one case through the public interface and times it, and then each baseline on the same routing.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "emulator/control.h"
#include "tools/balance.h"
#include "tools/bench/decoding.h"
#include "tools/bench/scale_model.h"
#include "tools/bench/score.h"

namespace laneway {

struct Baselines {
  std::string against;              // the path of another library
  bool countersInDispatch = false;  // that library gets them there, and not in its Update
  bool allToAll = false;
  bool oneSided = false;
  bool floor = false;

  bool any() const { return !against.empty() || allToAll || oneSided || floor; }
};

struct BenchOptions {
  Rounds rounds;
  Baselines baselines;
};

// Where the ranks run.
struct Machine {
  // Collective.
  explicit Machine(const Rank& rank);

  bool shared() const { return devices < ranks; }

  std::string device;
  bool emulated = false;
  int ranks = 0;
  int devices = 0;
  int smsPerRank = 0;  // that each can use while the others do too
};

// In the scale model the SMs and the payload are those of a whole rank, and the memory and the balance are those of the
// eighth.
struct BenchResult {
  Case chosen;
  int teamSize = 0;
  bool reordered = false;
  int dispatchSms = 0;
  int combineSms = 0;
  // The mean over the ranks of the tokens that arrive, their own included, times the bytes of a row.
  double payloadBytes = 0;
  uint64_t bufferBytes = 0;
  int compiledPrograms = 0;
  Balance balance{};
  Score laneway{};
  std::optional<double> firstFlagUs{};      // of a dispatch with a signal, on a GPU
  std::optional<DecodingTimes> decoding{};  // in low latency, on a GPU
  std::vector<Score> baselines{};
  SelfCheck selfCheck{};  // of a paced link
  // Only from the emulator: [rank][peer].
  PerStep<std::vector<std::vector<LanewayLinkTraffic>>> traffic{};
};

// Those that have a time. The scale model cannot show routing, which does not run in lanes.
std::vector<Step> timedSteps(const Case& chosen);

// Collective. Every rank gets the result.
BenchResult runCase(Rank& rank, const Machine& machine, const Case& chosen, const BenchOptions& options);

}  // namespace laneway
