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
    call.pushes = sendOnly || config_.masks;
    call.relayed = !call.pushes;
  }

  void addRows(const Payload& payload, Recipe recipe) {
    const uint32_t alignment = recipe.hasScales() ? kVectorBytes : 1;
    call.fp8 = recipe.fp8;
    addInput(call.tokenPart, payload.inputTokens, payload.tokens, alignment);
    addOutput(call.tokenPart, "outputs.tokens", outputs_.tokens, payload.tokens, alignment);
    if (payload.inputScales) addInput(call.scalePart, *payload.inputScales, payload.scales, alignment);
    if (recipe.hasScales())
      addOutput(call.scalePart, "outputs.scales", outputs_.scales, payload.scales, payload.inputScales ? alignment : 1);
  }

  void addMetadata(const ncclEpLayoutInfo_t& info) {
    const auto idKind = readEnum(info.recv_topk_idx_kind, "recv_topk_idx_kind", NCCL_EP_EXPERT_ID_GLOBAL);
    if (call.map.expertMajor) {
      for (const auto& [given, name] : {std::pair(inputs_.topk_weights, "inputs.topk_weights"),
                                        {outputs_.topk_weights, "outputs.topk_weights"},
                                        {outputs_.topk_idx, "outputs.topk_idx"},
                                        {info.src_rank_counters, "layout_info.src_rank_counters"}}) {
        requireAbsent(given, name, "in the expert-major layout");
      }
      return addCounters("layout_info.expert_counters", info.expert_counters, config_.localExperts());
    }
    requireAbsent(info.expert_counters, "layout_info.expert_counters", "in the rank-major layout");
    if (group_.hasTokens())
      call.inputWeights = weightsOf("inputs.topk_weights", inputs_.topk_weights, {tokens_, topk_}, space_);
    if (!group_.hasExperts()) return;
    const Tensor ids("outputs.topk_idx", outputs_.topk_idx, 3, {ncclInt32});
    requireReceivedShape(ids, handle_, topk_);
    call.outputIds = reinterpret_cast<int32_t*>(ids.data(space_));
    call.outputWeights =
        weightsOf("outputs.topk_weights", outputs_.topk_weights, {ids.rows(), ids.columns(), topk_}, space_);
    if (idKind == NCCL_EP_EXPERT_ID_GLOBAL) call.firstExpertId = call.placement.firstOn(call.peers.rank);
    if (info.src_rank_counters != nullptr)
      addCounters("layout_info.src_rank_counters", info.src_rank_counters, config_.ranks);
  }

  void addPlan(const DispatchPlan& plan) {
    call.tokenPart.tiles = plan.tokens.count;
    call.tokenPart.tileBytes = plan.tokens.bytes;
    call.scalePart.tiles = plan.scales.count;
    call.scalePart.tileBytes = plan.scales.bytes;
    call.scalePart.recordOffset = plan.scalesOffset;
    call.recordBytes = plan.recordBytes;
    call.picks = plan.picks;
    call.records = plan.records;
  }

  DispatchCall call{};
  bool hasWindow = false;

 private:
  void addInput(Part& part, const Tensor& input, const Arriving& rows, uint32_t alignment) const {
    input.requireRows(tokens_, kBatchName);
    part.input = input.data(space_, alignment);
    part.inputAligned = alignedRows(part.input, rows.rowBytes);
  }

  void addOutput(Part& part, const char* name, const ncclEpTensor_t* given, const Arriving& rows, uint32_t alignment) {
    part.rowBytes = rows.rowBytes;
    if (!group_.hasExperts()) {
      // An attention rank passes an output only to name the experts' window, and its own part may have any shape.
      if (given != nullptr) addWindow(part, {name, given, Tensor::kAnyRank, {rows.dtype}});
      return;
    }
    const Tensor output(name, given, 3, {rows.dtype});
    requireReceivedShape(output, handle_, rows.columns);
    part.output = output.data(space_, alignment);
    part.outputAligned = alignedRows(part.output, part.rowBytes);
    if (call.map.expertMajor) return;
    require(!output.isWindow() || output.liesInWindow(space_),
            "{}.data is not at its win_offset, {}, in its window. Make them agree, or pass only one.", name,
            output.windowOffset());
    addWindow(part, output);
    require(!output.isWindow() || part.windowOffset % std::max<size_t>(alignment, output.elementBytes()) == 0,
            "{}.win_offset is {}, which misaligns it.", output.name(), part.windowOffset);
  }

  // A sender may write a peer's output only once that peer has begun the call. One that pushes waits for no peer, and
  // other teams cannot reach the output at all.
  void addWindow(Part& part, const Tensor& output) {
    if (!output.isWindow()) return;
    hasWindow = true;
    ncclWindow_t window = output.window(space_);
    if (!call.pushes && !config_.acrossTeams()) part.window = window;
    part.windowOffset = output.windowOffset();
    if (!group_.hasExperts()) part.outputAligned = alignedRows(part.windowOffset, part.rowBytes);
  }

  void addCounters(const char* name, const ncclEpTensor_t* given, int entries) {
    const Tensor counters(name, given, 1, {ncclInt32});
    counters.requireShape({static_cast<size_t>(entries)});
    call.counters = reinterpret_cast<int32_t*>(counters.data(space_));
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

void Handle::dispatch(const DispatchArguments& arguments, Recipe recipe, CUstream stream) {
  const GroupConfig& config = group().config();
  const auto& [inputs, outputs, info, options] = arguments;
  requireAllowed(options.pass_direction, outputs.dispatch_signal, recipe.hasScales());

  Launch launch(*this, stream);
  DispatchBuilder builder(*this, launch, inputs, outputs, options.send_only != 0);
  builder.addRows({arguments, recipe, config.maxRowBytes, 1}, recipe);
  builder.addMetadata(info);
  DispatchCall& call = builder.call;
  require(!config.windowsRequired || builder.hasWindow,
          "zero_copy is NCCL_EP_ZERO_COPY_ON, but no output is a window in the rank-major layout.");
  const auto placeOf = [](const Part& part) { return part.window == nullptr ? 0 : part.windowOffset + 1; };
  call.signature = signatureOf(*this, call.tokenPart.rowBytes, call.scalePart.rowBytes, call.fp8, call.pushes,
                               placeOf(call.tokenPart), placeOf(call.scalePart));
  const DispatchPlan plan =
      planDispatch(config, shape(), call.tokenPart.rowBytes, call.scalePart.rowBytes, recipe.fp8 != Fp8::kOff);
  builder.addPlan(plan);
  start(launch, group().plan().dispatch(recipe.fp8 != Fp8::kOff), call, plan.sharedBytes, options.send_only != 0);
  dispatchedTokens_ = call.tokens;
}

}  // namespace laneway::ll
