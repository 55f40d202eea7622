#include "runtime/window.h"

#include "runtime/format.h"

namespace laneway {
namespace {

// The driver maps shareable memory in pages of this size, so a window costs whole pages anyway.
constexpr size_t kPageBytes = size_t{2} << 20;

}  // namespace

Window::Window(size_t bytes) : bytes_((bytes + kPageBytes - 1) / kPageBytes * kPageBytes) {
  void* memory = nullptr;
  check(nccl().ncclMemAlloc(&memory, bytes_), formatted("allocate a window of {} bytes", bytes_));
  memory_ = static_cast<char*>(memory);
}

Window::~Window() {
  if (window_ != nullptr) settle(comm_, nccl().ncclCommWindowDeregister(comm_, window_));
  nccl().ncclMemFree(memory_);
}

void Window::share(ncclComm_t comm) {
  comm_ = comm;
  check(settle(comm, nccl().ncclCommWindowRegister(comm, memory_, bytes_, &window_, NCCL_WIN_DEFAULT)),
        "register a window");
}

char* Window::peer(int rank) const {
  void* address = nullptr;
  check(nccl().ncclGetLsaDevicePointer(window_, 0, rank, &address), "find a peer's window");
  return static_cast<char*>(address);
}

DevComm::DevComm(ncclComm_t comm, const BarrierPlan& barriers) : comm_(comm) {
  ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  requirements.lsaBarrierCount = barriers.sessionCount();
  check(settle(comm, nccl().ncclDevCommCreate(comm, &requirements, &value_)), "create the device communicator");
}

DevComm::~DevComm() { settle(comm_, nccl().ncclDevCommDestroy(comm_, &value_)); }

}  // namespace laneway
