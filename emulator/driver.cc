// The calls of the CUDA driver that the project makes. The device has the limits of an H100.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "emulator/module.h"
#include "emulator/stream.h"
#include "emulator/variables.h"
#include "jit_templates/parameters.h"
#include "runtime/architecture.h"

using namespace laneway::emulator;  // NOLINT(google-build-using-namespace): the entry points must be global

namespace {

constexpr size_t kMemoryBytes = size_t{80} << 30;

int architecture() { return 10 * numberIn("LANEWAY_EMULATOR_CAPABILITY", 9); }
int mostSharedBytes() { return laneway::sharedBytesOf(architecture()); }

char* addressOf(CUdeviceptr pointer) { return reinterpret_cast<char*>(pointer); }  // NOLINT(performance-no-int-to-ptr)

template <class Body>
CUresult inContext(Body body) {
  Context* context = Context::current();
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  try {
    const CUresult result = body(*context);
    return result == CUDA_SUCCESS ? context->status() : result;
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
}

// It reports only earlier failures, however soon this work fails.
CUresult submit(CUstream stream, Work work) {
  Context* context = Context::current();
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  const CUresult earlier = context->status();
  context->stream(stream).submit(std::move(work));
  return earlier;
}

CUresult freeAfterDevice(void* memory) {
  return inContext([&](Context& context) {
    context.synchronize();
    return release(memory) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  });
}

// Hosts poll words through small copies, so those move whole words in order.
void copyBytes(char* to, const char* from, size_t bytes) {
  constexpr size_t kSmallBytes = laneway::kMaxRanks * sizeof(uint64_t);
  const bool words =
      (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes) % sizeof(uint64_t) == 0;
  if (!words || bytes > kSmallBytes) {
    std::memcpy(to, from, bytes);
    return;
  }
  for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
    const uint64_t word = __atomic_load_n(reinterpret_cast<const uint64_t*>(from + at), __ATOMIC_ACQUIRE);
    __atomic_store_n(reinterpret_cast<uint64_t*>(to + at), word, __ATOMIC_RELEASE);
  }
}

}  // namespace

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  *version = numberIn("LANEWAY_EMULATOR_DRIVER", CUDA_VERSION);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  switch (error) {
    case CUDA_ERROR_OUT_OF_MEMORY: *text = "out of memory"; break;
    case CUDA_ERROR_LAUNCH_FAILED: *text = "the emulator refused a kernel"; break;
    default: *text = "the emulator refused the call";
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = Context::kDevices;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < Context::kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice /*device*/) {
  name[std::string_view("Laneway emulator").copy(name, length - 1)] = '\0';
  return CUDA_SUCCESS;
}

