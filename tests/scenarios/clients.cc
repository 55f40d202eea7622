#include "tests/scenarios/clients.h"

#include "runtime/compiler.h"
#include "runtime/kernel_cache.h"
#include "tests/device_header.h"

namespace laneway {
namespace {

constexpr const char* kClientKernels = R"(
#pragma once
#include "jit_templates/group/threads.cuh"
#ifndef __CUDACC__
#define __device__
namespace laneway::ptx {
using hw::nanoseconds, hw::pause;
inline int loadAcquiring(const int* word) { return hw::loadSignal(word); }
inline void storeReleasing(int* word, int value) { hw::postSignal(word, value); }
inline int addInOrder(int* word, int amount) { return __atomic_fetch_add(word, amount, __ATOMIC_ACQ_REL); }
inline unsigned replaceZero(unsigned* word, unsigned value) { return __sync_val_compare_and_swap(word, 0, value); }
inline void fenceBulkLoads() {}
inline void awaitBulkStores() {}
}
#endif
#include <laneway/device.cuh>
using namespace laneway;
struct Call {
  const char* from; char* to; int* flags; int granularity, rows, rowBytes;
  int* report; lanewayWatch_t watch; const char* sums; int sumRows;
};
inline void copy(const Call& call, int firstRow, int endRow, int firstByte, int endByte) {
  for (int row = firstRow; row < lesser(endRow, call.rows); ++row) {
    warpFor((lesser(endByte, call.rowBytes) - firstByte) / 16, [&](int index) {
      const int at = row * call.rowBytes + firstByte + index * 16;
      hw::storeVector(call.to + at, hw::loadVector(call.from + at, {}), {});
    });
  }
  hw::syncWarp();
}
LANEWAY_KERNEL(follow, 1, Call) {
  const int tiles = divideUp(call.rows, call.granularity);
  bool copied[256] = {};
  if (leadsWarp()) call.report[0] = call.report[1] = 0;
  for (int count = 0; count < tiles; ++count) {
    int tile = -1;
    // It looks at all tiles for a while, and then waits for the first.
    for (int look = 0; leadsWarp() && tile < 0 && look < 50 * tiles; ++look) {
      if (!copied[look % tiles] && hasTile(call.flags, look % tiles)) tile = look % tiles;
      if (look % tiles == 0) hw::pause();
    }
    if (leadsWarp() && tile < 0) {
      while (copied[++tile]) {}
      if (!waitForTile(call.flags, tile, call.watch)) tile = -1;
    }
    hw::syncWarp();
    tile = hw::shuffle(tile, 0);
    if (tile < 0) return;
    copied[tile] = true;
#ifndef __SANITIZE_THREAD__
    const auto* last = reinterpret_cast<const uint32_t*>(call.from + (call.rows - 1) * call.rowBytes);
    if (leadsWarp() && tile == 0) call.report[1] = hw::peek(last) == ~0U;
#endif
    copy(call, tile * call.granularity, (tile + 1) * call.granularity, 0, call.rowBytes);
    if (leadsWarp()) call.report[0] = count + 1;
  }
}
LANEWAY_KERNEL(feed, 1, Call) {
  for (int block = 0; block * call.granularity < call.rowBytes; ++block) {
    const int first = block * call.granularity;
    for (int row = 0; block != 0 && row < call.sumRows; ++row) {
      const auto* last = reinterpret_cast<const uint32_t*>(call.sums + row * call.rowBytes + first) - 1;
      const uint64_t start = hw::nanoseconds();
      while (hw::peek(last) == ~0U) {
        if (hw::nanoseconds() - start > 60'000'000'000) return;
        hw::pause();
      }
    }
    for (int row = 0; row < greater(call.rows, 1); ++row) {
      copy(call, row, row + 1, first, first + call.granularity);
      if (leadsWarp()) markBlock(call.flags, block, lesser(call.rows, 1), call.rows);
    }
  }
}
)";

Kernel clientKernel(const Trial& trial, const char* name) {
  Settings settings;
  const Program program{{"spec.h"},
                        kClientKernels,
                        trial.rank.device().limits().architecture,
                        NCCL_VERSION_CODE,
                        {{"laneway/device.cuh", kDeviceHeaderText}, {"laneway/watch.h", kWatchHeaderText}}};
  return Module(cached(cacheFolder(settings), cacheKey(program), [&] { return compile(program); }))
      .load(name, 1, kThreadsPerWarp, 0);
}

}  // namespace

Client::Client(const Trial& trial, const char* name) : trial_(trial), kernel_(clientKernel(trial, name)) {}

void Client::launch(ClientCall call) const {
  trial_.rank.meetOnHost();
  kernel_.launch(&call, sizeof(call), 0, stream_.get(), Domain::kDefault);
}

}  // namespace laneway
