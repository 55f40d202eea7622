#include "engine/ll/call.h"

namespace laneway::ll {
namespace {

// The arguments of one call, which it turns into those of the kernel.
class DispatchBuilder {
 public:
  DispatchBuilder(const Handle& handle, const Launch& launch, const ncclEpDispatchInputs_t& inputs,
                  const ncclEpDispatchOutputs_t& outputs, bool sendOnly)
      : handle_(handle),
        group_(handle.group()),
        config_(group_.config()),
        space_(launch.addresses()),
        inputs_(inputs),
        outputs_(outputs),
        tokens_(handle.routing().tokens),
        topk_(handle.shape().topk) {
    static_cast<ExchangeCall&>(call) = handle.exchange(Operation::kDispatch);
    call.map = handle.rowMap(launch);
    call.ids = handle.routing().ids;
    call.tokens = handle.routing().tokens;
    call.placement = config_.placement();
    call.byTopk = Divisor::of(call.map.topk);
    // A relay may be dead, or not yet in its call.
    call.relayed = !sendOnly && !config_.masks;
    call.pushes = config_.pushes || !call.relayed;
    call.alignment = handle.shape().alignment;
    call.rows = std::numeric_limits<int32_t>::max();
  }

  void addRows(const Payload& payload, const DispatchPlan& plan) {
    const RowSizes& sizes = payload.sizes;
    const uint32_t alignment = sizes.scaleBytes != 0 ? kVectorBytes : 1;
    static_cast<RegionLayout&>(call) = plan.region;
    call.tagged = plan.tagged;
    call.tiles = Tiles::of(plan.tokens.tiles + plan.scales.tiles);
    static_cast<Cut&>(call.tokenPart) = plan.tokens;
    static_cast<Cut&>(call.scalePart) = plan.scales;
    call.quantization = payload.quantization(space_);
    payload.inputTokens.requireRows(tokens_, kBatchName);
    call.tokenPart.input = payload.inputTokens.strided(space_, sizes.bytes << call.quantization.inputShift, alignment);
    if (!group_.hasExperts()) {
      // An attention rank passes an output only to name the experts' window, and its own part may have any shape.
      if (outputs_.tokens != nullptr) addWindow(call.tokenPart, payload.outputTokens(Tensor::kAnyRank), true);
      return;
    }
    const Tensor tokens = payload.outputTokens(receivedDimensions(handle_));
    requireReceivedShape(tokens, handle_, tokens.columns());
    // A quantizer stores whole units.
    addOutput(call.tokenPart, tokens, tokens.strided(space_, sizes.bytes, alignment), sizes.bytes % alignment == 0);
    if (sizes.scaleBytes == 0) return;
    if (payload.inputScales) call.scalePart.input = payload.placeScales(*payload.inputScales, space_);
    const RowFormat format = formatOf(sizes.format);
    call.byValuesPerScale =
        Divisor::of(std::max(format.valueBytes(format.block) / format.scaleBytes(format.block), 1U));
    const Tensor scales = payload.outputScales(receivedDimensions(handle_));
    requireReceivedShape(scales, handle_, scales.columns());
    const Strided rows = payload.placeScales(scales, space_);
    addOutput(call.scalePart, scales, rows, scales.isDense() && rows.padding == 0);
  }

  void addMetadata(const ncclEpLayoutInfo_t& info, const ncclEpTensor_t* expertEnds) {
    const auto idKind = readEnum(info.recv_topk_idx_kind, "recv_topk_idx_kind", NCCL_EP_EXPERT_ID_GLOBAL);
    if (call.map.packed) return addPackedMetadata(info, expertEnds);
    requireAbsent(expertEnds, "options.expert_ends", "but in the packed layout");
    if (call.map.expertMajor) {
      for (const auto& [given, name] : {std::pair(inputs_.topk_weights, "inputs.topk_weights"),
                                        {outputs_.topk_weights, "outputs.topk_weights"},
                                        {outputs_.topk_idx, "outputs.topk_idx"},
                                        {info.src_rank_counters, "layout_info.src_rank_counters"}}) {
        requireAbsent(given, name, "in the expert-major layout");
      }
      call.expertRows = slotCounter("layout_info.expert_counters", info.expert_counters);
      return;
    }
    requireAbsent(info.expert_counters, "layout_info.expert_counters", "in the rank-major layout");
    if (group_.hasTokens())
      call.inputWeights = weightsOf("inputs.topk_weights", inputs_.topk_weights, {tokens_, topk_}, space_);
    if (!group_.hasExperts()) return;
    const Tensor ids("outputs.topk_idx", outputs_.topk_idx, 3, {ncclInt32});
    requireReceivedShape(ids, handle_, topk_);
    call.outputIds = reinterpret_cast<int32_t*>(ids.data(space_));
    call.outputWeights = weightsOf("outputs.topk_weights", outputs_.topk_weights,
                                   {ids.rows(), static_cast<size_t>(config_.maxTokens), topk_}, space_);
    if (idKind == NCCL_EP_EXPERT_ID_GLOBAL) call.firstExpertId = config_.firstGlobalId(call.peers.rank);
    call.sourceTokens = counter("layout_info.src_rank_counters", info.src_rank_counters, config_.ranks);
  }

  DispatchCall call{};
  bool hasWindow = false;
  bool hasWeights = false;  // in the packed layout

