// An NCCL RMA plugin for ranks that are threads of one process on one GPU. With it NCCL's real GIN proxy runs without a
// network card:
//   NCCL_RMA_DISABLE=1 NCCL_RMA_PLUGIN=build/tests/libloopback_rma.so build/tools/laneway bench --team-size 4
// The transfers of one batch run at once and in no order, so a strong signal waits for a later batch than the transfers
// before it. It needs a free SM.
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <thread>

#include "runtime/compiler.h"
#include "runtime/device.h"
#include "runtime/error.h"
#include "runtime/stream.h"

namespace laneway {
namespace {

struct Transfer {
  char* to;
  const char* from;  // null if the bytes are in `value`
  uint64_t bytes;
  uint64_t value;
  char* signal;
  uint64_t amount;
  uint64_t done;
  // Only for the host.
  std::pair<const void*, uint32_t> queue{};
  bool strong = false;
};

constexpr size_t kBatch = 256;
struct Batch {
  std::array<Transfer*, kBatch> transfers;
  uint64_t* begun;  // takes `number`
  uint64_t number;
};

// Takes a Batch, with a block for each transfer.
constexpr const char* kKernel = R"(
using Word = unsigned long long;
struct Transfer { char* to; const char* from; Word bytes, value; Word* signal; Word amount, done; };
struct Batch { Transfer* transfers[256]; volatile Word* begun; Word number; };
extern "C" __global__ void move(const __grid_constant__ Batch batch) {
  if (blockIdx.x == 0 && threadIdx.x == 0) *batch.begun = batch.number;
  Transfer* queued = batch.transfers[blockIdx.x];
  if (queued == nullptr) return;
  const Transfer t = *queued;
  if (t.from != nullptr) {
    const Word vectors = (Word(t.to) | Word(t.from)) % 16 == 0 ? t.bytes / 16 : 0;
    for (Word at = threadIdx.x; at < vectors; at += blockDim.x) ((int4*)t.to)[at] = __ldcg((const int4*)t.from + at);
    for (Word at = 16 * vectors + threadIdx.x; at < t.bytes; at += blockDim.x) t.to[at] = __ldcg(t.from + at);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (t.from == nullptr && t.bytes == 8) *(volatile Word*)t.to = t.value;
  __threadfence_system();
  if (t.signal != nullptr) atomicAdd_system(t.signal, t.amount);
  *(volatile Word*)&queued->done = 1;
}
)";

// Carries the transfers of all ranks. It is never destroyed, since NCCL's threads may outlive the program's statics.
class Wire {
 public:
  static Wire& get() {
    static auto* const wire = new Wire;
    return *wire;
  }

  Transfer* start(const Transfer& transfer) {
    const std::scoped_lock lock(mutex_);
    requireUsage(!free_.empty(), "more than {} transfers are under way.", kTransfers);
    Transfer* queued = waiting_.emplace_back(free_.back());
    free_.pop_back();
    *queued = transfer;
    changed_.notify_one();
    return queued;
  }

  bool finish(Transfer* transfer) {
    if (std::atomic_ref(transfer->done).load() == 0) return false;
    const std::scoped_lock lock(mutex_);
    free_.push_back(transfer);
    return true;
  }

 private:
  static constexpr size_t kTransfers = 1 << 18;
  // Senders at a full queue poll host memory, and a launch then takes half a millisecond. Unless transfers gather
  // meanwhile, each one that ends lets one more start, in a batch of its own.
  static constexpr uint64_t kBatchesAhead = 8;

  Wire()
      : kernel_(Module(compile({{"spec.h"}, kKernel, device_.limits().architecture})).load("move", 1, 128, 0)),
        memory_(allocateHost(kTransfers * sizeof(Transfer))) {
    for (size_t index = 0; index < kTransfers; ++index)
      free_.push_back(reinterpret_cast<Transfer*>(memory_.get()) + index);
    std::thread([this] { launchBatches(); }).detach();
  }

