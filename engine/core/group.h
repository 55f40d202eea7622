// One rank's part of a group: its plans, kernels and buffers.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/core/algorithm.h"
#include "engine/core/cubins.h"
#include "engine/core/departure.h"
#include "engine/core/handle_pool.h"
#include "engine/core/tensor.h"
#include "engine/core/watcher.h"
#include "runtime/mailbox.h"
#include "runtime/roommates.h"
#include "runtime/seating.h"

namespace laneway {

using AlgorithmFor = std::unique_ptr<Algorithm> (*)(const GroupConfig&);

// All that a caller says of a new group.
struct GroupRequest {
  ncclEpGroupConfig_t config;
  lanewayGroupOptions_t options;
};
using ReadRequest = std::function<GroupRequest()>;

class Group {
 public:
  // Collective and blocking. It fails on all ranks or on none, and so calls `readRequest` where the others hear of its
  // error.
  Group(ncclComm_t comm, const ReadRequest& readRequest, AlgorithmFor algorithmFor);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  // Comes before the destructor. If it fails, the GPU or NCCL may still use the group, which must then be leaked.
  void leave();

  AddressSpace addresses(bool capturing) const {
    return {device_, comm_.get(), topology_.rank % topology_.teamSize, capturing};
  }
  const Seating& seating() const { return *seating_; }
  // A digest of this rank's number and of all seats.
  uint32_t sitting() const { return sitting_; }
  const Device& device() const { return device_; }
  Algorithm& algorithm() const { return *algorithm_; }
  const GroupPlan& plan() const { return algorithm_->plan(); }
  const GroupConfig& config() const { return config_; }
  Departure& departure() { return *departure_; }
  const Peers& peers() const { return peers_; }
  DevCommBytes devComm() const;
  const Window& window() const { return local_->window; }
  const Kernel& kernel(KernelId id) const { return local_->kernels[id]; }
  // Those that were not in the cache.
  int compiledPrograms() const { return local_->compiledPrograms; }
  const Watcher& watcher() const { return local_->watcher; }
  const Bridge& bridge() const { return local_->bridge; }
  HandlePool& handlePool() { return local_->handlePool; }

  bool hasExperts() const { return topology_.rank >= config().attentionRanks; }
  int usableSlots() const { return config_.usableSlots(topology_.rank); }
  bool hasTokens() const { return config().attentionRanks == 0 || !hasExperts(); }

  // Eager mode: waits for the stream, and gives what a value on the device then is.
  template <class Value>
  Value read(const Value* value, CUstream stream) const {
    static_assert(sizeof(Value) <= kLineBytes);
    copyOn(stream, local_->readBack.get(), value, sizeof(Value));
    synchronize(stream);
    return *reinterpret_cast<const Value*>(local_->readBack.get());
  }

  // The device memory that the library itself has asked for.
  size_t bufferBytes() const;

 private:
  // All that a rank can make without its peers.
  struct Local {
    Local(const GroupPlan& plan, int rank, const ncclEpAllocConfig_t& allocator, const Cubins& cubins);

    std::vector<Kernel> kernels;
    int compiledPrograms;
    Window window;
    DeviceMemory state;
    Watcher watcher;
    HandlePool handlePool;
    Bridge bridge;
    HostMemory readBack;
  };

  void create(const ReadRequest& readRequest, AlgorithmFor algorithmFor);
  void connect(uint64_t id);
  void logSummary();

  Settings settings_;
  Communicator comm_;
  Topology topology_;
  Device device_;
  GroupConfig config_;
  std::shared_ptr<Roommates> roommates_;
  std::unique_ptr<Mailbox> mailbox_;
  std::unique_ptr<Seating> seating_;
  std::unique_ptr<Local> local_;
  std::unique_ptr<DevComm> devComm_;
  std::unique_ptr<Algorithm> algorithm_;
  std::unique_ptr<Departure> departure_;
  Peers peers_{};
  uint32_t sitting_ = 0;
};

}  // namespace laneway
