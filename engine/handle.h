// A handle: the memory of one row map, and what the host knows of it.
#pragma once

#include <optional>

#include "engine/group.h"
#include "engine/tensor.h"

namespace laneway {

// The ids of a batch.
struct Routing {
  const void* ids;
  bool wide;
  int tokens;
};

class Handle {
 public:
  // `memory` is the caller's, or null to take it from the group's pool. Collective if a low-latency group needs a
  // larger inbox for it.
  Handle(Group& group, const HandleShape& shape, const ncclEpTensor_t* memory);

  Group& group() const { return group_; }
  const HandleShape& shape() const { return shape_; }
  const ll::InboxLayout& inbox() const { return inbox_; }
  bool usesCallersMemory() const { return callersMemory_ != nullptr; }

  // Checks the ids of an update.
  Routing routingOf(const Tensor& ids, const AddressSpace& space) const;
  void setRouting(const Routing& routing) {
    routing_ = routing;
    receivedRows.reset();
    promisedRows.reset();
  }
  // That of the latest update. Fails before the first.
  const Routing& routing() const;
  // High throughput: the batch, which the tensor must have as rows. Without an update or import, the caller's memory
  // may still hold a routing: then the tensor decides, and the kernel checks.
  int batchOf(const Tensor& tensor) const;

  // Eager mode: the rows that the routing was last seen to bring.
  std::optional<int> receivedRows;
  // Eager mode: the most that the caller says it brings.
  std::optional<size_t> promisedRows;
  // Low latency: the batch of the latest dispatch.
  std::optional<int> dispatchedTokens;
  // Low latency: ncclEpMaskClean has dropped the second half of its latest call.
  bool lostPending = false;

 private:
  friend class Launch;

  int boundedBatch(const Tensor& tensor) const;

  Group& group_;
  HandleShape shape_;
  ll::InboxLayout inbox_{};
  HandlePool::Lease lease_;
  char* callersMemory_ = nullptr;
  bool launched_ = false;
  std::optional<Routing> routing_;
};

// One call of a handle on a stream.
class Launch {
 public:
  // The first half of a call fails at once if the group has failed. The second runs, to clear the outputs.
  enum class Half : uint8_t { kFirst, kSecond };
  Launch(Handle& handle, CUstream stream, Half part = Half::kFirst);

  AddressSpace addresses() const { return {handle_.group(), capture_.has_value()}; }
  CUstream stream() const { return stream_; }
  char* handleMemory() const { return lease_ ? lease_->memory : handle_.callersMemory_; }

  template <class Call>
  void run(const Kernel& kernel, Call& call, size_t sharedBytes, Domain domain = Domain::kRemote) {
    useMemory();
    kernel.launch(&call, sizeof(call), sharedBytes, stream_, domain);
    handle_.group().departure().noteLaunch(kernel, capture_.has_value());
  }

 private:
  void useMemory();

  Handle& handle_;
  ContextScope context_;
  CUstream stream_;
  std::optional<Capture> capture_;
  HandlePool::Lease lease_;
};

}  // namespace laneway
