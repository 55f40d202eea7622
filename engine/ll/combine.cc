#include "engine/ll/call.h"

namespace laneway::ll {
namespace {

void addInput(CombineCall& call, const Handle& handle, const Tensor& input, const ncclEpTensor_t* givenScales,
              const AddressSpace& space, uint32_t alignment) {
  requireReceivedShape(input, handle, call.rowBytes / input.elementBytes());
  call.input = input.strided(space, call.rowBytes, alignment);
  call.inputRows = static_cast<int32_t>(input.allRows());
  if (givenScales == nullptr) return;
  const Tensor scales("inputs.scales", givenScales, 3, {ncclFloat32});
  requireReceivedShape(scales, handle, 1);
  call.inputRows = std::min(call.inputRows, static_cast<int32_t>(scales.allRows()));
  call.rowScales = reinterpret_cast<const float*>(scales.data(space));
}

}  // namespace

void Handle::combine(const CombineArguments& arguments, CUstream stream) {
  const auto& [inputs, outputs, options, format, ownCall, weighted] = arguments;
  requireUsage(!weighted,
               "this call needs the high-throughput algorithm. In low latency an expert-major ncclEpCombine weighs.");
  const bool quantizes = format != FormatId::kPlain;
  if (!formatOf(format).hasRowScale)
    requireAbsent(inputs.scales, "inputs.scales", "without a quant_recipe that has a scale for each row");
  requireAllowed(options.pass_direction, inputs.combine_signal, quantizes);
  // The caller's memory may hold the rows of another handle's dispatch.
  requireUsage(dispatchedTokens_ || usesCallersMemory(), "the handle has no rows yet. Call ncclEpDispatch first.");

  Launch launch(*this, stream);
  const AddressSpace space = launch.addresses();
  std::optional<Tensor> input;
  if (group().hasExperts()) input = summableTokens("inputs.tokens", inputs.tokens, 3);
  const Tensor output = input ? Tensor("outputs.tokens", outputs.tokens, 2, {input->dtype()})
                              : summableTokens("outputs.tokens", outputs.tokens, 2);
  const uint32_t rowBytes = combinedRowBytes(output, format, group().config().maxRowBytes, 1);
  const size_t tokens = dispatchedTokens_ ? *dispatchedTokens_ : routing().tokens;
  output.requireRows(tokens, "the batch of the handle's latest dispatch");

  CombineCall call{};
  static_cast<ExchangeCall&>(call) = exchange(Operation::kCombine);
  static_cast<CombinePlan&>(call) = planCombine(group().config(), shape(), inbox_, rowBytes, format);
  call.map = rowMap(launch);
  call.tokens = static_cast<int32_t>(tokens);
  call.format = format;
  call.output = output.data(space);
  if (input) addInput(call, *this, *input, inputs.scales, space, quantizes ? kVectorBytes : 1);
  if (call.map.expertMajor) {
    call.weights =
        weightsOf("outputs.topk_weights", outputs.topk_weights, {tokens, static_cast<size_t>(call.map.topk)}, space);
  }
  // With send_only the input is free once the first half has run.
  call.readsOwnRows = !quantizes && call.input.movesByVectors() && options.send_only == 0;
  call.outputAligned = (reinterpret_cast<uintptr_t>(call.output) | rowBytes) % kVectorBytes == 0;
  const Entry entry = combineEntry(summedDtype(output), format);
  call.signature = signatureOf(*this, rowBytes, entry, format);
  start(launch, group().plan().kernel(entry), call, sharedStateBytes(group().config().ranks) + listsBytes(shape().topk),
        options.send_only != 0);
}

}  // namespace laneway::ll
