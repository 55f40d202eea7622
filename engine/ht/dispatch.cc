#include <bit>

#include "engine/core/digest.h"
#include "engine/ht/call.h"
#include "engine/ht/call_plan.h"

namespace laneway::ht {
namespace {

// The arguments of one call, which it turns into those of the kernel.
class DispatchBuilder {
 public:
  DispatchBuilder(Handle& handle, Pass pass, CUstream stream)
      : handle_(handle), launch_(handle, stream), plan_(handle.plan()), space_(launch_.addresses()), pass_(pass) {
    requireUsage(!handle.isEager() || !space_.capturing || handle.hasPromise(),
                 "a dispatch cannot be captured in eager mode. Give the group a max_recv_tokens_per_rank, or call "
                 "lanewaySetCapacity.");
  }

  void addTokens(const Tensor& input, const Tensor& output, uint32_t rowBytes, bool mayBeDirect) {
    startCall(call_, handle_, launch_, input);
    call_.input = input.data(space_, kVectorBytes);
    call_.output = received(output).strided(space_, rowBytes, kVectorBytes);
    offerWindow(call_, plan_.config, output, space_, mayBeDirect && call_.output.movesByVectors());
  }

  void addScales(const Payload& payload, const Tensor& outputTokens) {
    const Tensor output = payload.outputScales(2);
    output.requireRows(outputTokens.rows(), "the row count of outputs.tokens");
    call_.outputScales = payload.placeScales(output, space_);
    if (payload.inputScales) call_.inputScales = payload.placeScales(*payload.inputScales, space_);
    call_.quantization = payload.quantization(space_);
  }

  void addMetadata(const DispatchArguments& arguments, const Tensor& outputTokens) {
    const RowMap& map = call_.map;
    const Tensor inputWeights("inputs.topk_weights", arguments.inputs.topk_weights, 2, {ncclFloat32});
    inputWeights.requireRows(call_.tokens, kBatchName);
    inputWeights.requireColumns(map.topk, kTopk);
    call_.inputWeights = reinterpret_cast<const float*>(inputWeights.data(space_));
    const Tensor weights = rowWeights("outputs.topk_weights", arguments.outputs.topk_weights, outputTokens,
                                      map.expertMajor ? 0 : map.topk);
    call_.outputWeights = reinterpret_cast<float*>(received(weights).data(space_));
    const bool counts = plan_.config.counterPolicy != NCCL_EP_META_EXCHANGE_FORCE_SCAN;
    call_.counters = countersOf(counts ? arguments.info : ncclEpLayoutInfo_t{}, arguments.extras.unpadded_counters, map,
                                handle_.group().usableSlots(), space_);
    const auto idKind = readEnum(arguments.info.recv_topk_idx_kind, "recv_topk_idx_kind", NCCL_EP_EXPERT_ID_GLOBAL);
    if (map.expertMajor)
      return requireAbsent(arguments.outputs.topk_idx, "outputs.topk_idx", "in the expert-major layout");

    const Tensor ids("outputs.topk_idx", arguments.outputs.topk_idx, 2, {ncclInt64});
    ids.requireRows(weights.rows(), "the row count of outputs.topk_weights");
    ids.requireColumns(map.topk, kTopk);
    call_.outputIds = reinterpret_cast<int64_t*>(ids.data(space_));
    call_.firstExpertId = idKind == NCCL_EP_EXPERT_ID_GLOBAL ? plan_.config.firstGlobalId(call_.peers.rank) : 0;
    call_.markUnusedRows = plan_.config.markUnusedRows && !handle_.isEager();
  }

  // Like any combine input, the forward tensors need only the rows that were received.
  void addForwardPass(const Tensor& rows, const Tensor& weights, const Tensor& weightGradients) {
    call_.weighsRows = true;
    call_.dtype = summedDtype(rows);
    call_.forwardRows = rows.data(space_, kVectorBytes);
    call_.forwardWeights = reinterpret_cast<const float*>(weights.data(space_));
    call_.outputWeights = reinterpret_cast<float*>(received(weightGradients).data(space_));
    call_.rows = static_cast<int32_t>(std::min<size_t>({static_cast<size_t>(call_.rows), rows.rows(), weights.rows()}));
  }

  // After all tensors of received rows. Peers may read `input` where it lies, unless it is null.
  void addSignal(const ncclEpSignal_t* given, const Tensor* input, const Tensor& outputTokens, bool ownCall) {
    const auto check = [&](uint32_t rows) {
      require(std::has_single_bit(rows), "dispatch_signal.granularity is {}, but it must be a power of two.", rows);
      require(ownCall || call_.map.alignment % rows == 0,
              "dispatch_signal.granularity is {}, but it must be one that divides the alignment, {}. lanewayDispatch "
              "takes any.",
              rows, call_.map.alignment);
    };
    call_.signal =
        signalOf("dispatch_signal", given, handle_, space_, NCCL_EP_SIGNAL_UNIT_ROWS, outputTokens.rows(), check);
    call_.offersByExperts = given != nullptr && !plan_.config.acrossTeams();
    if (!call_.offersByExperts) return;
    const auto rowsPerCounter = std::max<uint32_t>(call_.signal.partSize, divideUp(call_.rows, kRowCounters));
    call_.counterBits = std::countr_zero(std::bit_ceil(rowsPerCounter));
    if (input == nullptr || !input->liesInWindow(space_)) return;
    call_.window = input->window(space_);
    call_.windowOffset = input->windowOffset();
  }

  void treatUnusedRows(lanewayUnusedRows_t wanted) {
    call_.zeroesPadding = wanted != LANEWAY_UNUSED_ROWS_UNTOUCHED;
    call_.zeroesTail = wanted == LANEWAY_UNUSED_ROWS_ALL;
    call_.markUnusedRows = call_.markUnusedRows || (call_.zeroesTail && call_.outputIds != nullptr);
  }

