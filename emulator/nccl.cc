// The calls of NCCL that the project makes.
#pragma GCC visibility push(default)
#include "runtime/nccl_device_host.h"
#pragma GCC visibility pop

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <utility>

#include "emulator/communicator.h"
#include "emulator/progress.h"
#include "emulator/rendezvous.h"
#include "emulator/stream.h"
#include "emulator/variables.h"
#include "jit_templates/parameters.h"
#include "runtime/gin_backend.h"

using laneway::GinBackend;
using namespace laneway::emulator;  // NOLINT(google-build-using-namespace): the entry points must be global

namespace {

// Just below the wrap of NCCL's 32-bit barrier counts.
constexpr uint32_t kFirstEpoch = 0xFFFFFFFD;

int claimedVersion() { return numberIn("LANEWAY_EMULATOR_NCCL", NCCL_VERSION_CODE); }

GinBackend backend() { return static_cast<GinBackend>(numberIn("NCCL_GIN_TYPE", NCCL_GIN_TYPE_GDAKI)); }

// The proxy has the depth that AWS's plugin gives it. LANEWAY_EMULATOR_QUEUE_DEPTH replaces a backend's own.
Nic::Backend queuesFor(const ncclDevCommRequirements_t& asked) {
  const auto depth = [](int usual) { return numberIn("LANEWAY_EMULATOR_QUEUE_DEPTH", usual); };
  if (backend() == GinBackend::kProxy) return {.depth = depth(32), .queuePerPeer = true, .endsAtFailure = true};
  if (backend() != GinBackend::kGdaki) return {.depth = depth(4096)};
  return {.depth = asked.ginQueueDepth != 0 ? asked.ginQueueDepth : depth(128), .queuePerPeer = true, .batches = true};
}

// As NCCL does, this refuses the structs of a later release.
template <class Struct>
bool serves(const Struct& given) {
  const bool whole = given.size == sizeof(Struct);
  return given.magic == NCCL_API_MAGIC && std::cmp_less_equal(given.version, claimedVersion()) &&
         whole == (given.version == NCCL_VERSION_CODE);
}

// Older headers lack the fields of these two.
void giveHash(auto& properties, uint64_t hash) {
  if constexpr (requires { properties.commHash; }) {
    if (properties.version == NCCL_VERSION_CODE) properties.commHash = hash;
  }
}
bool hasSignalsFor(const auto& asked) {
  if constexpr (requires { asked.ginVaSignalsRequired; })
    return !asked.ginVaSignalsRequired && (ordersPuts(backend()) || !asked.ginStrongSignalsRequired);
  return true;
}

// The group that this thread has begun.
struct Exchange {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<std::span<const char>> sends;
  std::vector<std::span<char>> receives;
};

Exchange& exchange() {
  thread_local Exchange begun;
  return begun;
}

}  // namespace

struct ncclComm : Communicator {
  int device = Context::current()->device();
  std::list<Window> windows{};
  Progress progress{};

  // Queues a collective.
  ncclResult_t submit(cudaStream_t stream, const std::function<void()>& collective) {
    if (progress.state() != ncclSuccess) return ncclInvalidArgument;
    Context::of(device).stream(stream).submit([collective, held = progress.hold()] {
      guarded([&] {
        collective();
        return ncclSuccess;
      });
    });
    return ncclSuccess;
  }

  // As in NCCL, two variables take GIN away: all of it, or that between the rails.
  GinBackend gin(bool railsOnly) const {
    const bool connected = numberIn("NCCL_GIN_ENABLE", 1) != 0 && (railsOnly || numberIn("NCCL_CROSS_NIC", 1) != 0);
    return connected && teamSize() < ranks() ? backend() : GinBackend::kNone;
  }

  std::list<Window>::iterator find(ncclWindow_t handle) {
    return std::ranges::find(windows, static_cast<void*>(handle), [](Window& known) -> void* { return &known; });
  }
};

