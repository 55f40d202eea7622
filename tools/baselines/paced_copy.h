// Plain copies over the scale model's link, which show what that link allows.
#pragma once

#include "tools/baselines/contender.h"
#include "tools/baselines/row_kernels.h"
#include "tools/workload/device_tensor.h"
#include "tools/workload/rank.h"

namespace laneway {

// The ranks must be two or more threads on one GPU.
class PacedCopies {
 public:
  // Collective. No copy may have more than `mostBytes`.
  PacedCopies(const Rank& rank, const Pacing& pacing, size_t mostBytes);

  // These queue a copy of whole pieces that have at least `bytes`, to or from all other ranks in turn.
  void queueStores(size_t bytes) const { queueCopy(bytes, /*loads=*/false); }
  void queueLoads(size_t bytes) const { queueCopy(bytes, /*loads=*/true); }
  // Queues that many of the smallest loads, one after the other.
  void queueChain(uint32_t loads) const;

  // Fails unless that many bytes have come to this rank.
  void check(size_t bytes) const;

  static size_t inWholePieces(size_t bytes);

 private:
  void queueCopy(size_t bytes, bool loads) const;

  const Rank& rank_;
  BaselineKernel copy_;
  BaselineKernel chain_;
  DeviceTensor source_;
  DeviceTensor target_;
  DeviceMemory clocks_;
  DeviceMemory ends_;
};

// Collective. In each step every rank stores that many bytes, so both ways of all links are busy. Loads would be
// slower.
std::unique_ptr<Contender> linkFloor(const Rank& rank, const Pacing& pacing, const PerStep<size_t>& bytes);

}  // namespace laneway
