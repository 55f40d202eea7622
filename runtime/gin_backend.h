// GIN's backends, and what differs between them.
#pragma once

#include <cstdint>

namespace laneway {

// The numbers are those of ncclGinType_t, of which older headers name only some.
enum class GinBackend : uint8_t { kNone = 0, kProxy = 2, kGdaki = 3, kGpi = 4, kEfa = 5 };

// Whether it has strong signals, which land after the puts before them.
constexpr bool ordersPuts(GinBackend gin) { return gin != GinBackend::kEfa; }
// Whether a context has a queue for each peer, and not one for all.
constexpr bool hasQueuePerPeer(GinBackend gin) { return gin == GinBackend::kGdaki || gin == GinBackend::kProxy; }
// Whether a dead peer holds up only the messages for it. The proxy ends at its first failed put.
constexpr bool isolatesPeers(GinBackend gin) { return gin == GinBackend::kGdaki; }
// Whether a queue gets the depth that is asked for.
constexpr bool sizesQueues(GinBackend gin) { return gin == GinBackend::kGdaki; }

}  // namespace laneway
