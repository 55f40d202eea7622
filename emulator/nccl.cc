// The calls of NCCL that the project makes. All ranks are on this machine and form one LSA team.
#pragma GCC visibility push(default)
#include <nccl.h>
#include <nccl_device/host.h>
#pragma GCC visibility pop

#include <algorithm>
#include <chrono>
#include <cstring>
#include <list>

#include "emulator/stream.h"
#include "emulator/window.h"
#include "jit_templates/parameters.h"
#include "runtime/format.h"

using namespace laneway::emulator;  // NOLINT(google-build-using-namespace): the entry points must be global

namespace {

// Just below the wrap of NCCL's 32-bit barrier counts.
constexpr uint32_t kFirstEpoch = 0xFFFFFFFD;

// Where the ranks of a communicator meet. A unique id names it.
struct Lobby {
  std::atomic<uint64_t> arrivals;
  std::array<SharedName, laneway::kMaxRanks> names;
  std::array<size_t, laneway::kMaxRanks> sizes;
};

template <class Body>
ncclResult_t guarded(Body body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return ncclUnhandledCudaError;
  } catch (const std::exception& error) {
    laneway::printTo(stderr, "laneway emulator: {}\n", error.what());
    return ncclSystemError;
  }
}

}  // namespace

struct ncclComm {
  int rank;
  int ranks;
  int device;
  std::shared_ptr<SharedMemory> memory;
  std::list<Window> windows;
  uint64_t meetings = 0;

  Lobby& lobby() const { return *reinterpret_cast<Lobby*>(memory->data()); }

  // Like NCCL's own bootstrap, this has no deadline.
  void meet() {
    ++lobby().arrivals;
    ++meetings;
    while (lobby().arrivals < meetings * ranks) std::this_thread::sleep_for(std::chrono::microseconds(200));
  }

  Window share(const SharedMemory& own, size_t bytes) {
    lobby().names[rank] = own.name();
    lobby().sizes[rank] = bytes;
    meet();
    Window window{rank, meetings, {lobby().sizes.begin(), lobby().sizes.begin() + ranks}, {}};
    for (int peer = 0; peer < ranks; ++peer) window.peers.push_back(SharedMemory::open(lobby().names[peer]));
    meet();
    return window;
  }

  std::list<Window>::iterator find(ncclWindow_t handle) {
    return std::ranges::find(windows, static_cast<void*>(handle), [](Window& known) -> void* { return &known; });
  }
};

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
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
    const SharedName name = lobbies.emplace_back(SharedMemory::create(sizeof(Lobby)))->name();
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
    *comm = new ncclComm{rank, ranks, Context::current()->device(), SharedMemory::open(name), {}};
    (*comm)->meet();
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t* properties) {
  if (properties->magic != NCCL_API_MAGIC) return ncclInvalidUsage;
  properties->rank = comm->rank;
  properties->nRanks = comm->ranks;
  properties->cudaDev = comm->device;
  properties->deviceApiSupport = true;
  properties->nLsaTeams = 1;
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
  return guarded([&] {
    *window = reinterpret_cast<ncclWindow_t>(&comm->windows.emplace_back(comm->share(*own, bytes)));
    return ncclSuccess;
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  const auto found = comm->find(window);
  if (found == comm->windows.end()) return ncclInvalidArgument;
  comm->windows.erase(found);
  return ncclSuccess;
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void** address) {
  if (comm->find(window) == comm->windows.end()) return ncclInvalidArgument;
  return ncclGetLsaDevicePointer(window, 0, comm->rank, address);
}

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int rank, void** address) {
  const auto& known = *reinterpret_cast<const Window*>(window);
  if (rank < 0 || rank >= static_cast<int>(known.peers.size()) || offset >= known.sizes[rank])
    return ncclInvalidArgument;
  *address = known.peers[rank]->data() + offset;
  return ncclSuccess;
}

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements_t* requirements, ncclDevComm_t* devComm) {
  return guarded([&] {
    const size_t words = static_cast<size_t>(std::max(requirements->lsaBarrierCount, 1)) * (1 + comm->ranks);
    const auto own = SharedMemory::create(words * sizeof(uint32_t));
    std::fill_n(reinterpret_cast<uint32_t*>(own->data()), words, kFirstEpoch);
    auto* made = new DevComm{comm->share(*own, own->bytes()), std::vector<SessionOwner>(requirements->lsaBarrierCount)};
    std::memcpy(static_cast<void*>(devComm), static_cast<const void*>(&made), sizeof(void*));
    return ncclSuccess;
  });
}

ncclResult_t ncclDevCommDestroy(ncclComm_t /*comm*/, const ncclDevComm_t* devComm) {
  delete &DevComm::in(devComm);
  return ncclSuccess;
}
