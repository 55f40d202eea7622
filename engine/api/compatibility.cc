#include "engine/api/compatibility.h"

#include <bit>

#include "engine/ht/algorithm.h"
#include "engine/ll/algorithm.h"

namespace laneway {
namespace {

Fp8 blockScaled(const ncclEpDispatchConfig_t& options) {
  return options.round_scales != 0 ? Fp8::kPowerOfTwoScales : Fp8::kExactScales;
}

}  // namespace

std::unique_ptr<Algorithm> algorithmFor(const GroupConfig& config) {
  if (config.lowLatency) return std::make_unique<ll::Algorithm>(config);
  return std::make_unique<ht::Algorithm>(config);
}

HandleShape resolveHandleShape(const GroupConfig& group, const ncclEpLayout_t& layout,
                               const ncclEpHandleConfig_t* config, int64_t topk) {
  constexpr int kMostFusedTopk = 32;
  const auto options = readOptionalStruct(config, "config", NCCL_EP_HANDLE_CONFIG_V1_SIZE);
  const bool expertMajor = enumBits(layout) == NCCL_EP_LAYOUT_EXPERT_MAJOR;
  require(expertMajor || enumBits(layout) == (group.lowLatency ? NCCL_EP_LAYOUT_RANK_MAJOR : NCCL_EP_LAYOUT_FLAT),
          "layout is {}, but this group's algorithm takes NCCL_EP_LAYOUT_EXPERT_MAJOR or NCCL_EP_LAYOUT_{}.",
          enumBits(layout), group.lowLatency ? "RANK_MAJOR" : "FLAT");
  requireUsage(!expertMajor || group.attentionRanks == 0,
               "a group with num_attn_ranks needs NCCL_EP_LAYOUT_RANK_MAJOR.");
  if (topk < 1 || topk > group.maxTopk) {
    fail(group.lowLatency ? ncclInvalidArgument : ncclInvalidUsage,
         "top-k is {}, but it must be from 1 to the group's limit of {}, which its num_topk sets.", topk,
         group.maxTopk);
  }
  requireUsage(!group.eager || !expertMajor || group.topkGiven,
               "in eager mode the expert-major layout needs the group's num_topk.");
  requireUsage(group.counterPolicy != NCCL_EP_META_EXCHANGE_REQUIRE_FUSED || (!group.eager && topk <= kMostFusedTopk),
               "NCCL_EP_META_EXCHANGE_REQUIRE_FUSED allows neither eager mode nor a top-k above {}.", kMostFusedTopk);
  const bool pads = expertMajor && !group.lowLatency;
  const size_t alignment = pads ? std::max<size_t>(options.dispatch_output_per_expert_alignment, 1) : 1;
  const size_t largest = kMaxRows / group.localExperts();
  require(std::has_single_bit(alignment) && alignment <= largest,
          "dispatch_output_per_expert_alignment is {}, but it must be a power of two, at most the limit of {}.",
          alignment, std::bit_floor(largest));
  return {.expertMajor = expertMajor, .topk = static_cast<int>(topk), .alignment = static_cast<int>(alignment)};
}

// The row map does not depend on the ids' dtype, so that is only checked.
Routing importedRouting(const ncclEpHandleState_t& state, const GroupConfig& config) {
  require(state.num_tokens >= 0 && state.num_tokens <= config.maxTokens,
          "state.num_tokens is {}, but it must be from 0 to max_dispatch_tokens_per_rank, {}.", state.num_tokens,
          config.maxTokens);
  require(state.num_topk >= 1, "state.num_topk is {}, but it must be at least 1.", state.num_topk);
  const unsigned dtype = enumBits(state.topk_idx_datatype);
  require(dtype == ncclInt32 || dtype == ncclInt64, "state.topk_idx_datatype is {}, but it must be int32 or int64.",
          dtype);
  return {.ids = {}, .tokens = state.num_tokens};
}

Recipe recipeOf(const ncclEpDispatchConfig_t& options, const GroupConfig& group) {
  const auto recipe = readEnum(options.quant_recipe, "quant_recipe", NCCL_EP_DISP_QUANT_DS_FP8E3M4);
  require(recipe != NCCL_EP_DISP_QUANT_DS_FP8E3M4 || group.lowLatency,
          "NCCL_EP_DISP_QUANT_DS_FP8E3M4 needs the low-latency algorithm. lanewayDispatchQuantized works in both.");
  require(recipe != NCCL_EP_DISP_QUANT_FWD || options.round_scales == 0,
          "round_scales must be 0 for scales that are forwarded.");
  return {.forwardsScales = recipe == NCCL_EP_DISP_QUANT_FWD,
          .fp8 = recipe == NCCL_EP_DISP_QUANT_DS_FP8E3M4 ? blockScaled(options) : Fp8::kOff};
}

Recipe recipeOf(const ncclEpDispatchConfig_t& options, const lanewayQuantization_t& quantization) {
  require(enumBits(options.quant_recipe) == NCCL_EP_DISP_QUANT_NONE, "quant_recipe must be 0 in this call.");
  const unsigned wanted = enumBits(quantization);
  require(wanted == LANEWAY_QUANT_FP8_BLOCK128 || wanted == LANEWAY_QUANT_MXFP8,
          "quantization is {}, but it must be LANEWAY_QUANT_FP8_BLOCK128 or LANEWAY_QUANT_MXFP8.",
          static_cast<int>(wanted));
  return {.fp8 = wanted == LANEWAY_QUANT_MXFP8 ? Fp8::kMx : blockScaled(options)};
}

}  // namespace laneway
