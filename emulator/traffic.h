// The counts of what crosses each link.
#pragma once

#include <cstdint>

#include "emulator/control.h"

namespace laneway::emulator {

void countTraffic(int rank, int peer, uint64_t LanewayLinkTraffic::* kind, uint64_t amount);

}  // namespace laneway::emulator
