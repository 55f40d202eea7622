#include "python/laneway/binding/communicator.h"

#include <utility>

#include "runtime/error.h"
#include "runtime/nccl_api.h"

namespace laneway::python {
namespace {

struct CommunicatorApi {
  const SharedLibrary& library = nccl().library;
  LANEWAY_IMPORT(ncclGetUniqueId);
  LANEWAY_IMPORT(ncclCommInitRank);
  LANEWAY_IMPORT(ncclCommAbort);
};

}  // namespace

ncclUniqueId OwnCommunicator::makeId() const {
  const auto id = std::make_shared<ncclUniqueId>();
  run("create", [id] { return CommunicatorApi().ncclGetUniqueId(id.get()); });
  return *id;
}

void OwnCommunicator::connect(const ncclUniqueId& id, int ranks, int rank) {
  const auto made = std::make_shared<ncclComm_t>();
  run("create", [=] { return CommunicatorApi().ncclCommInitRank(made.get(), ranks, id, rank); });
  comm_ = *made;
  ranks_ = ranks;
}

void OwnCommunicator::close() {
  if (comm_ != nullptr)
    run("free", [comm = std::exchange(comm_, nullptr)] { return CommunicatorApi().ncclCommAbort(comm); });
}

void OwnCommunicator::run(const char* verb, std::function<ncclResult_t()> call) const {
  const ContextScope scope(context());
  const bool ended = Deadline(timeout_).runs([verb, call = std::move(call)] {
    // The library waits for a non-blocking communicator that is not ready yet.
    if (const ncclResult_t result = call(); result != ncclSuccess && result != ncclInProgress)
      fail(result, "cannot {} the communicator: {}. NCCL_DEBUG=WARN shows why.", verb,
           nccl().ncclGetErrorString(result));
  });
  if (!ended) {
    fail(ncclRemoteError, "cannot {} the communicator: NCCL waited {:g} s, so a rank has stopped.", verb,
         secondsIn(timeout_));
  }
}

}  // namespace laneway::python
