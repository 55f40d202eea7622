// A scenario is a function that every rank of a cluster runs. It fails by throwing, which `expect` does.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "tests/harness/board.h"
#include "tools/workload/layer.h"

namespace laneway {

struct Scenario;

// One rank's run of a scenario.
class Trial {
 public:
  Trial(const Rank& ownRank, Board& board, int socket, uint64_t givenSeed, const Scenario& scenario);

  Target target() const { return board_.target; }

  // The shape with this trial's ranks and algorithm. If there are more ranks than the scenario asked for, each keeps
  // its number of experts.
  Shape fit(Shape shape = {}) const;

  // Tells the test that this rank has passed. It happens by itself when the scenario returns.
  void pass() const;

  // Collective. Returns the sum of every rank's number.
  int64_t sum(int64_t number) const;

  // The most SMs that each rank can have.
  int mostSms() const;

  // A timeout for a scenario to sit out. It grows with the ranks, which share few cores.
  std::chrono::nanoseconds shortTimeout() const;

  // Collective. Runs `body` on the same ranks in a new communicator.
  void withNewCommunicator(const std::function<void(Rank&, const Trial&)>& body) const;

  const Rank& rank;
  const uint64_t seed;
  const bool lowLatency;
  const int usualRanks;  // as in the table

 private:
  Board& board_;
  int socket_;
  const Scenario& scenario_;
};

enum Trait : uint16_t {
  kProtocol = 1,       // small enough to run under every sanitizer
  kProperty = 2,       // draws its cases from the seed
  kEmulatorOnly = 4,   // needs what only the emulator can count or cause
  kProcessesOnly = 8,  // needs ranks with environments or lives of their own
  kLargest = 16,       // runs only with --full
  kFatal = 32,         // leaves the cluster unusable
  kLowLatency = 64,
  kBothAlgorithms = 128,  // the table has it twice, once with kLowLatency
  kFixedRanks = 256,      // needs exactly its number of ranks; the others also run on more, across teams
  kOneTeam = 512,         // is about what only one team does
  kSeveralTeams = 1024,
  kHeavy = 2048,      // more than 8 ranks of it do not fit one machine
  kRankOrder = 4096,  // is about ranks that are out of host order
  kWideWarps = 8192,  // takes other paths with warps of 32 threads than with 2
  kNotOnEfa = 16384,  // goes on without a dead rank, or chooses the backend itself
};

struct Scenario {
  std::string name;
  int ranks;
  void (*run)(const Trial& trial);
  int traits = 0;
  std::string logged{};  // text that the ranks must print

  bool has(Trait trait) const { return (traits & trait) != 0; }
};

// The one table, ordered by the number of ranks.
const std::vector<Scenario>& scenarios();

}  // namespace laneway