 private:
  void addOutput(Part& part, const Tensor& output, const Strided& rows, bool mayBeDirect) {
    part.output = rows;
    call.rows = std::min(call.rows, rowsIn(output));
    if (call.map.expertMajor) return;
    require(!output.isWindow() || output.liesInWindow(space_),
            "{}.data is not at its win_offset, {}, in its window. Make them agree, or pass only one.", output.name(),
            output.windowOffset());
    addWindow(part, output, mayBeDirect);
  }

  // A sender may write a peer's output only once that peer has begun the call. With send_only or masks it waits
  // for no peer, and other teams cannot reach the output at all.
  void addWindow(Part& part, const Tensor& output, bool mayBeDirect) {
    if (!output.isWindow()) return;
    hasWindow = true;
    ncclWindow_t window = output.window(space_);
    if (!mayBeDirect || !call.relayed || config_.acrossTeams()) return;
    part.window = window;
    part.windowOffset = output.windowOffset();
    part.input.fitWordsTo(part.windowOffset);
  }

  void addPackedMetadata(const ncclEpLayoutInfo_t& info, const ncclEpTensor_t* expertEnds) {
    requireAbsent(outputs_.topk_idx, "outputs.topk_idx", "in the packed layout");
    const auto optional = [&](const char* name, const ncclEpTensor_t* given) {
      return given == nullptr ? SlotCounter{} : slotCounter(name, given);
    };
    call.expertRows = optional("layout_info.expert_counters", info.expert_counters);
    call.expertOffsets = optional("layout_info.expert_offsets", info.expert_offsets);
    call.expertEnds = optional("options.expert_ends", expertEnds);
    call.sourceTokens = counter("layout_info.src_rank_counters", info.src_rank_counters, config_.ranks);
    call.totalRows = counter("layout_info.recv_total_counter", info.recv_total_counter, 1);
    // A rank without them would give its peers' rows weights of 0.
    hasWeights = inputs_.topk_weights != nullptr || outputs_.topk_weights != nullptr;
    if (!hasWeights) return;
    call.inputWeights = weightsOf("inputs.topk_weights", inputs_.topk_weights, {tokens_, topk_}, space_);
    call.outputWeights =
        weightsOf("outputs.topk_weights", outputs_.topk_weights, {static_cast<size_t>(call.rows)}, space_);
    require(!call.outputWeights.narrow,
            "outputs.topk_weights must be FP32 in the packed layout, where it may hold sums.");
  }

  SlotCounter slotCounter(const char* name, const ncclEpTensor_t* given) const {
    const size_t slots = slotsIn(Tensor(name, given, 1, {ncclInt32}), group_);
    return {counter(name, given, slots), static_cast<int32_t>(slots)};
  }
  // It is null if it is not given.
  int32_t* counter(const char* name, const ncclEpTensor_t* given, size_t entries) const {
    if (given == nullptr) return nullptr;
    const Tensor tensor(name, given, 1, {ncclInt32});
    tensor.requireShape({entries});
    return reinterpret_cast<int32_t*>(tensor.data(space_));
  }

  const Handle& handle_;
  const Group& group_;
  const GroupConfig& config_;
  AddressSpace space_;
  const ncclEpDispatchInputs_t& inputs_;
  const ncclEpDispatchOutputs_t& outputs_;
  size_t tokens_;
  size_t topk_;
};

}  // namespace

void Handle::dispatch(const DispatchArguments& arguments, CUstream stream) {
  const GroupConfig& config = group().config();
  const bool sendOnly = arguments.options.send_only != 0;
  requireUsage(passOf(arguments.options.pass_direction) == kForward, "the low-latency algorithm has no backward pass.");
  requireAllowed(arguments.outputs.dispatch_signal, arguments.hasScales(), sendOnly);
  requireAbsent(arguments.extras.unpadded_counters, "options.unpadded_counters",
                "in low latency, whose counters have no padding");
  require(enumBits(arguments.extras.unused_rows) <= LANEWAY_UNUSED_ROWS_UNTOUCHED,
          "options.unused_rows is {}, but low latency leaves them untouched.", enumBits(arguments.extras.unused_rows));

  Launch launch(*this, stream);
  DispatchBuilder builder(*this, launch, arguments.inputs, arguments.outputs, sendOnly);
  const Payload payload(arguments, config.maxRowBytes, 1);
  const DispatchPlan plan = planDispatch(config, shape(), payload.sizes);
  builder.addRows(payload, plan);
  builder.addMetadata(arguments.info, arguments.extras.expert_ends);
  DispatchCall& call = builder.call;
  call.table = table(launch.addresses());
  require(!config.windowsRequired || builder.hasWindow,
          "zero_copy is NCCL_EP_ZERO_COPY_ON, but no output is a window in the rank-major layout.");
  const auto placeOf = [](const Part& part) { return part.window == nullptr ? 0 : part.windowOffset + 1; };
  if (!sendOnly && placeOf(call.tokenPart) + placeOf(call.scalePart) == 0) call.taggedTokens = plan.taggedTokens;
  call.signature = signatureOf(*this, call.tokenPart.rowBytes, call.scalePart.rowBytes, payload.sizes.format,
                               call.quantization.roundScales, call.relayed, builder.hasWeights, placeOf(call.tokenPart),
                               placeOf(call.scalePart));
  const Entry entry = payload.sizes.quantizes() ? Entry::kDispatchQuantized : Entry::kDispatch;
  start(launch, group().plan().kernel(entry), call, plan.sharedBytes, sendOnly);
  dispatchedTokens_ = call.tokens;
}

}  // namespace laneway::ll
