// The benchmark's own kernels: permuting rows, unpermuting them, putting them, copying them over a paced link, timing
// a signal, and idling.
#include "jit_templates/group/lane.cuh"
#include "jit_templates/group/poll.cuh"
#include "jit_templates/rows/copy.cuh"
#include "jit_templates/rows/reduce.cuh"
#include "tools/baselines/parameters.h"

namespace laneway::baselines {
namespace {

// One warp's piece of shared memory.
char* ownPiece() { return hw::sharedMemory() + Lane::warp() * spec::kLargestPiece; }
Copy warpsCopy() {
  return Copy(reinterpret_cast<uint64_t*>(hw::sharedMemory() + kCopyWarps * spec::kLargestPiece) + Lane::warp());
}

// Collective over the warp. Starts to fill its piece.
void beginLoad(Copy& copy, const char* from, uint32_t bytes, Hop hop = {}) {
  copy.beginLoads(leadsWarp() ? bytes : 0);
  copy.load(onceForWarp({ownPiece(), from, bytes, hop}), hw::Use::kOnce);
}

// Deals the jobs over the grid so that even a few use every block.
template <class Visit>
void forOwnJobs(int warps, uint32_t jobs, Visit visit) {
  LANEWAY_ROLLED
  for (uint32_t job = Lane::warp() * Lane::kCount + Lane::number(); job < jobs; job += warps * Lane::kCount) visit(job);
}

// Calls `visit(row, begin, end)` for this warp's pieces.
template <class Visit>
void forOwnPieces(const FanCall& call, int warps, Visit visit) {
  forOwnJobs(warps, call.rows * call.pieces, [&](uint32_t job) {
    const uint32_t begin = job % call.pieces * call.pieceBytes;
    visit(uint64_t{job / call.pieces}, begin, lesser(begin + call.pieceBytes, call.rowBytes));
  });
}

// The others of one row.
template <class Element>
struct Others {
  const FanCall& call;
  uint64_t first;
  int count;

