#include "engine/core/departure.h"

#include "engine/core/group.h"
#include "engine/core/incident_text.h"
#include "runtime/error.h"
#include "runtime/log.h"

namespace laneway {
namespace {

// For what needs no peer to make a call.
constexpr Duration kGrace = std::chrono::seconds(5);

[[noreturn]] void failBusy() {
  fail(ncclSystemError, "the GPU has work that did not end within the timeout, so the group's memory stays allocated.");
}

// A context that has faulted runs nothing more, so nothing is left to wait for.
void unlessFaulted(int rank, const std::function<void()>& step) {
  try {
    step();
  } catch (const Error& error) {
    if (error.code() != ncclUnhandledCudaError) throw;
    logWarning(formatted("rank {} leaves its group without telling the others: {}", rank, error.what()));
  }
}

}  // namespace

Departure::Departure(const Group& group)
    : group_(group), words_(allocateHost(group.config().ranks * sizeof(uint64_t))) {}

void Departure::noteLaunch(const Kernel& kernel, bool captured) {
  launchedLanes_ += kernel.blocks;
  captured_ = captured_ || captured;
  refused_ = Operation::kNone;
}

// The farewell must follow this rank's last kernel, and should not wait for other work, which may be waiting for the
// peers that it is meant for. The host can count its own launches, but not a graph's.
void Departure::leave(const Communicator& comm, Roommates& roommates) {
  const int rank = group_.peers().rank;
  const Deadline deadline(comm.timeout() + kGrace);
  const auto told = [&] { return group_.watcher().failed(); };
  bool late = true;
  if (!told() && !captured_) {
    unlessFaulted(rank, [&] {
      late = false;
      if (!deadline.pollFor([&] { return told() || ownKernelsEnd(deadline); })) failBusy();
      sayFarewell(deadline);
    });
  }
  if (comm.stuck()) {
    fail(ncclSystemError,
         "NCCL is still in a call for this group, so its memory stays allocated. Abort the communicator with "
         "ncclCommAbort.");
  }
  roommates.meet();
  const auto healthy = std::make_shared<bool>();
  if (!deadline.runs([healthy] { *healthy = driver().cuCtxSynchronize() == CUDA_SUCCESS; })) failBusy();
  if (late) unlessFaulted(rank, [&] { sayFarewell(deadline); });
  if (*healthy && told()) awaitWriters();
  // A peer's notice may be on its way here, since it had not seen this rank's.
  if (group_.config().acrossTeams()) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  roommates.meet();
}

bool Departure::ownKernelsEnd(const Deadline& deadline) {
  return read(&group_.peers().state->lanes, 1, deadline)[0] == launchedLanes_ << kEndedLanesShift;
}

void Departure::sayFarewell(const Deadline& deadline) {
  if (group_.watcher().failed()) return;
  LeaveCall call{group_.peers(), reinterpret_cast<uint64_t*>(words_.get()), refused_, /*again=*/false};
  Deadline(Duration(drainingNs(call.peers))).pollFor([&] {
    group_.kernel(group_.plan().leave()).launch(&call, sizeof(call), 0, stream().get());
    finish(deadline);
    call.again = true;
    return *call.drained != 0;
  });
}

// See jit_templates/group/writers.cuh. A peer that writes has all that it needs to finish.
void Departure::awaitWriters() {
  const GroupConfig& config = group_.config();
  const Deadline deadline(kGrace);
  for (int rank = 0; rank < config.ranks && !config.acrossTeams(); ++rank) {
    const char* writers = group_.window().peer(rank) + WindowHead{config.ranks}.writers();
    if (deadline.pollFor([&] { return read(writers, 1, Deadline(kGrace))[0] == kUnwritten; })) continue;
    fail(
        ncclRemoteError,
        "rank {} has stopped in a dispatch into this rank's window, and may yet write there. Do not reuse that memory.",
        rank);
  }
}

std::optional<std::string> Departure::peerThatLeft() {
  const char* notices = group_.window().local() + WindowHead::notice(0);
  for (const uint64_t notice : read(notices, group_.config().ranks, Deadline(kGrace))) {
    if (notice != kUnwritten) return causeOf(incidentIn(notice));
  }
  return std::nullopt;
}

std::span<const uint64_t> Departure::read(const void* words, size_t count, const Deadline& deadline) {
  stream().copy(words_.get(), words, count * sizeof(uint64_t));
  finish(deadline);
  return {reinterpret_cast<const uint64_t*>(words_.get()), count};
}

void Departure::finish(const Deadline& deadline) {
  if (!deadline.pollFor([&] { return stream().idle(); })) failBusy();
}

const Stream& Departure::stream() { return stream_ ? *stream_ : stream_.emplace(); }

}  // namespace laneway
