#include "tools/baselines/all_to_all.h"

#include <algorithm>

#include "runtime/topology.h"
#include "tools/baselines/contender.h"
#include "tools/baselines/row_kernels.h"
#include "tools/workload/owners.h"

namespace laneway {
namespace {

struct SendApi {
  const SharedLibrary& library = nccl().library;
  LANEWAY_IMPORT(ncclGroupStart);
  LANEWAY_IMPORT(ncclGroupEnd);
  LANEWAY_IMPORT(ncclSend);
  LANEWAY_IMPORT(ncclRecv);
};

// As PyTorch's all_to_all_single does it, in memory that is not registered.
class TwoSided : public AllToAll {
 public:
  TwoSided(const Rank& rank, size_t rows, size_t rowBytes)
      : AllToAll(rank, rows, rowBytes, /*inWindows=*/false), rank_(rank), rowBytes_(rowBytes) {}

  std::function<void()> prepare(const Runs& runs) override {
    return [this, runs] { exchange(runs); };
  }

 private:
  void exchange(const Runs& runs) const {
    CUstream stream = rank_.stream().get();
    check(api_.ncclGroupStart(), "start an all-to-all");
    for (int peer = 0; peer < rank_.ranks(); ++peer) {
      const Run& out = runs[rank_.index()][peer];
      const Run& in = runs[peer][rank_.index()];
      check(api_.ncclSend(send.data() + out.from * rowBytes_, out.rows * rowBytes_, ncclUint8, peer, rank_.comm(),
                          stream),
            "send rows");
      check(
          api_.ncclRecv(receive.data() + in.to * rowBytes_, in.rows * rowBytes_, ncclUint8, peer, rank_.comm(), stream),
          "receive rows");
    }
    rank_.finish(api_.ncclGroupEnd(), "end an all-to-all");
  }

  const Rank& rank_;
  size_t rowBytes_;
  SendApi api_;
};

char* addressOn(int peer, const DeviceTensor& segment) {
  void* address = nullptr;
  check(nccl().ncclGetLsaDevicePointer(segment.get()->win_hdl, segment.get()->win_offset, peer, &address),
        "find a peer's segment");
  return static_cast<char*>(address);
}

// One kernel stores from the send segment into every receive segment. The work segments hold its flags.
class OneSided : public AllToAll {
 public:
  OneSided(const Rank& rank, size_t rows, size_t rowBytes, int sms)
      : AllToAll(rank, rows, rowBytes, /*inWindows=*/true),
        rank_(rank),
        rowBytes_(rowBytes),
        work_(rank.stream(), ncclInt64, {static_cast<size_t>(sms) * rank.ranks()}, rank.comm()),
        failed_(upload(rank.stream(), std::vector<uint32_t>(1))),
        kernel_(BaselineKernel::copying(rank.device(), "put_all", sms)) {
    work_.writeNumbers([](size_t /*index*/) { return 0; });
  }

  std::function<void()> prepare(const Runs& runs) override {
    constexpr uint64_t kTimeoutNs = 100'000'000'000;
    std::vector<baselines::Put> puts;
    uint64_t longest = 0;
    for (int peer = 0; peer < rank_.ranks(); ++peer) {
      const Run& run = runs[rank_.index()][peer];
      puts.push_back({.from = send.data() + run.from * rowBytes_,
                      .to = addressOn(peer, receive) + run.to * rowBytes_,
                      .bytes = run.rows * rowBytes_,
                      .flags = reinterpret_cast<uint64_t*>(addressOn(peer, work_))});
      longest = std::max(longest, puts.back().bytes);
    }
    const Pieces pieces = piecesFor(kernel_, longest, rank_.ranks());
    baselines::PutCall call{};
    call.failed = reinterpret_cast<uint32_t*>(failed_.get());
    call.timeoutNs = kTimeoutNs;
    call.rank = rank_.index();
    call.puts = reinterpret_cast<const baselines::Put*>(tables_.emplace_back(upload(rank_.stream(), puts)).get());
    call.ranks = rank_.ranks();
    call.pieces = pieces.count;
    call.pieceBytes = pieces.bytes;
    return [this, call]() mutable { kernel_.launch(&call, sizeof(call), kernel_.sharedBytes, rank_.stream().get()); };
  }

  void checkCompleted() const override {
    uint32_t failed = 0;
    rank_.stream().copy(&failed, failed_.get(), sizeof(failed));
    rank_.stream().synchronize();
    expect(failed == 0, "a rank did not come");
  }

 private:
  const Rank& rank_;
  size_t rowBytes_;
  DeviceTensor work_;
  DeviceMemory failed_;
  BaselineKernel kernel_;
  std::vector<DeviceMemory> tables_;
};

}  // namespace

AllToAll::AllToAll(const Rank& rank, size_t rows, size_t rowBytes, bool inWindows)
    : send(rank.stream(), ncclUint8, {rows, rowBytes}, inWindows ? rank.comm() : nullptr),
      receive(rank.stream(), ncclUint8, {rows, rowBytes}, inWindows ? rank.comm() : nullptr) {}

std::unique_ptr<AllToAll> ncclAllToAll(const Rank& rank, size_t rows, size_t rowBytes) {
  return std::make_unique<TwoSided>(rank, rows, rowBytes);
}

std::unique_ptr<AllToAll> oneSidedAllToAll(const Rank& rank, size_t rows, size_t rowBytes, int sms) {
  if (topologyOf(Communicator(rank.comm())).teams() != 1) throw Refusal("its stores reach only one LSA team");
  return std::make_unique<OneSided>(rank, rows, rowBytes, sms);
}

}  // namespace laneway
