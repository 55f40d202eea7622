// The calls that are under way on one communicator.
#pragma once

#include <nccl.h>

#include <atomic>
#include <functional>
#include <memory>

namespace laneway::emulator {

// Turns what `body` throws into NCCL's code.
ncclResult_t guarded(const std::function<ncclResult_t()>& body);

class Progress {
 public:
  // As in NCCL, NCCL_COMM_BLOCKING=0 makes it non-blocking. Its creation then ends a moment later.
  Progress();

  bool blocking() const { return blocking_; }
  // What ncclCommGetAsyncError says. No other call may be made while it is ncclInProgress.
  ncclResult_t state() const { return state_; }

  // Like NCCL's, a non-blocking communicator returns success at once, and runs `body` later on a thread.
  ncclResult_t run(const std::function<void()>& body);

  // The communicator lives while any copy of this does.
  std::shared_ptr<void> hold();
  void awaitHolders() const;

 private:
  bool blocking_;
  std::atomic<ncclResult_t> state_ = ncclSuccess;
  std::atomic<int> holders_ = 0;
};

}  // namespace laneway::emulator
