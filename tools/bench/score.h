// Timing and checking one contender.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "tools/baselines/contender.h"
#include "tools/bench/timing.h"

namespace laneway {

// From making a group to the end of its first calls.
struct Startup {
  double seconds = 0;
  double deviceBytes = 0;  // the fall in free memory for each rank, which includes NCCL's share
};

struct Entrant {
  const char* key = "";  // in JSON
  std::string name{};
};
inline Entrant allToAllEntrant() { return {"all_to_all", "NCCL all-to-all"}; }
inline Entrant oneSidedEntrant() { return {"one_sided", "one-sided puts"}; }

struct Score : Entrant {
  std::string refusal{};  // why it did not run, or empty
  PerStep<std::optional<Timing>> timings{};
  std::optional<Startup> startup{};
};

// All of these are collective.

// `start` must end with its work done.
Startup measureStartup(const Rank& rank, const std::function<void()>& start);

// Times a step and checks what the timed calls left. The emulator makes one call and gives no time.
std::optional<Timing> measureStep(const Rank& rank, Contender& contender, Step step, const Rounds& rounds);

// Makes a baseline and measures its steps. A failure names it.
using MakeContender = std::function<std::unique_ptr<Contender>(Score& score)>;
Score scoreBaseline(const Rank& rank, const Entrant& entrant, const std::vector<Step>& steps, const Rounds& rounds,
                    const MakeContender& make);

}  // namespace laneway
