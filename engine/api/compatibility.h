// What the interface allows a caller to choose, and its refusals of the rest. Some are only NCCL EP's, which its
// clients may rely on.
#pragma once

#include "engine/core/handle.h"

namespace laneway {

std::unique_ptr<Algorithm> algorithmFor(const GroupConfig& config);

HandleShape resolveHandleShape(const GroupConfig& group, const ncclEpLayout_t& layout,
                               const ncclEpHandleConfig_t* config, int64_t topk, bool packed = false);
Routing importedRouting(const ncclEpHandleState_t& state, const GroupConfig& config);

// These complete the arguments from their `quant_recipe`, which allows less than Laneway's own calls do.
DispatchArguments withRecipe(DispatchArguments arguments, const GroupConfig& group);
CombineArguments withRecipe(CombineArguments arguments, const GroupConfig& group);

}  // namespace laneway
