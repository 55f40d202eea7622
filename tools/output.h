// The command's standard output.
#pragma once

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "runtime/error.h"

namespace laneway {

// Fails if anything that was printed has not been written.
inline void flushOutput() {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    fail(ncclSystemError, "cannot write the output: {}.", std::strerror(errno));
}

}  // namespace laneway
