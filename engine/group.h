// One rank's part of a group: its plans, kernels and buffers.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "engine/departure.h"
#include "engine/group_plan.h"
#include "engine/handle_pool.h"
#include "engine/kernels.h"
#include "engine/ll/inboxes.h"
#include "engine/watcher.h"
#include "runtime/mailbox.h"
#include "runtime/roommates.h"
#include "runtime/seating.h"

namespace laneway {

class Handle;
class Launch;

// The receiving half of a low-latency call with `send_only`.
struct Pending {
  Handle* handle;
  CUstream stream;
  std::function<void(Launch&)> finish;
};

class Group {
 public:
  // Collective and blocking. It fails on all ranks or on none, and so calls `readConfig` where the others hear of its
  // error.
  Group(ncclComm_t comm, const std::function<ncclEpGroupConfig_t()>& readConfig);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  // Comes before the destructor. If it fails, the GPU or NCCL may still use the group, which must then be leaked.
  void leave();

  // The caller's, to which its windows belong.
  ncclComm_t comm() const { return comm_.get(); }
  int placeInCallersTeam() const { return topology_.rank % topology_.teamSize; }
  const Seating& seating() const { return *seating_; }
  // A digest of this rank's number and of all seats.
  uint32_t sitting() const { return sitting_; }
  const Device& device() const { return device_; }
  const GroupPlan& plan() const { return plan_; }
  const GroupConfig& config() const { return plan_.config; }
  Departure& departure() { return *departure_; }
  const Peers& peers() const { return peers_; }
  DevCommBytes devComm() const;
  const Window& window() const { return local_->window; }
  const Kernels& kernels() const { return local_->kernels; }
  const Watcher& watcher() const { return local_->watcher; }
  const Bridge& bridge() const { return local_->bridge; }
  HandlePool& handlePool() { return local_->handlePool; }
  ll::InboxLayout inboxFor(const HandleShape& shape) { return inboxes_->fitting(shape); }

  bool hasExperts() const { return topology_.rank >= config().attentionRanks; }
  bool hasTokens() const { return config().attentionRanks == 0 || !hasExperts(); }

  // Eager mode: waits for the stream, and gives what a row map's header then holds.
  ht::RowMapHeader read(const ht::RowMapHeader* header, CUstream stream) const;

  // The device memory that the library itself has asked for.
  size_t bufferBytes() const;

  std::optional<Pending> pending;

 private:
  // All that a rank can make without its peers.
  struct Local {
    Local(const GroupPlan& plan, int rank, const ncclEpAllocConfig_t& allocator, const Cubins& cubins);

    Kernels kernels;
    Window window;
    DeviceMemory state;
    Watcher watcher;
    HandlePool handlePool;
    Bridge bridge;
    HostMemory readHeader;
  };

  void create(const std::function<ncclEpGroupConfig_t()>& readConfig);
  void connect(uint64_t id);
  void logSummary();

  Settings settings_;
  Communicator comm_;
  Topology topology_;
  Device device_;
  GroupPlan plan_;
  std::shared_ptr<Roommates> roommates_;
  std::unique_ptr<Mailbox> mailbox_;
  std::unique_ptr<Seating> seating_;
  std::unique_ptr<Local> local_;
  std::unique_ptr<DevComm> devComm_;
  std::unique_ptr<ll::Inboxes> inboxes_;
  std::unique_ptr<Departure> departure_;
  Peers peers_{};
  uint32_t sitting_ = 0;
};

}  // namespace laneway
