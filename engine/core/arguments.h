// The structs of a dispatch or a combine, as this library's version knows them.
#pragma once

#include <laneway/extensions.h>

#include "engine/core/versioned_struct.h"
#include "jit_templates/rows/format.h"
#include "runtime/sm_budget.h"

namespace laneway {

inline ncclEpLayoutInfo_t readLayoutInfo(const ncclEpLayoutInfo_t* given) {
  return readOptionalStruct(given, "layout_info", NCCL_EP_LAYOUT_INFO_V1_SIZE);
}

inline Pass passOf(const ncclEpPassDir_t& direction) {
  return readEnum(direction, "pass_direction", NCCL_EP_BWD_PASS) == NCCL_EP_BWD_PASS ? kBackward : kForward;
}

struct DispatchArguments {
  DispatchArguments(const ncclEpDispatchInputs_t* givenInputs, const ncclEpDispatchOutputs_t* givenOutputs,
                    const ncclEpLayoutInfo_t* layoutInfo, const ncclEpDispatchConfig_t* config)
      : inputs(readStruct(givenInputs, "inputs", NCCL_EP_DISPATCH_INPUTS_V1_SIZE)),
        outputs(readStruct(givenOutputs, "outputs", NCCL_EP_DISPATCH_OUTPUTS_V1_SIZE)),
        info(readLayoutInfo(layoutInfo)),
        options(readOptionalStruct(config, "config", NCCL_EP_DISPATCH_CONFIG_V1_SIZE)) {}

  ncclEpDispatchInputs_t inputs;
  ncclEpDispatchOutputs_t outputs;
  ncclEpLayoutInfo_t info;
  ncclEpDispatchConfig_t options;
  // The entry point decides these.
  lanewayDispatchOptions_t extras{};
  bool ownCall = false;  // it is free of the interface's rules for a signal
  bool forwardsScales = false;
  uint32_t forwardedAlignment = 1;  // of both tensors of such scales

  FormatId format() const { return static_cast<FormatId>(extras.quantization); }
  bool hasScales() const { return forwardsScales || format() != FormatId::kPlain; }
};

struct CombineArguments {
  CombineArguments(const ncclEpCombineInputs_t* givenInputs, const ncclEpCombineOutputs_t* givenOutputs,
                   const ncclEpCombineConfig_t* config)
      : inputs(readStruct(givenInputs, "inputs", NCCL_EP_COMBINE_INPUTS_V1_SIZE)),
        outputs(readStruct(givenOutputs, "outputs", NCCL_EP_COMBINE_OUTPUTS_V1_SIZE)),
        options(readOptionalStruct(config, "config", NCCL_EP_COMBINE_CONFIG_V1_SIZE)) {}

  ncclEpCombineInputs_t inputs;
  ncclEpCombineOutputs_t outputs;
  ncclEpCombineConfig_t options;
  // The entry point decides these.
  FormatId format = FormatId::kPlain;
  bool ownCall = false;
  bool weighted = false;  // high throughput applies inputs.topk_weights
};

}  // namespace laneway
