#include "tools/baselines/meeting_scope.h"

#include <dlfcn.h>

namespace laneway {
namespace {

const Rank*& meetingRank() {
  thread_local const Rank* rank = nullptr;
  return rank;
}

// NCCL's own function of that name, which this program's hides from any wider search.
template <class Function>
Function* original(const char* name) {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(nccl().ncclCommDestroy), &info);
  return reinterpret_cast<Function*>(dlsym(dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD), name));
}

template <class Function, class... Arguments>
ncclResult_t betweenMeetings(Function* function, Arguments... arguments) {
  if (function == nullptr) return ncclInvalidUsage;
  if (meetingRank() != nullptr) meetingRank()->meetOnHost();
  const ncclResult_t result = function(arguments...);
  if (meetingRank() != nullptr) meetingRank()->meetOnHost();
  return result;
}

}  // namespace

MeetingScope::MeetingScope(const Rank& rank) { meetingRank() = rank.meetsOnHost() ? &rank : nullptr; }
MeetingScope::~MeetingScope() { meetingRank() = nullptr; }

}  // namespace laneway

ncclResult_t ncclAllGather(const void* own, void* all, size_t count, ncclDataType_t dtype, ncclComm_t comm,
                           cudaStream_t stream) {
  static auto* const function = laneway::original<decltype(ncclAllGather)>("ncclAllGather");
  return laneway::betweenMeetings(function, own, all, count, dtype, comm, stream);
}

ncclResult_t ncclAllReduce(const void* own, void* all, size_t count, ncclDataType_t dtype, ncclRedOp_t reduction,
                           ncclComm_t comm, cudaStream_t stream) {
  static auto* const function = laneway::original<decltype(ncclAllReduce)>("ncclAllReduce");
  return laneway::betweenMeetings(function, own, all, count, dtype, reduction, comm, stream);
}
