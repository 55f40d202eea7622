// What the interface allows a caller to choose, and its refusals of the rest. Some are only NCCL EP's, which its
// clients may rely on.
#pragma once

#include <laneway/extensions.h>

#include "engine/core/handle.h"

namespace laneway {

std::unique_ptr<Algorithm> algorithmFor(const GroupConfig& config);

HandleShape resolveHandleShape(const GroupConfig& group, const ncclEpLayout_t& layout,
                               const ncclEpHandleConfig_t* config, int64_t topk);
Routing importedRouting(const ncclEpHandleState_t& state, const GroupConfig& config);

Recipe recipeOf(const ncclEpDispatchConfig_t& options, const GroupConfig& group);
Recipe recipeOf(const ncclEpDispatchConfig_t& options, const lanewayQuantization_t& quantization);

}  // namespace laneway
