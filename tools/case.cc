#include "tools/case.h"

#include <nlohmann/json.hpp>

#include "runtime/format.h"

namespace laneway {
namespace {

const char* dtypeName(ncclDataType_t dtype) {
  if (dtype == ncclBfloat16) return "bf16";
  return dtype == ncclFloat16 ? "fp16" : "fp32";
}

const char* layoutName(const Shape& shape) {
  if (shape.expertMajor) return "expert-major";
  return shape.lowLatency ? "rank-major" : "flat";
}

std::string modeName(const Case& options) {
  std::string name =
      formatted("{}, {}", options.shape.lowLatency ? "low latency" : "high throughput", layoutName(options.shape));
  for (const auto& [used, words] :
       {std::pair(options.shape.backward, ", backward"),
        {options.shape.weighted, ", weighted"},
        {options.shape.eager, ", eager"},
        {options.shape.quantizes(), options.shape.mxDispatch() ? ", MXFP8 dispatch" : ", FP8 dispatch"},
        {options.shape.mxCombine, ", MXFP8 combine"},
        {options.shape.fp4Combine, ", NVFP4 combine"},
        {options.sendOnly, ", send_only"},
        {options.masks, ", masks"},
        {options.window, options.shape.lowLatency ? ", window output" : ", windows"}}) {
    if (used) name += words;
  }
  return options.tokens == options.shape.tokens ? name : formatted("{}, sized for {}", name, options.shape.tokens);
}

}  // namespace

ncclEpGroupConfig_t Case::groupConfig() const {
  ncclEpGroupConfig_t config = groupConfigFor(shape);
  config.max_num_sms = sms;
  config.enable_mask = masks ? 1 : 0;
  return config;
}

std::string Case::describe() const {
  return formatted("{} tokens a rank, hidden {} {}, top-{} of {}, {}", tokens, shape.hidden, dtypeName(shape.dtype),
                   shape.topk, shape.experts, modeName(*this));
}

void Case::addTo(nlohmann::ordered_json& json) const {
  json.update({{"ranks", shape.ranks},
               {"tokens", tokens},
               {"max_tokens", shape.tokens},
               {"hidden", shape.hidden},
               {"experts", shape.experts},
               {"topk", shape.topk},
               {"dtype", dtypeName(shape.dtype)},
               {"layout", layoutName(shape)},
               {"alignment", shape.alignment},
               {"algorithm", shape.lowLatency ? "ll" : "ht"},
               {"backward", shape.backward},
               {"weighted", shape.weighted},
               {"eager", shape.eager},
               {"fp8", shape.quantization == LANEWAY_QUANT_FP8_BLOCK128},
               {"mxfp8", shape.mxDispatch()},
               {"mxfp8_combine", shape.mxCombine},
               {"nvfp4", shape.fp4Combine},
               {"send_only", sendOnly},
               {"masks", masks},
               {"window", window},
               {"seed", seed}});
}

}  // namespace laneway
