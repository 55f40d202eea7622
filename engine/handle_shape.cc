#include "engine/handle_shape.h"

#include <bit>

#include "engine/ht/buffer_plan.h"
#include "engine/ll/buffer_plan.h"
#include "engine/versioned_struct.h"

namespace laneway {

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

size_t handleBytes(const GroupConfig& group, int topk) {
  return group.lowLatency ? ll::rowMapBytes(group, topk) : ht::rowMapBytes(group, topk);
}

}  // namespace laneway
