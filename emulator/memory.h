// The emulated device memory of this process.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace laneway::emulator {

struct Range {
  uintptr_t begin;
  uintptr_t end;

  Range(const void* at, size_t bytes) : begin(reinterpret_cast<uintptr_t>(at)), end(begin + bytes) {}
  bool holds(const Range& other) const { return begin <= other.begin && other.end <= end; }
};

// How another process of this user finds shared memory, while its maker has it.
struct SharedName {
  pid_t process;
  int descriptor;
};

// Zeroed memory that other processes can map. Unmapped space follows it, so an overrun hits nothing else.
class SharedMemory {
 public:
  static std::shared_ptr<SharedMemory> create(size_t bytes);
  // In the maker's process it is the same mapping, as ThreadSanitizer needs.
  static std::shared_ptr<SharedMemory> open(SharedName name);

  explicit SharedMemory(int descriptor);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  char* data() const { return data_; }
  size_t bytes() const { return bytes_; }
  SharedName name() const;

 private:
  int descriptor_;
  size_t bytes_;
  char* data_ = nullptr;
};

enum class MemoryKind : uint8_t { kDevice, kPinned, kShareable, kShareableOnHost };

// New device memory holds garbage. Throws std::bad_alloc.
void* allocate(size_t bytes, MemoryKind kind);
// Returns false unless `at` came from `allocate`.
bool release(void* at);

// The shareable allocation that starts at `at`, or null.
std::shared_ptr<SharedMemory> shareableAt(void* at);

bool isAllocated(const void* at);
size_t allocatedBytes();

// All allocations in ascending order. A kernel checks against its own copy, since a lock would order its threads.
std::vector<Range> allocatedRanges();

}  // namespace laneway::emulator
