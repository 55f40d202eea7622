// The one exception type. The C boundary turns it into a code and a log line.
#pragma once

#include <nccl.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "runtime/format.h"

namespace laneway {

class Error : public std::runtime_error {
 public:
  Error(ncclResult_t code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ncclResult_t code() const { return code_; }

 private:
  ncclResult_t code_;
};

template <class... Args>
[[noreturn]] void fail(ncclResult_t code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, formatted(format, std::forward<Args>(args)...));
}

// Fails with ncclInvalidArgument unless the condition holds.
template <class... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) fail(ncclInvalidArgument, format, std::forward<Args>(args)...);
}

// Fails with ncclInvalidUsage unless the condition holds.
template <class... Args>
void requireUsage(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) fail(ncclInvalidUsage, format, std::forward<Args>(args)...);
}

// The exception being handled, as an Error.
inline Error currentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ncclSystemError, "the host is out of memory."};
  } catch (const std::exception& error) {
    return {ncclInternalError, error.what()};
  } catch (...) {
    return {ncclInternalError, "a callback threw an exception."};
  }
}

}  // namespace laneway
