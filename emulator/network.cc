// The rules that a running kernel must keep when it reaches for another team.
#include <unistd.h>

#include "emulator/grid.h"
#include "emulator/machine.h"
#include "emulator/traffic.h"
#include "runtime/format.h"

namespace laneway::emulator {
namespace {

DevComm& withContext(const void* devComm, int context) {
  DevComm& comm = DevComm::in(devComm);
  if (context < 0 || context >= comm.contexts)
    Grid::current().refuse(formatted("GIN context {} is outside the DevComm's {}", context, comm.contexts));
  return comm;
}

uint32_t* signalOn(const DevComm& comm, int rank, int context, int signal) {
  if (signal < 0 || signal >= comm.signals)
    Grid::current().refuse(formatted("GIN signal {} is outside the DevComm's {}", signal, comm.signals));
  return comm.signal(rank, context, signal);
}

DevComm& connecting(Link link) {
  DevComm& comm = withContext(link.devComm, link.context);
  const Window& own = comm.window;
  if (link.peer < 0 || link.peer >= std::ssize(own.peers) || link.peer / own.teamSize == own.rank / own.teamSize)
    refuse("a message is for no rank of another team");
  if (comm.railsOnly && link.peer % own.teamSize != own.rank % own.teamSize) refuse("a message leaves its rail");
  return comm;
}

char* bytesIn(const Window& window, int rank, uint64_t offset, uint32_t bytes) {
  if (bytes == 0 || offset > window.sizes[rank] || bytes > window.sizes[rank] - offset)
    refuse("a put is empty or outside its window");
  return window.peers[rank]->data() + offset;
}

void send(const DevComm& comm, Link link, Message message) {
  Grid& grid = Grid::current();
  const std::vector<int>& origins = comm.window.origins;
  countTraffic(origins[comm.window.rank], origins[link.peer], &LanewayLinkTraffic::putBytes, message.bytes);
  countTraffic(origins[comm.window.rank], origins[link.peer], &LanewayLinkTraffic::messages, 1);
  countTraffic(origins[comm.window.rank], origins[link.peer], &LanewayLinkTraffic::atomics,
               message.signal != nullptr ? 1 : 0);
  message.context = link.context;
  message.peer = link.peer;
  if (grid.oneIn(4)) message.readSource();
  // Now and then a message is overtaken by many.
  message.delay = std::chrono::microseconds(grid.below(grid.oneIn(32) ? 4000 : 200));
  // A process that has ended has no program, even before its parent has reaped it.
  message.lost = access(formatted("/proc/{}/exe", *comm.process(link.peer)).c_str(), F_OK) != 0;
  if (!comm.nic->send(std::move(message))) refuse("a message is sent to a full queue, where it would spin");
  progress();
}

Message putOf(Link link, const void* window, uint64_t to, uint64_t from, uint32_t bytes) {
  const auto& known = *static_cast<const Window*>(window);
  if (known.origins != connecting(link).window.origins) refuse("a put names a window of another communicator");
  return {.source = known.peers[known.rank],
          .target = known.peers[link.peer],
          .to = bytesIn(known, link.peer, to, bytes),
          .from = bytesIn(known, known.rank, from, bytes),
          .bytes = bytes};
}

}  // namespace

void put(Link link, const void* window, uint64_t to, uint64_t from, uint32_t bytes, int signal) {
  const DevComm& comm = connecting(link);
  Message message = putOf(link, window, to, from, bytes);
  if (!comm.strongSignals) message.signal = signalOn(comm, link.peer, link.context, signal);
  send(comm, link, std::move(message));
}

void queuePut(Link link, const void* window, uint64_t to, uint64_t from, uint32_t bytes) {
  Message message = putOf(link, window, to, from, bytes);
  message.rings = false;
  send(connecting(link), link, std::move(message));
}

void signalAfterPuts(Link link, int signal) {
  const DevComm& comm = connecting(link);
  if (!comm.strongSignals) refuse("a strong signal is used, but the DevComm has none");
  send(comm, link, {.signal = signalOn(comm, link.peer, link.context, signal), .strong = true});
}

void putWord(Link link, const void* window, uint64_t to, uint64_t value) {
  const DevComm& comm = connecting(link);
  const auto& known = *static_cast<const Window*>(window);
  if (to % sizeof(value) != 0) refuse("an access is misaligned");
  auto* word = reinterpret_cast<uint64_t*>(bytesIn(known, link.peer, to, sizeof(value)));
  send(comm, link, {.target = known.peers[link.peer], .word = word, .value = value});
}

const uint32_t* ownSignal(const void* devComm, int context, int signal) {
  const DevComm& comm = withContext(devComm, context);
  return signalOn(comm, comm.window.rank, context, signal);
}

int queueDepth(Link link) { return connecting(link).nic->backend().depth; }

uint64_t markQueue(Link link) { return connecting(link).nic->mark(); }

bool hasPassed(Link link, uint64_t mark) {
  pause();
  return connecting(link).nic->hasPassed(link.context, link.peer, mark);
}

bool flush(const void* devComm, int context) {
  const DevComm& comm = withContext(devComm, context);
  pause();
  return !Grid::current().oneIn(4) && comm.nic->flush(context);
}

}  // namespace laneway::emulator
