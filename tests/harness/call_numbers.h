// The one place where a test reaches into a group, since no test can make billions of calls.
#pragma once

#include <nccl_ep.h>

#include <cstdint>

#include "runtime/stream.h"

namespace laneway {

// Gives the next call of a low-latency group that number, as if it had made all calls before. Waits for the stream.
void setNextCall(ncclEpGroup_t group, uint32_t call, const Stream& stream);

}  // namespace laneway