ncclResult_t ncclGetVersion(int* version) {
  *version = claimedVersion();
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclUnhandledCudaError ? "out of emulated memory" : "the emulator refused the call";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return guarded([&] {
    // Nobody says when the last rank has used an id, so its lobby stays.
    static std::mutex mutex;
    static std::vector<std::shared_ptr<SharedMemory>> lobbies;
    const std::scoped_lock lock(mutex);
    const SharedName name = lobbies.emplace_back(Communicator::makeLobby())->name();
    *id = {};
    std::memcpy(id->internal, &name, sizeof(name));
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  if (Context::current() == nullptr || rank < 0 || rank >= ranks || ranks > laneway::kMaxRanks)
    return ncclInvalidArgument;
  return guarded([&] {
    SharedName name{};
    std::memcpy(&name, id.internal, sizeof(name));
    const char* address = std::getenv("NCCL_COMM_ID");
    *comm = new ncclComm{
        {address != nullptr ? findLobby(address, rank, ranks) : SharedMemory::open(name), rank, ranks, rank}};
    return (*comm)->progress.blocking() ? ncclSuccess : ncclInProgress;
  });
}

// NVIDIA's Python package starts with this one. It takes one id.
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int ranks, int rank, int idCount, ncclUniqueId* ids,
                                      ncclConfig_t* /*config*/) {
  return idCount == 1 ? ncclCommInitRank(comm, ranks, *ids, rank) : ncclInvalidArgument;
}

// Takes only splits that keep every rank.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* split, ncclConfig_t* /*config*/) {
  if (color != 0 || key < 0) return ncclInvalidArgument;
  return comm->progress.run([=] { *split = new ncclComm{comm->reordered(key), comm->device}; });
}

// Takes only bytes, and no other call on the communicator may overlap it.
ncclResult_t ncclAllGather(const void* own, void* all, size_t bytes, ncclDataType_t dtype, ncclComm_t comm,
                           cudaStream_t stream) {
  if (dtype != ncclUint8 || bytes == 0) return ncclInvalidArgument;
  return comm->submit(stream, [=] {
    std::ranges::copy(comm->gather({static_cast<const char*>(own), bytes}), static_cast<char*>(all));
  });
}

// Takes only groups in which every rank sends bytes to each, once, and receives from each.
ncclResult_t ncclGroupStart() {
  exchange() = {};
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t bytes, ncclDataType_t dtype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  if (dtype != ncclUint8 || peer != std::ssize(exchange().sends)) return ncclInvalidArgument;
  exchange().sends.emplace_back(static_cast<const char*>(from), bytes);
  exchange().comm = comm;
  exchange().stream = stream;
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* to, size_t bytes, ncclDataType_t dtype, int peer, ncclComm_t /*comm*/,
                      cudaStream_t /*stream*/) {
  if (dtype != ncclUint8 || peer != std::ssize(exchange().receives)) return ncclInvalidArgument;
  exchange().receives.emplace_back(static_cast<char*>(to), bytes);
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Exchange all = exchange();
  if (all.comm == nullptr || std::ssize(all.sends) != all.comm->ranks() || all.receives.size() != all.sends.size())
    return ncclInvalidUsage;
  return all.comm->submit(all.stream, [all] { all.comm->allToAll(all.sends, all.receives); });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  comm->abort();
  comm->progress.awaitHolders();
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->progress.state();
  return ncclSuccess;
}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t* properties) {
  if (comm->progress.state() != ncclSuccess) return ncclInvalidArgument;
  if (!serves(*properties)) return ncclInvalidUsage;
  properties->rank = comm->rank();
  properties->nRanks = comm->ranks();
  properties->cudaDev = comm->device;
  properties->nLsaTeams = comm->ranks() / comm->teamSize();
  properties->ginType = static_cast<ncclGinType_t>(comm->gin(/*railsOnly=*/false));
  properties->railedGinType = static_cast<ncclGinType_t>(comm->gin(/*railsOnly=*/true));
  properties->deviceApiSupport = properties->nLsaTeams == 1 || properties->railedGinType != NCCL_GIN_TYPE_NONE;
  giveHash(*properties, comm->hash());
  return ncclSuccess;
}

