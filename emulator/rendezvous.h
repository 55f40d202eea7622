// How ranks that have only NCCL_COMM_ID in common find their lobby.
#pragma once

#include <memory>
#include <string_view>

#include "emulator/memory.h"

namespace laneway::emulator {

// Collective. The address is only a name, for a socket that no other machine can reach.
std::shared_ptr<SharedMemory> findLobby(std::string_view address, int rank, int ranks);

}  // namespace laneway::emulator