  // Empty batches keep the stream in use. The driver would give an idle one's hardware queue to a rank, and the
  // transfers would then wait behind the kernel that waits for them.
  [[noreturn]] void launchBatches() {
    const ContextScope scope(device_.context());
    std::minstd_rand random(std::random_device{}());
    auto* begun = reinterpret_cast<uint64_t*>(begun_.get());
    for (uint64_t number = *begun + 1;; ++number) {
      while (number - std::atomic_ref(*begun).load() > kBatchesAhead)
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      Batch batch{.transfers = {}, .begun = begun, .number = number};
      {
        std::unique_lock lock(mutex_);
        changed_.wait_for(lock, std::chrono::microseconds(500), [&] { return !waiting_.empty(); });
        int count = 0;
        std::set<decltype(Transfer::queue)> busy;
        std::erase_if(waiting_, [&](Transfer* transfer) {
          const bool follows = !busy.insert(transfer->queue).second;
          if (count == kBatch || (transfer->strong && follows)) return false;
          batch.transfers[count++] = transfer;
          return true;
        });
        std::shuffle(batch.transfers.begin(), batch.transfers.begin() + count, random);
        kernel_.blocks = std::max(count, 1);
      }
      kernel_.launch(&batch, sizeof(batch), 0, stream_.get());
    }
  }

