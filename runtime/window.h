// Memory that the ranks of a communicator share, and NCCL's device-side view of that communicator.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "runtime/nccl_api.h"
#include "runtime/sm_budget.h"
#include "runtime/topology.h"

namespace laneway {

// Allocating is local and may fail on one rank. Sharing is collective, so the ranks first agree that all have memory.
class Window {
 public:
  explicit Window(size_t bytes);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();

  // Collective and blocking.
  void share(ncclComm_t comm);

  char* local() const { return memory_; }
  char* peer(int rank) const;
  ncclWindow_t handle() const { return window_; }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_;
  char* memory_ = nullptr;
  ncclComm_t comm_ = nullptr;
  ncclWindow_t window_ = nullptr;
};

class DevComm {
 public:
  // Collective and blocking.
  DevComm(ncclComm_t comm, const BarrierPlan& barriers);
  DevComm(const DevComm&) = delete;
  DevComm& operator=(const DevComm&) = delete;
  ~DevComm();

  // Only kernels look inside.
  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(&value_, 1)); }

 private:
  ncclComm_t comm_;
  ncclDevComm value_{};
};

}  // namespace laneway
