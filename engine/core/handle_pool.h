// The library's memory for handles.
#pragma once

#include <nccl_ep.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "runtime/stream.h"

namespace laneway {

// Keeps every block until the group ends, so a handle on a warm group costs no allocation and its end no wait.
// A block may be reused while its last kernel is still queued, since a group's operations run in order.
class HandlePool {
 public:
  struct Block {
    char* memory;
    size_t bytes;
    std::optional<uint64_t> lentTo;     // the latest capture that used it
    std::optional<uint64_t> scratchOf;  // the capture in which its latest handle first wrote it
  };
  // The block is in use while any copy of its lease exists. A lease may outlive the pool.
  using Lease = std::shared_ptr<Block>;

  explicit HandlePool(const ncclEpAllocConfig_t& allocator) : allocator_(allocator) {}
  HandlePool(const HandlePool&) = delete;
  HandlePool& operator=(const HandlePool&) = delete;
  ~HandlePool();

  Lease take(size_t bytes);
  // What the pool allocates when it has no block of that size.
  static size_t slabBytes(size_t blockBytes);
  size_t bytes() const { return bytes_; }

  // The block for a handle whose first use is in a capture: one that a destroyed handle used only there, else its own.
  // So a graph takes one block, however many handles come and go in it.
  Lease forFirstUseIn(const Capture& capture, const Lease& own) const;

  // Keeps the block from other handles while the graph or anything instantiated from it exists, since a replay uses it.
  static void lend(const Lease& lease, const Capture& capture, bool firstUse);

 private:
  char* allocate(size_t bytes) const;

  ncclEpAllocConfig_t allocator_;
  std::vector<char*> slabs_;
  std::vector<Lease> blocks_;
  size_t bytes_ = 0;
};

}  // namespace laneway
