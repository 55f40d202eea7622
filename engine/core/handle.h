// A handle: the memory of one row map, what the host knows of it, and the calls on it.
#pragma once

#include <optional>

#include "engine/core/group.h"
#include "engine/core/payload.h"

namespace laneway {

// The ids of a batch.
struct Routing {
  Ids ids;
  int tokens;
};

class Handle {
 public:
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  virtual ~Handle() = default;

  // Each call checks all of its arguments before it launches anything.
  virtual void update(const Tensor& ids, const ncclEpLayoutInfo_t& info, CUstream stream) = 0;
  virtual void dispatch(const DispatchArguments& arguments, CUstream stream) = 0;
  virtual void combine(const CombineArguments& arguments, CUstream stream) = 0;
  // Queues what a call with `send_only` has left.
  virtual void complete(CUstream /*stream*/) { group_.watcher().requireHealthy(); }
  virtual bool hasPendingCall() const { return false; }

  // For the next routings. `table` may be null.
  void place(const ncclEpTensor_t* table, lanewaySplit_t split);

  Group& group() const { return group_; }
  const HandleShape& shape() const { return shape_; }

  // The routing of the latest update. Fails before the first.
  const Routing& routing() const;

 protected:
  // `memory` is as for `Algorithm::makeHandle`.
  Handle(Group& group, const HandleShape& shape, const ncclEpTensor_t* memory);

  // For the end of a constructor, after all that is collective, since this may fail on one rank alone.
  void takeMemory();
  bool usesCallersMemory() const { return callersMemory_ != nullptr; }
  // Checks the ids of an update.
  Routing routingOf(const Tensor& ids, const AddressSpace& space) const;
  Table table(const AddressSpace& space) const;
  // The tensor's rows, which must be at most a batch.
  int boundedBatch(const Tensor& tensor) const;

  std::optional<Routing> routing_;

 private:
  friend class Launch;

  Group& group_;
  HandleShape shape_;
  Table table_{};
  HandlePool::Lease lease_;
  char* callersMemory_ = nullptr;
  bool launched_ = false;
};

// One call of a handle on a stream.
class Launch {
 public:
  // The first half of a call fails at once if the group has failed. The second runs, to clear the outputs.
  enum class Half : uint8_t { kFirst, kSecond };
  Launch(Handle& handle, CUstream stream, Half part = Half::kFirst);

  AddressSpace addresses() const { return handle_.group().addresses(capture_.has_value()); }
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
