// Memory that the ranks of a communicator share, and NCCL's device-side view of that communicator.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "runtime/communicator.h"
#include "runtime/gin_backend.h"

namespace laneway {

// Allocating is local and may fail on one rank. Sharing is collective, so the ranks first agree that all have memory.
// The memory is leaked unless NCCL is surely done with it.
class Window {
 public:
  enum class Place : uint8_t { kDevice, kDeviceOrHost };
  explicit Window(size_t bytes, Place place = Place::kDevice);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();

  // What a window of that size takes.
  static size_t bytesFor(size_t bytes);

  // Collective and blocking.
  void share(const Communicator& comm);

  char* local() const { return memory_; }
  char* peer(int place) const;
  ncclWindow_t handle() const { return window_; }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_;
  char* memory_ = nullptr;
  std::optional<Communicator> comm_;
  ncclWindow_t window_ = nullptr;
};

struct DevCommPlan {
  int barrierSessions = 0;
  // Across teams. The sources, which are lanes or peers, are dealt over the contexts, and each has signals of its own.
  GinBackend gin = GinBackend::kNone;
  bool railsOnly = false;
  int contexts = 0;
  int sources = 0;
  int signalsEach = 0;
  int messagesEach = 0;  // that a queue must hold for a source, or 0 for the backend's own depth

  bool needed() const { return barrierSessions != 0 || contexts != 0; }
  int sourcesPerContext() const { return contexts == 0 ? 0 : (sources + contexts - 1) / contexts; }
  int signalsPerContext() const { return sourcesPerContext() * signalsEach; }
};

class DevComm {
 public:
  // Collective and blocking.
  DevComm(Communicator comm, DevCommPlan plan);
  DevComm(const DevComm&) = delete;
  DevComm& operator=(const DevComm&) = delete;
  ~DevComm();

  // NCCL may have given fewer than the plan asked for.
  int contexts() const { return contexts_; }

  // Only kernels look inside.
  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(&value_, 1)); }

 private:
  Communicator comm_;
  ncclDevComm value_{};  // laid out as the headers in use have it
  int contexts_ = 0;
};

}  // namespace laneway
