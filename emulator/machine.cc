// The rules that a running kernel must keep inside its team.
#include "emulator/machine.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "emulator/grid.h"
#include "emulator/traffic.h"
#include "emulator/variables.h"
#include "jit_templates/parameters.h"
#include "runtime/format.h"

namespace laneway::emulator {
namespace {

void remember(const Window& window) {
  for (const Window*& known : Grid::current().windows) {
    if (known == nullptr) known = &window;
    if (known == &window) return;
  }
  refuse("the kernel uses more windows than the emulator tracks");
}

enum class Memory : uint8_t { kOther, kOwnWindow, kPeersWindow };

// Counts the access if a window holds it.
Memory countInWindow(Range range, Access access) {
  for (const Window* window : Grid::current().windows) {
    for (int place = 0; window != nullptr && place < window->teamSize; ++place) {
      const int peer = window->teammate(place);
      if (!Range(window->peers[peer]->data(), window->sizes[peer]).holds(range)) continue;
      if (peer == window->rank) return Memory::kOwnWindow;
      const uint64_t amount = access == Access::kLoad || access == Access::kStore ? range.end - range.begin : 1;
      using Link = LanewayLinkTraffic;
      constexpr std::array kKinds{&Link::loadedBytes, &Link::storedBytes, &Link::flags, &Link::polls};
      countTraffic(window->origins[window->rank], window->origins[peer], kKinds[static_cast<int>(access)], amount);
      return Memory::kPeersWindow;
    }
  }
  return Memory::kOther;
}

Memory locate(const void* at, size_t bytes, size_t alignment, Access access) {
  const Range range(at, bytes);
  if (range.begin % alignment != 0 || bytes % alignment != 0) refuse("an access is misaligned");
  if (const Memory memory = countInWindow(range, access); memory != Memory::kOther) return memory;
  const std::vector<Range>& allocations = Grid::current().allocations();
  const auto after = std::ranges::upper_bound(allocations, range.begin, {}, &Range::begin);
  if ((after != allocations.begin() && std::prev(after)->holds(range)) || reachesHostMemory()) return Memory::kOther;
  Grid::current().refuse(formatted("an access of {} bytes is outside every window and allocation", bytes));
}

void checkTray(const char* tray, uint32_t bytes) {
  if (bytes == 0 || reinterpret_cast<uintptr_t>(tray) % kVectorBytes != 0 ||
      !Grid::current().holdsInSharedMemory({tray, bytes})) {
    refuse("a bulk copy is empty, misaligned or outside shared memory");
  }
}

void readSource(PendingCopy& copy) {
  if (copy.from == nullptr) return;
  copy.held.assign(copy.from, copy.from + copy.bytes);
  copy.from = nullptr;
}

void land(const PendingCopy& copy) {
  std::memcpy(copy.to, copy.from == nullptr ? copy.held.data() : copy.from, copy.bytes);
}

// Copies have no order among themselves.
void finish(std::vector<PendingCopy>& copies) {
  if (copies.empty()) return;
  if (Grid::current().oneIn(2)) std::ranges::reverse(copies);
  progress();
  for (const PendingCopy& copy : copies) land(copy);
  copies.clear();
}

}  // namespace

const ThreadPlace& place() { return Grid::current().self().place; }
uint32_t launch() { return static_cast<uint32_t>(Grid::current().id()); }
void syncBlock() { Grid::current().syncBlock(); }
const uint64_t* exchangeInWarp(uint64_t value) { return Grid::current().exchangeInWarp(value); }
void pause() { Grid::current().pause(); }
void progress() { Grid::current().progress(); }
void refuse(const char* reason) { Grid::current().refuse(reason); }

uint64_t nanoseconds() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void checkAccess(const void* at, size_t bytes, size_t alignment, Access access) {
  locate(at, bytes, alignment, access);
}

// ThreadSanitizer must see each store where it is made.
bool holdsStore(void* at, const void* value, size_t bytes) {
  if (locate(at, bytes, bytes, Access::kStore) != Memory::kPeersWindow || underTsan()) return false;
  HeldStore store{at, bytes, {}};
  std::memcpy(store.value.data(), value, bytes);
  Grid::current().hold(store);
  return true;
}

void postWhole(void* at, const void* value, size_t bytes) {
  checkAccess(at, bytes, bytes, Access::kStore);
  HeldStore store{at, bytes, {}};
  std::memcpy(store.value.data(), value, bytes);
  underTsan() ? store.landWhole() : Grid::current().setAdrift(store);
}

void release() { Grid::current().release(place().block); }

void countEntry(const void* at, size_t bytes) {
  checkAccess(at, bytes, bytes, Access::kLoad);
  const Window& window = *Grid::current().windows[0];
  const int rank = window.origins[window.rank];
  countTraffic(rank, rank, &LanewayLinkTraffic::loadedBytes, bytes);
}

void checkSignal(const int32_t* flag) {
  if (Grid::current().launch().remoteDomain)
    refuse("a signal crosses memory synchronization domains at the GPU's scope");
  checkAccess(flag, sizeof(*flag), sizeof(*flag), Access::kFlag);
}

char* useWindow(const void* window, int place) {
  const auto& known = *static_cast<const Window*>(window);
  if (place < 0 || place >= known.teamSize) refuse("a peer is outside the team");
  remember(known);
  return known.peers[known.teammate(place)]->data();
}

uint64_t windowNumber(const void* window) { return static_cast<const Window*>(window)->number; }

void bulkLoad(char* tray, const char* from, uint32_t bytes) {
  Grid& grid = Grid::current();
  checkTray(tray, bytes);
  checkAccess(from, bytes, kVectorBytes, Access::kLoad);
  PendingCopy copy{tray, from, bytes, {}};
  if (grid.oneIn(2)) return land(copy);
  grid.self().loads.push_back(std::move(copy));
}

void finishLoads() { finish(Grid::current().self().loads); }

void bulkStore(char* to, const char* tray, uint32_t bytes) {
  Grid& grid = Grid::current();
  checkTray(tray, bytes);
  checkAccess(to, bytes, kVectorBytes, Access::kStore);
  PendingCopy copy{to, tray, bytes, {}};
  if (grid.oneIn(4)) return land(copy);
  grid.self().stores.push_back(std::move(copy));
}

void finishStoreReads() {
  constexpr size_t kMostInFlight = 64;
  std::vector<PendingCopy>& stores = Grid::current().self().stores;
  if (stores.size() > kMostInFlight) return finishStores();
  for (PendingCopy& copy : stores) readSource(copy);
}

void finishStores() { finish(Grid::current().self().stores); }

Session openSession(const void* devComm, int session) {
  Grid& grid = Grid::current();
  DevComm& comm = DevComm::in(devComm);
  if (session < 0 || session >= static_cast<int>(comm.sessions.size())) {
    grid.refuse(formatted("barrier session {} is outside the DevComm's {}", session, comm.sessions.size()));
  }
  SessionOwner& owner = comm.sessions[session];
  const SessionOwner user{&grid.launch().function->operation, grid.id(), place().block};
  if (owner.operation != nullptr &&
      (*owner.operation != *user.operation || (owner.launch == user.launch && owner.block != user.block))) {
    grid.refuse(formatted("barrier session {} belongs to block {} of {}", session, owner.block, *owner.operation));
  }
  owner = user;
  remember(comm.window);
  const int own = comm.window.rank % comm.window.teamSize;
  return {own, comm.window.teamSize, comm.words(own, session)};
}

uint32_t* sessionInbox(const void* devComm, int session, int owner, int sender) {
  return DevComm::in(devComm).words(owner, session) + 1 + sender;
}

}  // namespace laneway::emulator
