// A group as Python uses it. Its calls never overlap, whatever their streams, and each has a handle of its own.
#pragma once

#include <laneway/extensions.h>
#include <laneway/inspect.h>

#include <optional>
#include <vector>

#include "python/laneway/binding/communicator.h"
#include "python/laneway/binding/python.h"
#include "runtime/error.h"
#include "runtime/stream.h"

namespace laneway::python {

inline void succeed(ncclResult_t result) {
  if (result != ncclSuccess) throw Error(result, lanewayGetLastError());
}

// Whether the kernels run on the emulator, where tensors are on the CPU.
bool isEmulated();

// All that a handle is made from, but its memory.
struct HandleKind {
  ncclEpLayout_t layout;
  int topk;
  ncclEpHandleConfig_t config;
  std::optional<lanewayHandleOptions_t> options;

  const lanewayHandleOptions_t* givenOptions() const { return options ? &*options : nullptr; }
};

using OwnedHandle = std::unique_ptr<ncclEpHandle, decltype(&ncclEpHandleDestroy)>;

// Every member needs Python's lock, and releases it while it waits or launches.
class OwnGroup {
 public:
  // Collective. `explain` turns a message of the library into an exception.
  OwnGroup(const OwnCommunicator& comm, const ncclEpGroupConfig_t& config, const lanewayGroupOptions_t& options,
           size_t slots, PyObject* explain);

  ncclEpGroup_t get() const;
  PyObject* explain() const { return explain_.get(); }
  bool isEager() const { return !isLowLatency() && config_.max_recv_tokens_per_rank == 0; }
  bool isLowLatency() const { return config_.algorithm == NCCL_EP_ALGO_LOW_LATENCY; }
  int ranks() const { return ranks_; }
  // Of the received rows, or 0 in high throughput.
  size_t blocks() const { return isLowLatency() ? slots_ : 0; }

  // On the emulator PyTorch has no streams, and ranks that are threads must not share the default one.
  CUstream streamFor(CUstream given) const { return emulatorsStream_ ? emulatorsStream_->get() : given; }

  // It lets go of Python's lock, since the first handle of low latency is collective.
  OwnedHandle makeHandle(const HandleKind& kind, const ncclEpTensor_t* memory) const;

  // Queues `work` behind the group's earlier calls, after completing one that is pending.
  template <class Work>
  void queue(CUstream stream, Work work) {
    // Its tensors are freed last, under Python's lock.
    const std::optional<Pending> earlier = std::exchange(pending_, std::nullopt);
    unlocked([&] {
      if (earlier) succeed(ncclEpComplete(earlier->handle.get(), nullptr, latest_.value_or(stream)));
      follow(stream);
      work();
      // PyTorch reads CPU tensors at once.
      if (emulatorsStream_) wait(stream);
    });
  }

  // Keeps the handle and the arguments of a call with `send_only` until it is completed.
  void leavePending(OwnedHandle handle, const Arguments& arguments);
  // The number of the latest such call.
  uint64_t sends() const { return sends_; }
  // Makes `stream` wait for the whole of the call with that number.
  void complete(CUstream stream, uint64_t send);

  void wait(CUstream stream) const;
  void close();

 private:
  struct Pending {
    OwnedHandle handle;
    std::vector<Object> arguments;
  };

  void follow(CUstream stream);

  ncclEpGroupConfig_t config_;
  size_t slots_;
  int ranks_;
  CUcontext context_;
  std::optional<Stream> emulatorsStream_;
  Object explain_;
  std::optional<Bridge> bridge_;
  ncclEpGroup_t group_ = nullptr;
  std::optional<CUstream> latest_;  // the stream of the latest call
  std::optional<Pending> pending_;
  uint64_t sends_ = 0;
};

}  // namespace laneway::python