  struct Loaded {
    hw::Vector vector;
    float weight;
  };
  Loaded load(int term, uint32_t offset) const {
    return {hw::loadVector(call.input + uint64_t{call.rowBytes} * call.others[first + term] + offset, hw::Use::kAgain),
            call.weights[first + term]};
  }
  void add(VectorSum<Element>& sum, int /*term*/, const Loaded& loaded) const { sum.add(loaded.weight, loaded.vector); }
};

template <class Element>
void sumRows(const FanCall& call) {
  constexpr int kTermsInFlight = 8;
  forOwnPieces(call, kSumWarps, [&](uint64_t row, uint32_t begin, uint32_t end) {
    const auto store = [&](uint32_t offset, const hw::Vector& sum) {
      hw::storeVector(call.output + row * call.rowBytes + offset, sum, hw::Use::kOnce);
    };
    reduce<Element, kTermsInFlight>({begin, end - begin}, store,
                                    Others<Element>{call, row * call.fan, call.counts[row]});
  });
}

// Collective over the lane. Meets the same block of every rank, which then sees what this one has written.
void meet(const PutCall& call) {
  const int self = call.rank;
  uint64_t* own = call.puts[self].flags + Lane::number() * call.ranks;
  const uint64_t meeting = own[self] + 1;
  Lane::sync();
  Lane::deal(call.ranks,
             [&](int rank) { hw::postFlag(call.puts[rank].flags + Lane::number() * call.ranks + self, meeting); });
  Lane::deal(call.ranks, [&](int rank) {
    const auto givesUp = [&](uint64_t /*now*/, uint64_t waitedNs) {
      return hw::peek(call.failed) != 0 || waitedNs > call.timeoutNs;
    };
    if (!pollUntil([&] { return hw::loadFlag(own + rank) >= meeting; }, givesUp)) hw::exchange(call.failed, 1);
  });
  Lane::sync();
}

}  // namespace

// Reads each row once, and stores it to all of its others.
LANEWAY_KERNEL(spread, kCopyWarps, FanCall) {
  Copy copy = warpsCopy();
  forOwnPieces(call, kCopyWarps, [&](uint64_t row, uint32_t begin, uint32_t end) {
    copy.reclaim();
    beginLoad(copy, call.input + row * call.rowBytes + begin, end - begin);
    const int32_t* others = call.others + row * call.fan;
    hw::prefetchLine(others);
    const int count = call.counts[row];
    copy.endLoads();
    copy.storeEach(Sharer::among(1), count, hw::Use::kOnce, [&](int index) {
      return Transfer{call.output + uint64_t{call.rowBytes} * others[index] + begin, ownPiece(), end - begin};
    });
  });
}

// Makes each row the weighted sum of its others.
LANEWAY_KERNEL(sum_bf16, kSumWarps, FanCall) { sumRows<Bf16>(call); }
LANEWAY_KERNEL(sum_fp16, kSumWarps, FanCall) { sumRows<Fp16>(call); }
LANEWAY_KERNEL(sum_fp32, kSumWarps, FanCall) { sumRows<Fp32>(call); }

// The first meeting says that every receive segment is free, and the second that it is full.
LANEWAY_KERNEL(put_all, kCopyWarps, PutCall) {
  Copy copy = warpsCopy();
  meet(call);
  // Each block, and each warp from one round to the next, changes between the ranks. So no skew favours any of them.
  forOwnJobs(kCopyWarps, call.pieces * call.ranks, [&](uint32_t job) {
    const uint32_t index = job / call.ranks;
    const uint32_t turn = index * call.ranks / Lane::kCount;
    const Put put = call.puts[(call.rank + job + turn + turn / kCopyWarps) % call.ranks];
    const uint64_t begin = uint64_t{index} * call.pieceBytes;
    if (begin >= put.bytes) return;
    const auto size = static_cast<uint32_t>(lesser<uint64_t>(call.pieceBytes, put.bytes - begin));
    copy.reclaim();
    beginLoad(copy, put.from + begin, size);
    copy.endLoads();
    copy.store(onceForWarp({put.to + begin, ownPiece(), size}), hw::Use::kOnce);
  });
  copy.drain();
  meet(call);
}

LANEWAY_KERNEL(paced_copy, kCopyWarps, PacedCall) {
  Copy copy = warpsCopy();
  const PacedEnd own = call.ends[call.rank];
  forOwnJobs(kCopyWarps, call.pieces, [&](uint32_t piece) {
    const PacedEnd other = call.ends[(call.rank + 1 + piece % (call.ranks - 1)) % call.ranks];
    const Hop hop{own.clocks, other.clocks};
    const uint64_t at = uint64_t{piece} * call.pieceBytes;
    copy.reclaim();
    beginLoad(copy, (call.loads ? other : own).source + at, call.pieceBytes, call.loads ? hop : Hop{});
    copy.endLoads();
    copy.store(
        onceForWarp({(call.loads ? own : other).target + at, ownPiece(), call.pieceBytes, call.loads ? Hop{} : hop}),
        hw::Use::kOnce);
  });
}

// One warp loads the first piece of the next rank's source again and again, each time after the last has come.
LANEWAY_KERNEL(paced_chain, kCopyWarps, PacedCall) {
  if (Lane::number() != 0 || Lane::warp() != 0) return;
  Copy copy = warpsCopy();
  const PacedEnd own = call.ends[call.rank];
  const PacedEnd other = call.ends[(call.rank + 1) % call.ranks];
  LANEWAY_ROLLED
  for (uint32_t turn = 0; turn < call.pieces; ++turn) {
    beginLoad(copy, other.source, call.pieceBytes, {own.clocks, other.clocks});
    copy.endLoads();
  }
}

// With 0 ns it is an empty kernel.
LANEWAY_KERNEL(idle, 1, IdleCall) {
  if (call.ns == 0) return;
  for (const uint64_t end = hw::nanoseconds() + call.ns; hw::nanoseconds() < end;) hw::spin();
}

LANEWAY_KERNEL(reset_flags, 1, FlagsCall) {
  warpFor(call.parts, [&](int part) { call.flags[part] = -1; });
  if (leadsWarp()) *call.time = hw::nanoseconds();
}

// A rank without rows gets no flag, and takes no time.
LANEWAY_EARLY_KERNEL(await_flag, 1, FlagsCall) {
  constexpr uint64_t kPatienceNs = 100'000'000;
  bool seen = false;
  const uint64_t start = hw::nanoseconds();
  while (warpAll(!seen && hw::nanoseconds() - start < kPatienceNs)) {
    const auto* flags = reinterpret_cast<const uint32_t*>(call.flags);
    for (int part = hw::thread(); part < call.parts; part += hw::kWarpWidth)
      seen = hw::peek(flags + part) != ~0U || seen;
  }
  if (seen = !warpAll(!seen); leadsWarp()) *call.time = seen ? hw::nanoseconds() - *call.time : 0;
}

}  // namespace laneway::baselines
