// The edge of the library, where opaque pointers become objects and exceptions become codes.
#pragma once

#include <nccl_ep.h>

#include "engine/core/handle.h"
#include "runtime/error.h"

struct ncclEpGroup : laneway::Group {
  using Group::Group;
};

namespace laneway {

// A handle's pointer is that of its `Handle`.
inline ncclEpHandle_t opaque(std::unique_ptr<Handle> handle) {
  return reinterpret_cast<ncclEpHandle_t>(handle.release());
}
inline Handle* handleBehind(ncclEpHandle_t given) { return reinterpret_cast<Handle*>(given); }

// Logs the exception being handled under the name of the call, keeps it as the thread's last error, and gives its code.
ncclResult_t reportError(const char* call) noexcept;
const char* lastError() noexcept;

template <class Body>
ncclResult_t guarded(const char* call, Body body) noexcept {
  try {
    body();
    return ncclSuccess;
  } catch (...) {
    return reportError(call);
  }
}

// The same for a collective call. If it is refused and the rank then leaves, its peers are told why.
template <class Body>
ncclResult_t guarded(const char* call, Operation operation, ncclEpHandle_t handle, Body body) noexcept {
  const ncclResult_t result = guarded(call, body);
  if (result != ncclSuccess && handle != nullptr) handleBehind(handle)->group().departure().noteRefusal(operation);
  return result;
}

template <class Object>
Object& required(Object* given, const char* name) {
  if (given == nullptr) fail(ncclInvalidArgument, "{} is NULL, but it is required.", name);
  return *given;
}

// A struct of Laneway's own. A caller with a newer header has a longer one.
template <class Struct>
Struct& sized(Struct* given, const char* name) {
  require(required(given, name).size >= sizeof(Struct), "{}.size is {}, but it must be set to the struct's size, {}.",
          name, given->size, sizeof(Struct));
  return *given;
}

// Collective. `options` may be null.
void createGroup(ncclEpGroup_t* made, ncclComm_t comm, const ncclEpGroupConfig_t* config,
                 const lanewayGroupOptions_t* options);

inline Tensor readRouting(const ncclEpTensor_t* given) { return {"topk_idx", given, 2, {ncclInt32, ncclInt64}}; }

inline Handle& required(ncclEpHandle_t given) { return required(handleBehind(given), "handle"); }

}  // namespace laneway
