// Streams: the library's own, and what it asks of the caller's. The device's context must be current.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "runtime/driver_api.h"

namespace laneway {

struct Capture {
  uint64_t id;
  CUgraph graph;
};

// The graph capture that the stream is in, if any.
std::optional<Capture> captureOf(CUstream stream);

// Whether both streams are in one capture or in none, so that one may wait for the other.
bool inSameCapture(CUstream first, CUstream second);

// The SMs that the stream's kernels may use, if it belongs to a green context.
std::optional<int> smLimitOf(CUstream stream);

void copyOn(CUstream stream, void* to, const void* from, size_t bytes);
void synchronize(CUstream stream);

// A stream that waits for no other.
class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  CUstream get() const { return stream_; }
  void copy(void* to, const void* from, size_t bytes) const { copyOn(stream_, to, from, bytes); }
  void fill(void* to, uint32_t word, size_t bytes) const;
  bool idle() const;
  void synchronize() const { laneway::synchronize(stream_); }

 private:
  CUstream stream_ = nullptr;
};

// Orders one stream after another.
class Bridge {
 public:
  Bridge();
  Bridge(const Bridge&) = delete;
  Bridge& operator=(const Bridge&) = delete;
  ~Bridge();

  // Later work on `second` waits for the work that is now on `first`.
  void order(CUstream first, CUstream second) const;

 private:
  CUevent event_ = nullptr;
};

}  // namespace laneway
