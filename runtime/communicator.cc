#include "runtime/communicator.h"

#include <mutex>
#include <set>
#include <vector>

#include "runtime/error.h"
#include "runtime/log.h"

namespace laneway {
namespace {

struct Unfinished {
  std::mutex mutex;
  std::multiset<ncclComm_t> busy;  // a thread is in a call on these, perhaps for a group that has given up
  std::vector<Communicator::Call> abandoned;
};

// Threads may use it while the process exits.
Unfinished& unfinished() {
  static auto* const instance = new Unfinished;
  return *instance;
}

bool succeeds(const std::function<void()>& step) noexcept {
  try {
    step();
    return true;
  } catch (const std::exception& error) {
    logWarning(error.what());
    return false;
  }
}

}  // namespace

Communicator Communicator::child(ncclComm_t split) const {
  Communicator made = *this;
  made.comm_ = split;
  return made;
}

void Communicator::requireFree(std::string_view action) const {
  const std::scoped_lock lock(unfinished().mutex);
  requireUsage(!stuck() && !unfinished().busy.contains(comm_),
               "cannot {}: an earlier call is still inside NCCL. Abort the communicator with ncclCommAbort.", action);
}

ncclResult_t Communicator::callBy(const Deadline& deadline, std::string_view action, const Call& call) const {
  const auto result = std::make_shared<ncclResult_t>();
  const bool returned = deadline.runs([result, call, comm = comm_] {
    std::unique_lock lock(unfinished().mutex);
    const auto entry = unfinished().busy.insert(comm);
    lock.unlock();
    *result = call(comm);
    lock.lock();
    unfinished().busy.erase(entry);
  });
  if (!returned) timeOut(action);
  return *result;
}

// This polls on the caller's thread, since the caller may free the communicator as soon as it has an answer.
ncclResult_t Communicator::settleBy(const Deadline& deadline, std::string_view action) const {
  ncclResult_t state = ncclSuccess;
  const auto settled = [&] {
    check(nccl().ncclCommGetAsyncError(comm_, &state), action);
    return state != ncclInProgress;
  };
  if (!deadline.pollFor(settled)) timeOut(action);
  return state;
}

void Communicator::settle(std::string_view action) const {
  requireFree(action);
  check(settleBy(Deadline(timeout_), action), action);
}

// On a non-blocking communicator some calls return success, not ncclInProgress, and yet finish later on a thread.
void Communicator::run(std::string_view action, const Call& call) const {
  requireFree(action);
  const Deadline deadline(timeout_);
  try {
    settleBy(deadline, action);
    const ncclResult_t result = callBy(deadline, action, call);
    check(result == ncclSuccess || result == ncclInProgress ? settleBy(deadline, action) : result, action);
  } catch (const Error&) {
    const std::scoped_lock lock(unfinished().mutex);
    if (stuck()) unfinished().abandoned.push_back(call);
    throw;
  }
}

bool Communicator::tryRun(std::string_view action, const Call& call) const noexcept {
  return !stuck() && succeeds([&] { run(action, call); });
}

void Communicator::destroy() const noexcept {
  if (!stuck()) succeeds([&] { callBy(Deadline(timeout_), "destroy a communicator", nccl().ncclCommDestroy); });
}

void Communicator::timeOut(std::string_view action) const {
  abandon(action, formatted("NCCL waited {:g} s, so a rank has stopped or is in another call", secondsIn(timeout_)));
}

void Communicator::abandon(std::string_view action, std::string_view why) const {
  *stuck_ = true;
  fail(ncclRemoteError, "cannot {}: {}. Abort the communicator with ncclCommAbort.", action, why);
}

}  // namespace laneway