ncclResult_t ncclMemAlloc(void** memory, size_t bytes) {
  return guarded([&] {
    *memory = allocate(bytes, MemoryKind::kShareable);
    return ncclSuccess;
  });
}

ncclResult_t ncclMemFree(void* memory) { return release(memory) ? ncclSuccess : ncclInvalidArgument; }

// Takes only whole allocations of ncclMemAlloc, or their first part.
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* memory, size_t bytes, ncclWindow_t* window, int /*flags*/) {
  const auto own = shareableAt(memory);
  if (!own || bytes > own->bytes()) return ncclInvalidArgument;
  *window = nullptr;
  return comm->progress.run(
      [=] { *window = reinterpret_cast<ncclWindow_t>(&comm->windows.emplace_back(comm->share(*own, bytes))); });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  const auto found = comm->find(window);
  if (found == comm->windows.end()) return ncclInvalidArgument;
  comm->windows.erase(found);
  return ncclSuccess;
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void** address) {
  if (comm->find(window) == comm->windows.end()) return ncclInvalidArgument;
  return ncclGetLsaDevicePointer(window, 0, comm->rank() % comm->teamSize(), address);
}

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int place, void** address) {
  const auto& known = *reinterpret_cast<const Window*>(window);
  if (place < 0 || place >= known.teamSize || offset >= known.sizes[known.teammate(place)]) return ncclInvalidArgument;
  *address = known.peers[known.teammate(place)]->data() + offset;
  return ncclSuccess;
}

// It has no signals by address. As EFA it has no strong ones either, and 512 in all. The number of contexts is only a
// hint, which LANEWAY_EMULATOR_CONTEXTS overrules.
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements_t* requirements, ncclDevComm_t* devComm) {
  if (!serves(*requirements)) return ncclInvalidUsage;
  const bool crosses = requirements->ginConnectionType != NCCL_GIN_CONNECTION_NONE;
  const bool railsOnly = requirements->ginConnectionType == NCCL_GIN_CONNECTION_RAIL;
  if (crosses && (comm->gin(railsOnly) == GinBackend::kNone || !hasSignalsFor(*requirements)))
    return ncclInvalidArgument;
  if (crosses && backend() == GinBackend::kEfa && requirements->ginContextCount * requirements->ginSignalCount > 512)
    return ncclSystemError;
  return comm->progress.run([=, asked = *requirements] {
    const int contexts = crosses ? numberIn("LANEWAY_EMULATOR_CONTEXTS", asked.ginContextCount) : 0;
    const size_t barrierWords = static_cast<size_t>(asked.lsaBarrierCount) * (1 + comm->teamSize());
    const size_t signalWords = static_cast<size_t>(contexts) * asked.ginSignalCount;
    const auto own = SharedMemory::create((barrierWords + signalWords + 1) * sizeof(uint32_t));
    std::fill_n(reinterpret_cast<uint32_t*>(own->data()), barrierWords, kFirstEpoch);
    reinterpret_cast<uint32_t*>(own->data())[barrierWords + signalWords] = getpid();
    auto* made = new DevComm{.window = comm->share(*own, own->bytes()),
                             .sessions = std::vector<SessionOwner>(asked.lsaBarrierCount),
                             .contexts = contexts,
                             .signals = asked.ginSignalCount,
                             .railsOnly = railsOnly,
                             .strongSignals = ordersPuts(backend()),
                             .nic = crosses ? std::make_unique<Nic>(queuesFor(asked)) : nullptr};
    devComm->ginContextCount = contexts;
    std::memcpy(static_cast<void*>(devComm), static_cast<const void*>(&made), sizeof(void*));
  });
}

ncclResult_t ncclDevCommDestroy(ncclComm_t /*comm*/, const ncclDevComm_t* devComm) {
  delete &DevComm::in(devComm);
  return ncclSuccess;
}
