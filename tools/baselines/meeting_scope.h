// Lets a library whose set-up waits for the whole GPU run with ranks that share one.
#pragma once

#include "tools/workload/rank.h"

namespace laneway {

// While one lives, this thread meets the other ranks on the host before and after each ncclAllGather and ncclAllReduce
// that it makes. So no rank waits for the GPU while a peer's collective spins for it. The command defines those two
// functions itself for this, and passes them on.
class MeetingScope {
 public:
  explicit MeetingScope(const Rank& rank);
  MeetingScope(const MeetingScope&) = delete;
  MeetingScope& operator=(const MeetingScope&) = delete;
  ~MeetingScope();
};

}  // namespace laneway
