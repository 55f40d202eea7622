// What torchrun, mpirun or srun tells a process about its rank.
#pragma once

#include <optional>
#include <string>

#include "runtime/settings.h"

namespace laneway {

struct Launched {
  int rank = 0;
  int ranks = 0;
  int localRank = 0;
  std::string root;  // HOST:PORT, at which rank 0 listens for the others

  bool oneMachine() const { return root.starts_with("127."); }
};

// Nothing if no launcher has started this process as one of several. `root` is a host with or without a port, or empty
// to take the launcher's word.
std::optional<Launched> launchedAs(Settings& settings, const std::string& root);

}  // namespace laneway
