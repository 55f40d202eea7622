#include "engine/api/boundary.h"

#include "runtime/format.h"
#include "runtime/log.h"

namespace laneway {
namespace {

std::string& lastErrorOfThread() {
  thread_local std::string message;
  return message;
}

}  // namespace

ncclResult_t reportError(const char* call) noexcept {
  try {
    const Error error = currentError();
    lastErrorOfThread() = formatted("{}: {}", call, error.what());
    logError(lastErrorOfThread());
    return error.code();
  } catch (...) {
    return ncclSystemError;  // no memory even for the message
  }
}

const char* lastError() noexcept { return lastErrorOfThread().c_str(); }

}  // namespace laneway
