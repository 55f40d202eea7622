#include "runtime/device.h"

#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "runtime/format.h"

namespace laneway {
namespace {

int attributeOf(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, device), "query the device");
  return value;
}

int architectureOf(CUdevice device) {
  return 10 * attributeOf(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
         attributeOf(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

}  // namespace

Device::Device(int ordinal) {
  check(driver().cuDeviceGet(&device_, ordinal), "find the device");
  check(driver().cuDevicePrimaryCtxRetain(&context_, device_), "open the device");
  driver().cuCtxSetCurrent(context_);
}

Device::~Device() { driver().cuDevicePrimaryCtxRelease(device_); }

bool Device::reaches(const void* address) const {
  const void*& known = reached_[reinterpret_cast<uintptr_t>(address) * 0x9E3779B97F4A7C15 >> 56];
  if (known == address) return address != nullptr;
  CUdeviceptr mapped = 0;
  const bool reachable = driver().cuPointerGetAttribute(&mapped, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                                        devicePointer(address)) == CUDA_SUCCESS ||
                         attributeOf(device_, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) != 0;
  if (reachable) known = address;
  return reachable;
}

DeviceLimits Device::limits() const {
  return {.sms = attributeOf(device_, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .architecture = architectureOf(device_),
          .sharedBytes = attributeOf(device_, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
}

GpuId Device::id() const {
  CUuuid uuid{};
  check(driver().cuDeviceGetUuid(&uuid, device_), "identify the GPU");
  return std::to_array(uuid.bytes);
}

ContextScope::ContextScope(CUcontext context) {
  driver().cuCtxGetCurrent(&previous_);
  switched_ = previous_ != context;
  if (switched_) driver().cuCtxSetCurrent(context);
}

ContextScope::~ContextScope() {
  if (switched_) driver().cuCtxSetCurrent(previous_);
}

void FreeDeviceMemory::operator()(char* memory) const { driver().cuMemFree(devicePointer(memory)); }

DeviceMemory allocateDevice(size_t bytes) {
  CUdeviceptr memory = 0;
  check(driver().cuMemAlloc(&memory, bytes), formatted("allocate {} bytes of device memory", bytes));
  return DeviceMemory(reinterpret_cast<char*>(memory));  // NOLINT(performance-no-int-to-ptr): the driver's pointer type
}

void FreeHostMemory::operator()(char* memory) const { driver().cuMemFreeHost(memory); }

HostMemory allocateHost(size_t bytes) {
  void* memory = nullptr;
  check(driver().cuMemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_DEVICEMAP),
        formatted("allocate {} bytes of pinned host memory", bytes));
  std::memset(memory, 0, bytes);
  return HostMemory(static_cast<char*>(memory));
}

void Kernel::launch(void* argument, size_t argumentBytes, size_t sharedBytes, CUstream stream, Domain domain) const {
  std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER, argument, CU_LAUNCH_PARAM_BUFFER_SIZE, &argumentBytes,
                             CU_LAUNCH_PARAM_END};
  std::array<CUlaunchAttribute, 2> attributes{};
  attributes[0].id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN;
  attributes[0].value.memSyncDomain =
      domain == Domain::kRemote ? CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE : CU_LAUNCH_MEM_SYNC_DOMAIN_DEFAULT;
  // The launch overlaps the end of the kernel before it. Every kernel starts by waiting for that one.
  attributes[1].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attributes[1].value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{static_cast<unsigned>(blocks),
                              1,
                              1,
                              static_cast<unsigned>(threads),
                              1,
                              1,
                              static_cast<unsigned>(sharedBytes),
                              stream,
                              attributes.data(),
                              architecture < kHopper ? 0 : unsigned{attributes.size()}};
  check(driver().cuLaunchKernelEx(&config, function, nullptr, extra.data()), "launch the kernel");
}

Module::Module(const std::string& cubin) {
  static std::mutex mutex;
  // A context's address can come back after a reset, but its id cannot.
  static std::map<std::pair<unsigned long long, std::string>, CUmodule> loaded;
  unsigned long long context = 0;
  check(driver().cuCtxGetId(nullptr, &context), "identify the context");
  const std::scoped_lock lock(mutex);
  CUmodule& known = loaded[{context, cubin}];
  if (known == nullptr) check(driver().cuModuleLoadData(&known, cubin.data()), "load a program");
  module_ = known;
}

Kernel Module::load(const char* name, int blocks, int threads, int mostSharedBytes) const {
  const std::string action = formatted("load the kernel {}", name);
  CUdevice device = 0;
  check(driver().cuCtxGetDevice(&device), action);
  Kernel kernel{.blocks = blocks, .threads = threads, .architecture = architectureOf(device)};
  check(driver().cuModuleGetFunction(&kernel.function, module_, name), action);
  check(driver().cuFuncLoad(kernel.function), action);
  check(driver().cuFuncSetAttribute(kernel.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, mostSharedBytes),
        action);
  return kernel;
}

}  // namespace laneway
