#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <thread>

#include "emulator/progress.h"
#include "emulator/variables.h"
#include "runtime/format.h"

namespace laneway::emulator {

ncclResult_t guarded(const std::function<ncclResult_t()>& body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return ncclUnhandledCudaError;
  } catch (const std::exception& error) {
    printTo(stderr, "laneway emulator: {}\n", error.what());
    return ncclSystemError;
  }
}

Progress::Progress() : blocking_(numberIn("NCCL_COMM_BLOCKING", 1) != 0) {
  run([] {});
}

ncclResult_t Progress::run(const std::function<void()>& body) {
  if (state_ != ncclSuccess) return ncclInvalidArgument;
  const auto call = [body] {
    body();
    return ncclSuccess;
  };
  const std::shared_ptr<void> held = hold();
  if (blocking_) return guarded(call);
  state_ = ncclInProgress;
  std::thread([this, call, held] {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    state_ = guarded(call);
  }).detach();
  return ncclSuccess;
}

std::shared_ptr<void> Progress::hold() {
  ++holders_;
  return {nullptr, [this](void* /*nothing*/) { --holders_; }};
}

void Progress::awaitHolders() const {
  while (holders_ != 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace laneway::emulator
