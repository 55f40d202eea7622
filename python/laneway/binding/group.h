// A group as Python uses it. Its calls never overlap, whatever their streams, and each has a handle of its own.
#pragma once

#include <laneway/extensions.h>
#include <laneway/inspect.h>

#include <functional>
#include <list>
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
  lanewayHandleOptions_t options;
  size_t blocks;  // of the received rows, or 0 if they follow each other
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
  size_t slots() const { return slots_; }

  // On the emulator PyTorch has no streams, and ranks that are threads must not share the default one.
  CUstream streamFor(CUstream given) const { return emulatorsStream_ ? emulatorsStream_->get() : given; }

  // It lets go of Python's lock, since the first handle of low latency is collective.
  OwnedHandle makeHandle(const HandleKind& kind, const ncclEpTensor_t* memory) const;

  // Queues `work` behind the group's earlier calls, after completing those that are pending.
  template <class Work>
  void queue(CUstream stream, Work work) {
    while (!pending_.empty()) finish(pending_.begin(), stream);
    launch(stream, work);
  }

  // Queues a call with `send_only`, and keeps its handle and arguments until it is completed. The call before it may
  // stay pending, unless that has the same `routing`.
  void send(CUstream stream, OwnedHandle handle, const void* routing, const Arguments& arguments,
            const std::function<ncclResult_t(ncclEpHandle_t)>& firstHalf);
  // The number of the latest such call.
  uint64_t sends() const { return sends_; }
  // Makes `stream` wait for the whole of the call with that number.
  void complete(CUstream stream, uint64_t send);

  void wait(CUstream stream) const;
  void close();

 private:
  struct Pending {
    uint64_t send;
    OwnedHandle handle;
    const void* routing;
    std::vector<Object> arguments;
  };

  template <class Work>
  void launch(CUstream stream, Work work) {
    unlocked([&] {
      follow(stream);
      work();
      // PyTorch reads CPU tensors at once.
      if (emulatorsStream_) wait(stream);
    });
  }

  // Queues the second half of a call, and makes `stream` wait for it.
  void finish(std::list<Pending>::iterator call, CUstream stream);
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
  std::list<Pending> pending_;      // at most two, the earlier first
  bool hasRoomForTwo_ = true;
  uint64_t sends_ = 0;
};

}  // namespace laneway::python