  Device device_{0};
  Stream stream_;
  Kernel kernel_;
  HostMemory memory_;
  HostMemory begun_ = allocateHost(sizeof(uint64_t));
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Transfer*> free_;
  std::deque<Transfer*> waiting_;
};

// Ranks register their regions in one order. [region][rank]
using Bases = std::deque<std::vector<char*>>;

struct Member {
  std::shared_ptr<Bases> bases;
  int rank;
  int ranks;
  size_t regions = 0;
};

struct Region {
  std::shared_ptr<Bases> owner;
  const std::vector<char*>& bases;
  bool onHost;
};

std::mutex& registryMutex() {
  static std::mutex mutex;
  return mutex;
}

template <class Body>
ncclResult_t guarded(Body body) {
  try {
    body();
    return ncclSuccess;
  } catch (const std::exception& error) {
    printTo(stderr, "loopback plugin: {}\n", error.what());
    return ncclSystemError;
  }
}

// The rest follows version 14 of NCCL's interface, which has no installed header.

constexpr int kHostPointer = 1;
constexpr int kDevicePointer = 2;

struct Properties {
  const char* name = "loopback";
  const char* pciPath = nullptr;
  uint64_t guid = 0;
  int pointerKinds = kHostPointer | kDevicePointer;
  int registersGlobally = 0;
  int forcesFlush = 0;
  int megabitsPerSecond = 400'000;
  int port = 0;
  float latency = 0;
  int mostComms = 1 << 20;
  int mostReceives = 8;
  int deviceType = 2;  // the GIN proxy
  int deviceVersion = 0;
  int physicalDeviceCount = 1;
  std::array<int, 8> physicalDevices{};
  size_t mostMessageBytes = 1 << 30;
  size_t mostCollectiveBytes = 1 << 30;
  int mostRequestsAtOnce = 1;
  int16_t rail = 0;
  int16_t plane = 0;
};

ncclResult_t succeed() { return ncclSuccess; }

ncclResult_t connect(void* /*context*/, uint64_t** handles, int ranks, int rank, void* /*listener*/, Member** member) {
  static std::map<uint64_t, std::weak_ptr<Bases>> connections;
  const std::scoped_lock lock(registryMutex());
  std::shared_ptr<Bases> bases = connections[*handles[0]].lock();
  if (!bases) connections[*handles[0]] = bases = std::make_shared<Bases>();
  *member = new Member{std::move(bases), rank, ranks};
  return ncclSuccess;
}

ncclResult_t registerRegion(Member* member, char* base, size_t /*bytes*/, int kind, uint64_t /*flags*/,
                            Region** region) {
  const std::scoped_lock lock(registryMutex());
  if (member->regions == member->bases->size()) member->bases->emplace_back(member->ranks);
  std::vector<char*>& bases = (*member->bases)[member->regions++];
  bases[member->rank] = base;
  *region = new Region{member->bases, bases, kind == kHostPointer};
  return ncclSuccess;
}

ncclResult_t putWithSignal(Member* member, int context, uint64_t fromOffset, Region* from, size_t bytes,
                           uint64_t toOffset, Region* to, uint32_t peer, uint64_t signalOffset, Region* signal,
                           uint64_t amount, uint32_t operation, bool strong, Transfer** request) {
  constexpr uint32_t kIncrement = 1;
  return guarded([&] {
    Transfer transfer{};
    if (bytes != 0) transfer = {to->bases[peer] + toOffset, from->bases[member->rank] + fromOffset, bytes, 0, {}, 0, 0};
    // The proxy keeps a value that came with its request on the host.
    if (bytes != 0 && from->onHost) {
      requireUsage(bytes == sizeof(transfer.value), "it puts only whole words from the host.");
      std::memcpy(&transfer.value, std::exchange(transfer.from, nullptr), bytes);
    }
    if (signal != nullptr) transfer.signal = signal->bases[peer] + signalOffset;
    transfer.amount = operation == kIncrement ? 1 : amount;
    transfer.queue = {member, context * member->ranks + peer};
    transfer.strong = signal != nullptr && strong;
    *request = Wire::get().start(transfer);
  });
}

ncclResult_t put(Member* member, int context, uint64_t fromOffset, Region* from, size_t bytes, uint64_t toOffset,
                 Region* to, uint32_t peer, Transfer** request) {
  return putWithSignal(member, context, fromOffset, from, bytes, toOffset, to, peer, 0, nullptr, 0, 0, false, request);
}

}  // namespace

struct Plugin {
  const char* name = "loopback";
  ncclResult_t (*init)(void**) = [](void** context) { return guarded([&] { *context = &Wire::get(); }); };
  ncclResult_t (*countDevices)(int*) = [](int* count) { return *count = 1, ncclSuccess; };
  ncclResult_t (*describe)(int, Properties*) = [](int, Properties* properties) {
    return *properties = {}, ncclSuccess;
  };
  ncclResult_t (*listen)(void*, int, uint64_t*, void**) = [](void* context, int, uint64_t* handle, void** listener) {
    static std::atomic<uint64_t> handles = 0;
    *handle = ++handles;
    *listener = context;
    return ncclSuccess;
  };
  decltype(&laneway::connect) connect = laneway::connect;
  ncclResult_t (*createContext)(Member*, void*, Member**) = [](Member* member, void*, Member** context) {
    return *context = member, ncclSuccess;
  };
  decltype(&laneway::registerRegion) registerRegion = laneway::registerRegion;
  void* registerDmaBuffer = nullptr;
  ncclResult_t (*deregister)(Member*, Region*) = [](Member*, Region* region) { return delete region, ncclSuccess; };
  ncclResult_t (*destroyContext)() = succeed;
  ncclResult_t (*disconnect)(Member*) = [](Member* member) { return delete member, ncclSuccess; };
  ncclResult_t (*stopListening)() = succeed;
  decltype(&laneway::put) put = laneway::put;
  decltype(&laneway::putWithSignal) putWithSignal = laneway::putWithSignal;
  ncclResult_t (*get)() = [] { return ncclInvalidUsage; };
  ncclResult_t (*flushGets)() = [] { return ncclInvalidUsage; };
  ncclResult_t (*test)(Member*, Transfer*, int*) = [](Member*, Transfer* request, int* done) {
    return *done = Wire::get().finish(request) ? 1 : 0, ncclSuccess;
  };
  void* progress = nullptr;
  ncclResult_t (*lastError)(void*, bool*) = [](void*, bool* failed) { return *failed = false, ncclSuccess; };
  ncclResult_t (*finalize)() = succeed;
};

}  // namespace laneway

// NOLINTNEXTLINE(readability-identifier-naming,bugprone-throwing-static-initialization): NCCL's name, and a constant
extern "C" __attribute__((visibility("default"))) constinit const laneway::Plugin ncclRmaPlugin_v14{};
