#include "emulator/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <new>

#include "emulator/control.h"
#include "runtime/format.h"

namespace laneway::emulator {
namespace {

constexpr size_t kGuardBytes = size_t{64} << 20;
constexpr size_t kAlignment = 256;
// Filling a huge buffer would commit pages that the program never uses.
constexpr size_t kMostGarbageBytes = size_t{8} << 20;

struct Allocation {
  size_t bytes;
  std::shared_ptr<SharedMemory> shared;  // null if it is from the heap
};

struct Registry {
  std::mutex mutex;
  std::map<const void*, Allocation> allocations;
  std::map<int, std::weak_ptr<SharedMemory>> created;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

thread_local size_t allocationLimit = SIZE_MAX;

}  // namespace

SharedMemory::SharedMemory(int descriptor) : descriptor_(descriptor), bytes_(lseek(descriptor, 0, SEEK_END)) {
  void* space = mmap(nullptr, bytes_ + kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (space == MAP_FAILED ||
      mmap(space, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED) {
    close(descriptor);
    throw std::bad_alloc();
  }
  data_ = static_cast<char*>(space);
}

SharedMemory::~SharedMemory() {
  munmap(data_, bytes_ + kGuardBytes);
  close(descriptor_);
}

SharedName SharedMemory::name() const { return {getpid(), descriptor_}; }

std::shared_ptr<SharedMemory> SharedMemory::create(size_t bytes) {
  const int descriptor = memfd_create("laneway-emulator", MFD_CLOEXEC);
  if (ftruncate(descriptor, static_cast<off_t>(bytes)) != 0) {
    close(descriptor);
    throw std::bad_alloc();
  }
  auto memory = std::make_shared<SharedMemory>(descriptor);
  const std::scoped_lock lock(registry().mutex);
  registry().created[descriptor] = memory;
  return memory;
}

std::shared_ptr<SharedMemory> SharedMemory::open(SharedName name) {
  if (name.process == getpid()) {
    const std::scoped_lock lock(registry().mutex);
    return std::shared_ptr<SharedMemory>(registry().created[name.descriptor]);
  }
  const std::string path = formatted("/proc/{}/fd/{}", name.process, name.descriptor);
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) throw std::system_error(errno, std::generic_category(), "cannot open " + path);
  return std::make_shared<SharedMemory>(descriptor);
}

void* allocate(size_t bytes, MemoryKind kind) {
  const bool shareable = kind == MemoryKind::kShareable || kind == MemoryKind::kShareableOnHost;
  if ((kind == MemoryKind::kDevice || kind == MemoryKind::kShareable) && bytes > allocationLimit)
    throw std::bad_alloc();
  Allocation allocation{bytes, shareable ? SharedMemory::create(bytes) : nullptr};
  void* at = allocation.shared ? allocation.shared->data() : nullptr;
  if (at == nullptr && posix_memalign(&at, kAlignment, bytes) != 0) throw std::bad_alloc();
  std::memset(at, 0x5A, std::min(bytes, allocation.shared ? kMostGarbageBytes / 32 : kMostGarbageBytes));
  const std::scoped_lock lock(registry().mutex);
  registry().allocations.emplace(at, std::move(allocation));
  return at;
}

bool release(void* at) {
  const std::scoped_lock lock(registry().mutex);
  const auto node = registry().allocations.extract(at);
  if (node && !node.mapped().shared) std::free(at);
  return !node.empty();
}

std::shared_ptr<SharedMemory> shareableAt(void* at) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().allocations.find(at);
  return found == registry().allocations.end() ? nullptr : found->second.shared;
}

bool isAllocated(const void* at) {
  const std::scoped_lock lock(registry().mutex);
  auto after = registry().allocations.upper_bound(at);
  if (after == registry().allocations.begin()) return false;
  --after;
  return Range(after->first, after->second.bytes).holds({at, 1});
}

size_t allocatedBytes() {
  size_t bytes = 0;
  for (const Range& range : allocatedRanges()) bytes += range.end - range.begin;
  return bytes;
}

std::vector<Range> allocatedRanges() {
  const std::scoped_lock lock(registry().mutex);
  std::vector<Range> ranges;
  ranges.reserve(registry().allocations.size());
  for (const auto& [at, allocation] : registry().allocations) ranges.emplace_back(at, allocation.bytes);
  return ranges;
}

}  // namespace laneway::emulator

void lanewayEmulatorLimitAllocations(size_t bytes) { laneway::emulator::allocationLimit = bytes; }
