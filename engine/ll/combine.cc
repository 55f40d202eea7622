#include "engine/ll/call.h"

namespace laneway::ll {
namespace {

void addInput(CombineCall& call, const Handle& handle, const Tensor& input, const ncclEpTensor_t* givenScales,
              const AddressSpace& space, uint32_t alignment) {
  requireReceivedShape(input, handle, call.rowBytes / input.elementBytes());
  call.input = input.strided(space, call.rowBytes, alignment);
  call.inputRows = rowsIn(input);
  if (givenScales == nullptr) return;
  const Tensor scales("inputs.scales", givenScales, receivedDimensions(handle), {ncclFloat32});
  requireReceivedShape(scales, handle, 1);
  call.inputRows = std::min(call.inputRows, rowsIn(scales));
  call.rowScales = reinterpret_cast<const float*>(scales.data(space));
}

void addNumbers(CombineCall& call, const CombineArguments& arguments, const AddressSpace& space) {
  const Tensor rows("inputs.topk_weights", arguments.inputs.topk_weights, 1, {ncclFloat32});
  const Tensor columns("outputs.topk_weights", arguments.outputs.topk_weights, 2, {ncclFloat32});
  columns.requireShape({static_cast<size_t>(call.tokens), static_cast<size_t>(call.map.topk)});
  call.inputRows = std::min(call.inputRows, rowsIn(rows));
  call.rowNumbers = reinterpret_cast<const float*>(rows.data(space));
  call.columnNumbers = reinterpret_cast<float*>(columns.data(space));
}

}  // namespace

void Handle::combine(const CombineArguments& arguments, CUstream stream) {
  const auto& [inputs, outputs, options, format, ownCall, weighted] = arguments;
  requireUsage(!weighted,
               "this call needs the high-throughput algorithm. In low latency an expert-major ncclEpCombine weighs.");
  const bool quantizes = format != FormatId::kPlain;
  if (!formatOf(format).hasRowScale)
    requireAbsent(inputs.scales, "inputs.scales", "without a quant_recipe that has a scale for each row");
  const bool sendOnly = options.send_only != 0;
  const bool backward = passOf(options.pass_direction) == kBackward;
  requireUsage(!backward || (shape().packed && !quantizes),
               "the low-latency algorithm has no backward pass, but for a plain combine of the packed layout.");
  if (shape().packed && !backward)
    requireAbsent(inputs.topk_weights, "inputs.topk_weights", "in a forward combine, which takes outputs.topk_weights");
  requireAllowed(inputs.combine_signal, quantizes, sendOnly);
  // The caller's memory may hold the rows of another handle's dispatch.
  requireUsage(dispatchedTokens_ || usesCallersMemory(), "the handle has no rows yet. Call ncclEpDispatch first.");

  Launch launch(*this, stream);
  const AddressSpace space = launch.addresses();
  std::optional<Tensor> input;
  if (group().hasExperts()) input = summableTokens("inputs.tokens", inputs.tokens, receivedDimensions(*this));
  const Tensor output = input ? Tensor("outputs.tokens", outputs.tokens, 2, {input->dtype()})
                              : summableTokens("outputs.tokens", outputs.tokens, 2);
  const uint32_t rowBytes = combinedRowBytes(output, format, group().config().maxRowBytes, 1);
  const size_t tokens = dispatchedTokens_ ? *dispatchedTokens_ : routing().tokens;
  output.requireRows(tokens, "the batch of the handle's latest dispatch");

  CombineCall call{};
  static_cast<ExchangeCall&>(call) = exchange(Operation::kCombine);
  static_cast<CombinePlan&>(call) = planCombine(group().config(), shape(), inbox_, rowBytes, format, backward);
  if (!sendOnly) call.taggedTokens = taggedTokensOf(group().config(), shape(), call, format);
  call.allTiles = Tiles::of(call.tiles);
  call.returnsNumbers = backward;
  call.map = rowMap(launch);
  call.tokens = static_cast<int32_t>(tokens);
  call.format = format;
  call.output = output.data(space);
  if (input) addInput(call, *this, *input, inputs.scales, space, quantizes ? kVectorBytes : 1);
  if (backward) {
    addNumbers(call, arguments, space);
  } else if (call.map.expertMajor && (!call.map.packed || outputs.topk_weights != nullptr)) {
    call.weights =
        weightsOf("outputs.topk_weights", outputs.topk_weights, {tokens, static_cast<size_t>(call.map.topk)}, space);
  }
  // With send_only the input is free once the first half has run.
  call.readsOwnRows = !quantizes && call.input.movesByVectors() && !sendOnly && !backward;
  call.outputAligned = (reinterpret_cast<uintptr_t>(call.output) | rowBytes) % kVectorBytes == 0;
  const Entry entry = combineEntry(summedDtype(output), format);
  call.signature = signatureOf(*this, rowBytes, entry, format, backward, call.taggedTokens);
  start(launch, group().plan().kernel(entry), call, sharedStateBytes(group().config().ranks) + listsBytes(shape().topk),
        sendOnly);
}

}  // namespace laneway::ll
