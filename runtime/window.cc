#include "runtime/window.h"

#include <cstring>

#include "runtime/error.h"
#include "runtime/format.h"

namespace laneway {
namespace {

// The driver maps shareable memory in pages of this size, so a window costs whole pages anyway.
constexpr size_t kPageBytes = size_t{2} << 20;

ncclDevComm createDevComm(ncclComm_t comm, const DevCommPlan& plan) {
  ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  // Releases only append to this struct.
  requirements.size = nccl().headers.requirementsBytes;
  requirements.version = nccl().headers.version;
  requirements.lsaBarrierCount = plan.barrierSessions;
  if (plan.contexts != 0) {
    requirements.ginType = plan.gin;
    requirements.ginConnectionType = plan.railsOnly ? NCCL_GIN_CONNECTION_RAIL : NCCL_GIN_CONNECTION_FULL;
    requirements.ginContextCount = plan.contexts;
    requirements.ginSignalCount = plan.signalsPerContext();
    requirements.ginStrongSignalsRequired = requirements.ginVaSignalsRequired = false;
  }
  ncclDevComm created{};
  check(settle(comm, nccl().ncclDevCommCreate(comm, &requirements, &created)), "create the device communicator");
  return created;
}

int contextsOf(const ncclDevComm& devComm) {
  uint32_t count = 0;
  std::memcpy(&count, reinterpret_cast<const char*>(&devComm) + nccl().headers.contextCountOffset, sizeof(count));
  return static_cast<int>(count);
}

}  // namespace

size_t Window::bytesFor(size_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

Window::Window(size_t bytes) : bytes_(bytesFor(bytes)) {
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

char* Window::peer(int place) const {
  void* address = nullptr;
  check(nccl().ncclGetLsaDevicePointer(window_, 0, place, &address), "find a peer's window");
  return static_cast<char*>(address);
}

DevComm::DevComm(ncclComm_t comm, DevCommPlan plan) : comm_(comm), value_(createDevComm(comm, plan)) {
  if (const int given = contextsOf(value_); given < plan.contexts) {
    // Each context then has more lanes, and needs their signals.
    settle(comm_, nccl().ncclDevCommDestroy(comm_, &value_));
    requireUsage(given > 0, "NCCL gave no GIN context. NCCL_DEBUG=INFO shows why.");
    plan.contexts = given;
    value_ = createDevComm(comm, plan);
  }
  contexts_ = plan.contexts;
}

DevComm::~DevComm() { settle(comm_, nccl().ncclDevCommDestroy(comm_, &value_)); }

}  // namespace laneway