  Entry entryFor(RowSizes rows) const {
    const bool byVectors =
        rows.scaleBytes == 0 || (call_.inputScales.movesByVectors() && call_.outputScales.movesByVectors());
    return byVectors && !rows.quantizes() ? Entry::kDispatch : Entry::kDispatchQuantized;
  }

  void launch(RowSizes rows, Entry entry) {
    if (handle_.isEager() && shortest_) handle_.requireRoomForAllRows(*shortest_, launch_);
    call_.layout = plan_.window.dispatch[pass_];
    const size_t sharedBytes = addPlan({rows, call_.map.topk, entry, pass_, call_.tokens});
    if (call_.offersByExperts) entry = Entry::kDispatchByExperts;
    if (call_.tiling.tiles > 1) call_.outputScales.fitWordsTo(call_.tiling.scaleTileBytes);
    call_.signature = digestOf(rows.bytes, rows.scaleBytes, pass_, rows.format, call_.quantization.roundScales,
                               call_.map.expertMajor);
    launch_.run(handle_.group().kernel(plan_.kernel(entry, pass_)), call_, sharedBytes, domainOf(call_));
  }

 private:
  // Returns the shared memory that it needs.
  size_t addPlan(CallShape shape) {
    const auto byExperts = call_.offersByExperts ? planByExperts(plan_, shape) : std::nullopt;
    if (byExperts) call_.byExperts = byExperts->plan;
    if (!byExperts && std::exchange(call_.offersByExperts, false)) call_.window = nullptr;
    shape.offersWindow = call_.window != nullptr;
    const DispatchPlan rings = byExperts ? byExperts->rings : planDispatch(plan_, shape);
    static_cast<PipePlan&>(call_) = rings.pipe;
    call_.direct = rings.direct;
    return byExperts ? byExperts->sharedBytes : rings.sharedBytes;
  }

  // Takes note of a tensor with a row for each received one.
  const Tensor& received(const Tensor& tensor) {
    if (!handle_.isEager()) tensor.requireAtLeastRows(handle_.capacity(), handle_.capacityName());
    if (tensor.rows() < static_cast<size_t>(call_.rows)) {
      call_.rows = static_cast<int32_t>(tensor.rows());
      shortest_ = tensor;
    }
    return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): it is used at once
  }

  Handle& handle_;
  Launch launch_;
  const Plan& plan_;
  AddressSpace space_;
  Pass pass_;
  DispatchCall call_{};
  std::optional<Tensor> shortest_;
};

}  // namespace

void Handle::dispatch(const DispatchArguments& arguments, CUstream stream) {
  const Payload payload(arguments, group().config().maxRowBytes, kVectorBytes);
  const Pass pass = passOf(arguments.options.pass_direction);
  if (pass == kBackward || !shape().expertMajor)
    requireAbsent(arguments.extras.unpadded_counters, "options.unpadded_counters",
                  "but in a forward expert-major call");
  requireAbsent(arguments.extras.expert_ends, "options.expert_ends", "in high throughput, whose Update gives them");
  DispatchBuilder builder(*this, pass, stream);
  const Tensor output = payload.outputTokens(2);
  builder.addTokens(payload.inputTokens, output, payload.sizes.bytes, /*mayBeDirect=*/true);
  if (arguments.hasScales()) builder.addScales(payload, output);
  if (pass == kForward) {
    builder.addMetadata(arguments, output);
  } else {
    requireAbsent(arguments.inputs.topk_weights, "inputs.topk_weights", "in a backward dispatch");
    requireAbsent(arguments.outputs.topk_weights, "outputs.topk_weights", "in a backward dispatch");
    requireAbsent(arguments.outputs.topk_idx, "outputs.topk_idx", "in a backward dispatch");
  }
  builder.treatUnusedRows(readEnum(arguments.extras.unused_rows, "options.unused_rows", LANEWAY_UNUSED_ROWS_ALL));
  builder.addSignal(arguments.outputs.dispatch_signal, payload.sizes.quantizes() ? nullptr : &payload.inputTokens,
                    output, arguments.ownCall);
  builder.launch(payload.sizes, builder.entryFor(payload.sizes));
}

void Handle::combineWeightedBackward(const ncclEpCombineInputs_t& forward, const ncclEpTensor_t* outputGradient,
                                     const ncclEpDispatchOutputs_t& gradients, CUstream stream) {
  requireAbsent(gradients.scales, "gradients.scales", "in this call");
  requireAbsent(gradients.topk_idx, "gradients.topk_idx", "in this call");
  const Tensor input = summableTokens("output_gradient", outputGradient, 2);
  const uint32_t rowBytes = input.rowBytes(group().config().maxRowBytes, kVectorBytes);
  const Tensor rows = tokensLike("forward_inputs.tokens", forward.tokens, input);
  const Tensor weights = rowWeights("forward_inputs.topk_weights", forward.topk_weights, rows, 0);
  const Tensor output = tokensLike("gradients.tokens", gradients.tokens, input);
  DispatchBuilder builder(*this, kBackward, stream);
  builder.addTokens(input, output, rowBytes, /*mayBeDirect=*/false);
  builder.addForwardPass(rows, weights, rowWeights("gradients.topk_weights", gradients.topk_weights, output, 0));
  builder.treatUnusedRows(LANEWAY_UNUSED_ROWS_PADDING);
  builder.addSignal(gradients.dispatch_signal, &input, output, /*ownCall=*/true);
  builder.launch({rowBytes}, Entry::kDispatchGradients);
}

}  // namespace laneway::ht