// All ranks share the one GPU.
CUresult cuDeviceGetUuid(CUuuid* id, CUdevice /*device*/) {
  *id = {};
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = kSms; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = architecture() / 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = mostSharedBytes(); break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 0; break;
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS: *value = reachesHostMemory() ? 1 : 0; break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = reinterpret_cast<CUcontext>(&Context::of(device));
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice /*device*/) { return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(Context::current());
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  Context::current() = reinterpret_cast<Context*>(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext /*current*/, unsigned long long* id) {
  return inContext([&](Context& context) {
    *id = context.device();
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return inContext([&](Context& context) {
    *device = context.device();
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxSynchronize() {
  return inContext([](Context& context) {
    context.synchronize();
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAlloc(CUdeviceptr* memory, size_t bytes) {
  return inContext([&](Context& /*context*/) {
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    *memory = reinterpret_cast<CUdeviceptr>(allocate(bytes, MemoryKind::kDevice));
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return inContext([&](Context& /*context*/) {
    *memory = allocate(bytes, MemoryKind::kPinned);
    return CUDA_SUCCESS;
  });
}

// Takes only host memory that is mapped whole, once. Reserving the addresses makes it.
CUresult cuMemCreate(CUmemGenericAllocationHandle* /*handle*/, size_t /*bytes*/, const CUmemAllocationProp* properties,
                     unsigned long long /*flags*/) {
  return properties->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemAddressReserve(CUdeviceptr* memory, size_t bytes, size_t /*alignment*/, CUdeviceptr /*wanted*/,
                             unsigned long long /*flags*/) {
  return inContext([&](Context& /*context*/) {
    *memory = reinterpret_cast<CUdeviceptr>(allocate(bytes, MemoryKind::kShareableOnHost));
    return CUDA_SUCCESS;
  });
}

CUresult cuMemMap(CUdeviceptr memory, size_t /*bytes*/, size_t /*offset*/, CUmemGenericAllocationHandle /*handle*/,
                  unsigned long long /*flags*/) {
  return isAllocated(addressOf(memory)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemSetAccess(CUdeviceptr memory, size_t /*bytes*/, const CUmemAccessDesc* /*accesses*/, size_t /*count*/) {
  return isAllocated(addressOf(memory)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFree(CUdeviceptr memory) { return freeAfterDevice(addressOf(memory)); }
CUresult cuMemFreeHost(void* memory) { return freeAfterDevice(memory); }

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *total = kMemoryBytes;
  *free = kMemoryBytes - allocatedBytes();
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  *static_cast<CUdeviceptr*>(value) = pointer;
  return isAllocated(addressOf(pointer)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return submit(stream, [=] { copyBytes(addressOf(to), addressOf(from), bytes); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream stream) {
  return submit(stream, [=] { std::fill_n(reinterpret_cast<unsigned*>(addressOf(to)), count, word); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return submit(stream, [=] { function(argument); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return inContext([&](Context& context) {
    *stream = reinterpret_cast<CUstream>(context.createStream());
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return inContext([&](Context& context) {
    context.destroyStream(&context.stream(stream));
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return inContext([&](Context& context) {
    if (context.stream(stream).capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    context.stream(stream).synchronize();
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return inContext(
      [&](Context& context) { return context.stream(stream).idle() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY; });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return inContext([&](Context& context) {
    context.synchronize();
    *module = reinterpret_cast<CUmodule>(Module::load(image));
    return *module == nullptr ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = reinterpret_cast<CUfunction>(const_cast<Function*>(reinterpret_cast<Module*>(module)->function(name)));
  return *function == nullptr ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuFuncLoad(CUfunction /*function*/) { return CUDA_SUCCESS; }

CUresult cuFuncSetAttribute(CUfunction /*function*/, CUfunction_attribute attribute, int value) {
  return attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= mostSharedBytes()
             ? CUDA_SUCCESS
             : CUDA_ERROR_INVALID_VALUE;
}

// Takes one-dimensional launches whose argument comes as one buffer. Of the attributes only the domain counts.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  const auto [blocks, gridY, gridZ, threads, blockY, blockZ, sharedBytes, stream, attributes, attributeCount] = *config;
  if (gridY * gridZ * blockY * blockZ != 1 || arguments != nullptr || extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER ||
      extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE || (attributeCount != 0 && architecture() < laneway::kHopper)) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  const int warps = static_cast<int>(threads) / laneway::kThreadsPerWarp;
  if (blocks == 0 || blocks > kSms || warps > laneway::kMaxWarps || std::cmp_greater(sharedBytes, mostSharedBytes())) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const char* argument = static_cast<const char*>(extra[1]);
  const bool remote = std::ranges::any_of(std::span(attributes, attributeCount), [](const CUlaunchAttribute& given) {
    return given.id == CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN &&
           given.value.memSyncDomain == CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;
  });
  const int* greenSms = Context::current() == nullptr ? nullptr : Context::current()->stream(stream).greenSms;
  const Launch launch{reinterpret_cast<const Function*>(function),
                      static_cast<int>(blocks),
                      warps,
                      sharedBytes,
                      std::vector(argument, argument + *static_cast<size_t*>(extra[3])),
                      greenSms == nullptr ? kSms : *greenSms,
                      remote};
  return submit(stream, [launch, context = Context::current()] { context->run(launch); });
}
