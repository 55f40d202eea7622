// Two ways to exchange runs of rows between all ranks: NCCL's sends and receives, and puts into windows.
#pragma once

#include <functional>

#include "tools/baselines/permutation.h"
#include "tools/workload/device_tensor.h"
#include "tools/workload/rank.h"

namespace laneway {

// Making one is collective.
class AllToAll {
 public:
  AllToAll(const AllToAll&) = delete;
  AllToAll& operator=(const AllToAll&) = delete;
  virtual ~AllToAll() = default;

  // Returns a function that queues one exchange from the send segments to the receive segments. All ranks call it.
  virtual std::function<void()> prepare(const Runs& runs) = 0;
  // Fails if an exchange gave up on a rank.
  virtual void checkCompleted() const {}

  DeviceTensor send;
  DeviceTensor receive;

 protected:
  AllToAll(const Rank& rank, size_t rows, size_t rowBytes, bool inWindows);
};

std::unique_ptr<AllToAll> ncclAllToAll(const Rank& rank, size_t rows, size_t rowBytes);

// Throws a Refusal across teams.
std::unique_ptr<AllToAll> oneSidedAllToAll(const Rank& rank, size_t rows, size_t rowBytes, int sms);

}  // namespace laneway
