#include "engine/api/compatibility.h"

#include <bit>

#include "engine/ht/algorithm.h"
#include "engine/ll/algorithm.h"

namespace laneway {
namespace {

void requireWholeBlocks(const Tensor& tokens, FormatId format, const GroupConfig& group) {
  if (tokens.dtype() == ncclBfloat16) tokens.rowBytes(group.maxRowBytes, 2 * formatOf(format).block);
}

void requireForwardable(const DispatchArguments& arguments, const GroupConfig& group) {
  require(arguments.options.round_scales == 0, "round_scales must be 0 for scales that are forwarded.");
  const Tensor tokens("inputs.tokens", arguments.inputs.tokens, 2,
                      {ncclFloat32, ncclFloat16, ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2, ncclFloat4x2});
  const Tensor scales("inputs.scales", arguments.inputs.scales, 2,
                      {ncclFloat32, ncclFloat16, ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2, ncclUint8});
  scales.rowBytes(group.maxRowBytes, kVectorBytes);
  const Tensor output("outputs.scales", arguments.outputs.scales, Tensor::kAnyRank, {scales.dtype()});
  require(group.lowLatency || output.isWindow() == Tensor("outputs.tokens", arguments.outputs.tokens, 2, {}).isWindow(),
          "only one of outputs.tokens and outputs.scales is a window. Make both windows or neither.");
}

}  // namespace

std::unique_ptr<Algorithm> algorithmFor(const GroupConfig& config) {
  if (config.lowLatency) return std::make_unique<ll::Algorithm>(config);
  return std::make_unique<ht::Algorithm>(config);
}

HandleShape resolveHandleShape(const GroupConfig& group, const ncclEpLayout_t& layout,
                               const ncclEpHandleConfig_t* config, int64_t topk, bool packed) {
  constexpr int kMostFusedTopk = 32;
  const auto options = readOptionalStruct(config, "config", NCCL_EP_HANDLE_CONFIG_V1_SIZE);
  const bool expertMajor = enumBits(layout) == NCCL_EP_LAYOUT_EXPERT_MAJOR;
  require(expertMajor || enumBits(layout) == (group.lowLatency ? NCCL_EP_LAYOUT_RANK_MAJOR : NCCL_EP_LAYOUT_FLAT),
          "layout is {}, but this group's algorithm takes NCCL_EP_LAYOUT_EXPERT_MAJOR or NCCL_EP_LAYOUT_{}.",
          enumBits(layout), group.lowLatency ? "RANK_MAJOR" : "FLAT");
  requireUsage(!expertMajor || group.attentionRanks == 0,
               "a group with num_attn_ranks needs NCCL_EP_LAYOUT_RANK_MAJOR.");
  requireUsage(expertMajor || group.askedSum != LANEWAY_SUM_INVARIANT,
               "a group with LANEWAY_SUM_INVARIANT needs NCCL_EP_LAYOUT_EXPERT_MAJOR. In the other layouts the caller "
               "adds a token's rows on each rank.");
  if (topk < 1 || topk > group.maxTopk) {
    fail(group.lowLatency ? ncclInvalidArgument : ncclInvalidUsage,
         "top-k is {}, but it must be from 1 to the group's limit of {}, which its num_topk sets.", topk,
         group.maxTopk);
  }
  requireUsage(!group.eager || !expertMajor || group.topkGiven,
               "in eager mode the expert-major layout needs the group's num_topk.");
  requireUsage(group.counterPolicy != NCCL_EP_META_EXCHANGE_REQUIRE_FUSED || (!group.eager && topk <= kMostFusedTopk),
               "NCCL_EP_META_EXCHANGE_REQUIRE_FUSED allows neither eager mode nor a top-k above {}.", kMostFusedTopk);
  requireUsage(!packed || (expertMajor && group.lowLatency),
               "options.packed needs the low-latency algorithm and NCCL_EP_LAYOUT_EXPERT_MAJOR.");
  const int64_t mostRows = int64_t{group.ranks} * group.maxTokens * std::min<int64_t>(topk, group.localExperts());
  require(!packed || mostRows < kMaxRows, "a packed handle could receive {} rows, but the limit is {}.", mostRows,
          kMaxRows - 1);
  const bool pads = expertMajor && (!group.lowLatency || packed);
  const size_t alignment = pads ? std::max<size_t>(options.dispatch_output_per_expert_alignment, 1) : 1;
  const size_t largest = kMaxRows / group.localExperts();
  require(std::has_single_bit(alignment) && alignment <= largest,
          "dispatch_output_per_expert_alignment is {}, but it must be a power of two, at most the limit of {}.",
          alignment, std::bit_floor(largest));
  return {.expertMajor = expertMajor,
          .topk = static_cast<int>(topk),
          .alignment = static_cast<int>(alignment),
          .packed = packed};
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

// A group with attention ranks refuses every recipe later, whatever the tensors.
DispatchArguments withRecipe(DispatchArguments arguments, const GroupConfig& group) {
  const auto recipe = readEnum(arguments.options.quant_recipe, "quant_recipe", NCCL_EP_DISP_QUANT_DS_FP8E3M4);
  if (recipe == NCCL_EP_DISP_QUANT_FWD) {
    if (group.attentionRanks == 0) requireForwardable(arguments, group);
    arguments.forwardsScales = true;
    arguments.forwardedAlignment = kVectorBytes;
  } else if (recipe == NCCL_EP_DISP_QUANT_DS_FP8E3M4) {
    require(group.lowLatency,
            "NCCL_EP_DISP_QUANT_DS_FP8E3M4 needs the low-latency algorithm. lanewayDispatchQuantized works in both.");
    arguments.extras.quantization = LANEWAY_QUANT_FP8_BLOCK128;
    if (group.attentionRanks == 0)
      requireWholeBlocks({"inputs.tokens", arguments.inputs.tokens, 2, {}}, arguments.format(), group);
  }
  return arguments;
}

CombineArguments withRecipe(CombineArguments arguments, const GroupConfig& group) {
  const auto recipe = readEnum(arguments.options.quant_recipe, "quant_recipe", NCCL_EP_COMB_QUANT_MXFP8);
  if (recipe == NCCL_EP_COMB_QUANT_NONE) return arguments;
  const bool fp4 = recipe == NCCL_EP_COMB_QUANT_NVFP4;
  arguments.format = fp4 ? FormatId::kNvFp4 : FormatId::kMxFp8;
  require(fp4 == group.lowLatency,
          "NCCL_EP_COMB_QUANT_{} needs the {} algorithm. lanewayCombineQuantized works in both.",
          formatOf(arguments.format).name, fp4 ? "low-latency" : "high-throughput");
  if (group.attentionRanks == 0)
    requireWholeBlocks({"outputs.tokens", arguments.outputs.tokens, 2, {}}, arguments.format, group);
  return arguments;
}

}  // namespace laneway
