#include "engine/core/handle_pool.h"

#include <algorithm>

#include "runtime/device.h"
#include "runtime/error.h"

namespace laneway {
namespace {

// Lets this thread allocate without breaking a graph capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace

HandlePool::~HandlePool() {
  for (char* slab : slabs_) {
    if (allocator_.free_fn == nullptr) {
      FreeDeviceMemory()(slab);
    } else {
      allocator_.free_fn(slab, allocator_.context);
    }
  }
}

char* HandlePool::allocate(size_t bytes) const {
  const RelaxedCapture relaxed;
  if (allocator_.alloc_fn == nullptr) return allocateDevice(bytes).release();
  void* memory = nullptr;
  const cudaError_t result = allocator_.alloc_fn(&memory, bytes, allocator_.context);
  if (result != cudaSuccess || memory == nullptr) {
    fail(ncclUnhandledCudaError, "alloc_fn gave no memory for {} bytes (CUDA error {}).", bytes,
         static_cast<int>(result));
  }
  return static_cast<char*>(memory);
}

// Small blocks come several at a time, so that the first handle warms the group for the next ones and for graphs.
size_t HandlePool::slabBytes(size_t blockBytes) {
  constexpr size_t kSlabBytes = 1 << 20;
  return blockBytes * std::clamp<size_t>(kSlabBytes / blockBytes, 1, 64);
}

HandlePool::Lease HandlePool::take(size_t bytes) {
  const Lease* best = nullptr;
  for (const Lease& block : blocks_) {
    const bool fits = block.use_count() == 1 && block->bytes >= bytes;
    if (fits && (best == nullptr || block->bytes < (*best)->bytes)) best = &block;
  }
  if (best != nullptr) return *best;

  const size_t count = slabBytes(bytes) / bytes;
  char* slab = slabs_.emplace_back(allocate(count * bytes));
  bytes_ += count * bytes;
  for (size_t index = 0; index < count; ++index)
    blocks_.push_back(std::make_shared<Block>(Block{slab + index * bytes, bytes, {}, {}}));
  return blocks_.back();
}

HandlePool::Lease HandlePool::forFirstUseIn(const Capture& capture, const Lease& own) const {
  // The two holders are the pool and the graph.
  const auto found = std::ranges::find_if(blocks_, [&](const Lease& block) {
    return block->scratchOf == capture.id && block->lentTo == capture.id && block.use_count() == 2 &&
           block->bytes >= own->bytes;
  });
  return found == blocks_.end() ? own : *found;
}

void HandlePool::lend(const Lease& lease, const Capture& capture, bool firstUse) {
  if (firstUse) lease->scratchOf = capture.id;
  if (lease->lentTo == capture.id) return;
  auto copy = std::make_unique<Lease>(lease);
  CUuserObject owner = nullptr;
  check(driver().cuUserObjectCreate(
            &owner, copy.get(), [](void* held) { delete static_cast<Lease*>(held); }, 1,
            CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
        "tie the handle's memory to the graph");
  std::ignore = copy.release();
  check(driver().cuGraphRetainUserObject(capture.graph, owner, 1, CU_GRAPH_USER_OBJECT_MOVE),
        "tie the handle's memory to the graph");
  lease->lentTo = capture.id;
}

}  // namespace laneway
