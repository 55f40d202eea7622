#include "runtime/window.h"

#include <cstring>

#include "runtime/driver_api.h"
#include "runtime/error.h"
#include "runtime/format.h"

namespace laneway {
namespace {

// The driver maps shareable memory in pages of this size, so a window costs whole pages anyway.
constexpr size_t kPageBytes = size_t{2} << 20;

// With headers that lack these fields, NCCL takes its default backend, which is the one that the communicator reports.
void askForBackend(auto& requirements, GinBackend gin) {
  if constexpr (requires { requirements.ginType; }) requirements.ginType = static_cast<ncclGinType_t>(gin);
  if constexpr (requires { requirements.ginStrongSignalsRequired; }) {
    requirements.ginStrongSignalsRequired = ordersPuts(gin);
    requirements.ginVaSignalsRequired = false;
  }
}

ncclDevComm createDevComm(const Communicator& comm, const DevCommPlan& plan) {
  ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  // Releases only append to this struct.
  requirements.size = nccl().headers.requirementsBytes;
  requirements.version = nccl().headers.version;
  requirements.lsaBarrierCount = plan.barrierSessions;
  if (plan.contexts != 0) {
    askForBackend(requirements, plan.gin);
    requirements.ginConnectionType = plan.railsOnly ? NCCL_GIN_CONNECTION_RAIL : NCCL_GIN_CONNECTION_FULL;
    requirements.ginContextCount = plan.contexts;
    requirements.ginSignalCount = plan.signalsPerContext();
    requirements.ginQueueDepth = plan.sourcesPerContext() * plan.messagesEach;
  }
  const auto held = std::make_shared<std::pair<ncclDevCommRequirements, ncclDevComm>>(requirements, ncclDevComm{});
  comm.run("create the device communicator",
           [held](ncclComm_t known) { return nccl().ncclDevCommCreate(known, &held->first, &held->second); });
  return held->second;
}

void destroyDevComm(const Communicator& comm, const ncclDevComm& devComm) {
  const auto held = std::make_shared<ncclDevComm>(devComm);
  comm.tryRun("destroy the device communicator",
              [held](ncclComm_t known) { return nccl().ncclDevCommDestroy(known, held.get()); });
}

// Host memory that NCCL can register and free as it does its own.
void* allocateOnHost(size_t bytes) {
  constexpr std::string_view kAction = "allocate a window on the device or the host";
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
  CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle = 0;
  CUdeviceptr memory = 0;
  check(driver().cuCtxGetDevice(&access.location.id), kAction);
  check(driver().cuMemCreate(&handle, bytes, &properties, 0), kAction);
  check(driver().cuMemAddressReserve(&memory, bytes, kPageBytes, 0, 0), kAction);
  check(driver().cuMemMap(memory, bytes, 0, handle, 0), kAction);
  check(driver().cuMemSetAccess(memory, bytes, &access, 1), kAction);
  return reinterpret_cast<void*>(memory);  // NOLINT(performance-no-int-to-ptr): the driver's pointer type
}

int contextsOf(const ncclDevComm& devComm) {
  uint32_t count = 0;
  std::memcpy(&count, reinterpret_cast<const char*>(&devComm) + nccl().headers.contextCountOffset, sizeof(count));
  return static_cast<int>(count);
}

}  // namespace

size_t Window::bytesFor(size_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

Window::Window(size_t bytes, Place place) : bytes_(bytesFor(bytes)) {
  void* memory = nullptr;
  if (const ncclResult_t result = nccl().ncclMemAlloc(&memory, bytes_); result != ncclSuccess) {
    if (place == Place::kDevice) check(result, formatted("allocate a window of {} bytes", bytes_));
    memory = allocateOnHost(bytes_);
  }
  memory_ = static_cast<char*>(memory);
}

Window::~Window() {
  const auto deregister = [window = window_](ncclComm_t comm) { return nccl().ncclCommWindowDeregister(comm, window); };
  if (!comm_ || (window_ == nullptr ? !comm_->stuck() : comm_->tryRun("deregister a window", deregister)))
    nccl().ncclMemFree(memory_);
}

void Window::share(const Communicator& comm) {
  comm_ = comm;
  const auto made = std::make_shared<ncclWindow_t>();
  comm.run("register a window", [made, memory = memory_, bytes = bytes_](ncclComm_t known) {
    return nccl().ncclCommWindowRegister(known, memory, bytes, made.get(), NCCL_WIN_DEFAULT);
  });
  window_ = *made;
}

char* Window::peer(int place) const {
  void* address = nullptr;
  check(nccl().ncclGetLsaDevicePointer(window_, 0, place, &address), "find a peer's window");
  return static_cast<char*>(address);
}

DevComm::DevComm(Communicator comm, DevCommPlan plan) : comm_(std::move(comm)), value_(createDevComm(comm_, plan)) {
  if (const int given = contextsOf(value_); given < plan.contexts) {
    // Each context then has more sources, and needs their signals.
    destroyDevComm(comm_, value_);
    requireUsage(given > 0, "NCCL gave no GIN context. NCCL_DEBUG=INFO shows why.");
    plan.contexts = given;
    value_ = createDevComm(comm_, plan);
  }
  contexts_ = plan.contexts;
}

DevComm::~DevComm() { destroyDevComm(comm_, value_); }

}  // namespace laneway
