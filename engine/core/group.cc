#include "engine/core/group.h"

#include <fmt/ranges.h>

#include <cstring>
#include <set>

#include "engine/core/agreement.h"
#include "engine/core/digest.h"
#include "runtime/error.h"
#include "runtime/format.h"
#include "runtime/kernel_cache.h"
#include "runtime/log.h"

namespace laneway {
namespace {

// All ranks see the same answers here, so they need no exchange to fail together.
Topology usableTopology(const Communicator& comm) {
  const Topology topology = topologyOf(comm);
  requireDeviceApi(topology);
  return topology;
}

// A config that cannot be read is refused later, once the peers can be told. They may never come, so it warns now.
uint64_t givenTimeoutNs(const ReadRequest& readRequest) {
  try {
    return readRequest().config.timeout_ns;
  } catch (const Error& error) {
    logWarning(formatted("ncclEpCreateGroup waits for the other ranks, to tell them that {}", error.what()));
    return 0;
  }
}

// Spinning CTAs take an SM each, and all of them must run at once.
void requireRoom(const GroupConfig& config, int roommates) {
  const int sms = config.sms.largest();
  requireUsage(roommates * sms <= config.device.sms,
               "{} ranks with {} SMs each share a GPU that has {}. Use at most {} SMs.", roommates, sms,
               config.device.sms, config.device.sms / roommates);
}

}  // namespace

Group::Local::Local(const GroupPlan& plan, int rank, const ncclEpAllocConfig_t& allocator, const Cubins& cubins)
    : kernels(cubins.load()),
      compiledPrograms(cubins.awaitAll()),
      window(plan.windowBytes),
      state(allocateDevice(plan.stateBytes())),
      watcher(rank, plan.config.ranks, plan.config.timeoutNs),
      handlePool(allocator),
      readBack(plan.config.eager ? allocateHost(kLineBytes) : nullptr) {
  const Stream stream;
  stream.fill(window.local(), kCallBeforeFirst, plan.controlBytes);
  stream.fill(state.get(), 0, plan.stateBytes());
  stream.synchronize();
}

Group::Group(ncclComm_t comm, const ReadRequest& readRequest, AlgorithmFor algorithmFor)
    : comm_(comm, resolveSetUpTimeout(givenTimeoutNs(readRequest), settings_)),
      topology_(usableTopology(comm_)),
      device_(topology_.device) {
  try {
    create(readRequest, algorithmFor);
  } catch (...) {
    // A collective may still be spinning on the GPU, and any free would wait for it.
    if (comm_.stuck()) std::ignore = std::tuple(mailbox_.release(), local_.release(), departure_.release());
    throw;
  }
}

void Group::create(const ReadRequest& readRequest, AlgorithmFor algorithmFor) {
  mailbox_ = std::make_unique<Mailbox>(comm_, topology_);
  seating_ = std::make_unique<Seating>(comm_, topology_, *mailbox_);
  Wiring wiring = seating_->topology();
  const std::vector<GpuId> gpus = mailbox_->exchange(device_.id());
  wiring.gpus = static_cast<int>(std::set(gpus.begin(), gpus.end()).size());
  const uint64_t id = agree(*mailbox_, config_, [&] {
    const auto [given, options] = readRequest();
    const GroupConfig config = resolveGroupConfig(given, wiring, device_.limits(), settings_, options);
    for (const std::string& warning : settings_.warnings()) logWarningOnce(warning);
    algorithm_ = algorithmFor(config);
    config_ = config;
  });
  std::optional<Cubins> cubins;
  agree(*mailbox_, config_, [&] { cubins.emplace(plan(), cacheFolder(settings_)); });
  awaitAllReady(*mailbox_, [&](Duration moment) { return cubins->readyWithin(moment); });
  agree(*mailbox_, config_, [&] {
    roommates_ = Roommates::join(id, topology_.device, topology_.rank);
    local_ = std::make_unique<Local>(plan(), topology_.rank, readRequest().config.alloc, *cubins);
  });
  // Each step ends with an exchange. After the last no rank allocates or loads, so any of them may launch.
  agree(*mailbox_, config_, [&] {
    connect(id);
    departure_ = std::make_unique<Departure>(*this);
    requireRoom(config_, roommates_->count());
  });
  algorithm_->connect(seating_->comm(), *mailbox_);
  mailbox_->setLookout([this] { return departure_->peerThatLeft(); });
  logSummary();
}

void Group::connect(uint64_t id) {
  local_->window.share(seating_->comm());
  if (plan().devComm.needed()) devComm_ = std::make_unique<DevComm>(seating_->comm(), plan().devComm);
  peers_.window = local_->window.handle();
  peers_.localWindow = local_->window.local();
  peers_.state = reinterpret_cast<RankState*>(local_->state.get());
  peers_.records = local_->watcher.records();
  peers_.timeoutNs = config_.timeoutNs;
  peers_.groupId = static_cast<uint32_t>(id);
  peers_.rank = topology_.rank;
  peers_.seat = seating_->topology().rank;
  peers_.contexts = devComm_ ? devComm_->contexts() : 0;

  const auto state = std::make_unique<RankState>();
  if (devComm_) state->devComm = devComm();
  state->queues = reinterpret_cast<QueueWords*>(local_->state.get() + plan().queuesOffset());
  for (int place = 0; place < config().teamSize; ++place) state->windows[place] = local_->window.peer(place);
  sitting_ = digestOf(topology_.rank);
  for (int rank = 0; rank < topology_.ranks; ++rank) {
    const int seat = seating_->seats()[rank];
    state->seats[rank] = static_cast<uint16_t>(seat);
    state->ranks[seat] = static_cast<uint16_t>(rank);
    state->active[rank] = 1;
    sitting_ = digestOf(sitting_, seat);
  }
  const Stream stream;
  stream.copy(peers_.state, state.get(), sizeof(RankState));
  stream.synchronize();
}

void Group::logSummary() {
  const bool wanted = wantsSummary(settings_);
  for (const std::string& warning : settings_.warnings()) logWarningOnce(warning);
  if (topology_.rank != 0 || !wanted) return;
  logInfo(formatted(
      "{} ranks in teams of {}{}, {} SMs for dispatch and {} for combine, timeout {:g} s, {} bytes of buffers for {}. "
      "Set: {}",
      topology_.ranks, config().teamSize, seating_->reordered() ? " after ordering them by host" : "",
      config().sms.dispatch, config().sms.combine, static_cast<double>(config().timeoutNs) * 1e-9, bufferBytes(),
      config().link.sharedGpu ? "a shared GPU" : formatted("links of {:g} GB/s", config().link.gbPerS),
      fmt::join(settings_.found(), " ")));
}

void Group::leave() {
  const ContextScope scope(device_.context());
  departure_->leave(comm_, *roommates_);
}

// Peers keep their own mapping of this rank's window, so they may go on using it after it is freed here.
Group::~Group() {
  const ContextScope scope(device_.context());
  departure_.reset();
  algorithm_.reset();
  devComm_.reset();
  local_.reset();
  seating_.reset();
  mailbox_.reset();
  roommates_->meet();
}

DevCommBytes Group::devComm() const {
  static_assert(sizeof(ncclDevComm) <= sizeof(DevCommBytes));
  DevCommBytes bytes{};
  std::memcpy(&bytes, devComm_->bytes().data(), devComm_->bytes().size());
  return bytes;
}

size_t Group::bufferBytes() const {
  return plan().groupBytes() + local_->handlePool.bytes() + algorithm_->bufferBytes();
}

}  // namespace laneway
