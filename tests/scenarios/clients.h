// Kernels of the caller's that work beside a call, through laneway/device.cuh.
#pragma once

#include "tests/scenarios/common.h"

namespace laneway {

// What both kernels take. They copy `rows` rows of `rowBytes`, in parts.
struct ClientCall {
  const char* from;
  char* to;
  char* flags;
  int granularity;  // rows or bytes
  int rows;
  int rowBytes;
  // `follow`: int32[2]. Gets the number of tiles that it has copied, and 1 if the last row was still poison when the
  // first was flagged.
  char* report = nullptr;
  lanewayWatch_t watch{};
  // `feed`: the combine's output, which starts as poison. A part is made only when those before it have come there.
  const char* sums = nullptr;
  int sumRows = 0;
};

// `follow` copies each tile of rows the moment that it is flagged. `feed` copies and marks each block of columns.
class Client {
 public:
  Client(const Trial& trial, const char* name);

  // Launched last, a kernel cannot hold up a rank whose hardware queue it shares. So this first meets the other ranks.
  void launch(ClientCall call) const;
  const Stream& stream() const { return stream_; }

 private:
  const Trial& trial_;
  Kernel kernel_;
  Stream stream_;
};

}  // namespace laneway
