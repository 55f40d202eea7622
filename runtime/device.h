// A GPU, and the driver objects that the library owns on it. Each of those needs the device's context to be current.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "runtime/architecture.h"
#include "runtime/driver_api.h"

namespace laneway {

// What the plans need to know of a GPU.
struct DeviceLimits {
  int sms = 0;
  int architecture = 0;  // 90 for sm_90
  int sharedBytes = 0;   // the most that one block can have
};

// Tells a GPU from all others, also on other hosts.
using GpuId = std::array<char, 16>;

// Holds a device's primary context, which the CUDA runtime uses too, and makes it current on this thread.
class Device {
 public:
  explicit Device(int ordinal);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  CUcontext context() const { return context_; }
  DeviceLimits limits() const;
  GpuId id() const;

  // Whether a kernel on this device can use the address. Asking costs a twentieth of a launch, so a yes is remembered,
  // even once the memory has been freed.
  bool reaches(const void* address) const;

 private:
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  mutable std::array<const void*, 256> reached_{};
};

// Makes a context current for a scope, so that any thread can call the library and keeps its own device.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

struct FreeDeviceMemory {
  void operator()(char* memory) const;
};
using DeviceMemory = std::unique_ptr<char, FreeDeviceMemory>;
DeviceMemory allocateDevice(size_t bytes);

// Zeroed host memory that kernels reach at the same address.
struct FreeHostMemory {
  void operator()(char* memory) const;
};
using HostMemory = std::unique_ptr<char, FreeHostMemory>;
HostMemory allocateHost(size_t bytes);

// A kernel's memory synchronization domain. In the remote one its fences wait for no compute kernel's writes, and
// theirs for none that cross a link. But only in the default one can it share flags with those kernels at the GPU's
// scope.
enum class Domain : uint8_t { kDefault, kRemote };

// A loaded kernel with its launch shape.
struct Kernel {
  CUfunction function = nullptr;
  int blocks = 0;
  int threads = 0;
  int architecture = kHopper;  // of its GPU

  // `argument` is the kernel's only parameter.
  void launch(void* argument, size_t argumentBytes, size_t sharedBytes, CUstream stream,
              Domain domain = Domain::kRemote) const;
};

// A cubin in the current context. It stays loaded, and later groups share it: the driver (580) keeps about 8 KB of
// device memory for each module that it has unloaded.
class Module {
 public:
  explicit Module(const std::string& cubin);

  // Loads the kernel at once. The driver would wait for the first launch, and could then deadlock on a spinning peer.
  Kernel load(const char* name, int blocks, int threads, int mostSharedBytes) const;

 private:
  CUmodule module_ = nullptr;
};

}  // namespace laneway
