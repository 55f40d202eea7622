#include "engine/ll/call.h"

namespace laneway::ll {
namespace {

void addInput(CombineCall& call, const Handle& handle, const Tensor& input, const ncclEpTensor_t* givenScales,
              const AddressSpace& space, uint32_t alignment) {
  requireReceivedShape(input, handle, call.rowBytes / input.elementBytes());
  call.input = input.data(space, alignment);
  call.inputRows = static_cast<int32_t>(input.rows() * input.columns());
  if (givenScales == nullptr) return;
  const Tensor scales("inputs.scales", givenScales, 3, {ncclFloat32});
  requireReceivedShape(scales, handle, 1);
  call.inputScales = reinterpret_cast<const float*>(scales.data(space));
}

}  // namespace

void Handle::combine(const CombineArguments& arguments, CUstream stream) {
  const auto& [inputs, outputs, options] = arguments;
  const auto recipe = readEnum(options.quant_recipe, "quant_recipe", NCCL_EP_COMB_QUANT_MXFP8);
  require(recipe != NCCL_EP_COMB_QUANT_MXFP8, "NCCL_EP_COMB_QUANT_MXFP8 needs the high-throughput algorithm.");
  const bool fp4 = recipe == NCCL_EP_COMB_QUANT_NVFP4;
  if (!fp4) requireAbsent(inputs.scales, "inputs.scales", "without a quant_recipe");
  requireAllowed(options.pass_direction, inputs.combine_signal, fp4);
  // The caller's memory may hold the rows of another handle's dispatch.
  requireUsage(dispatchedTokens_ || usesCallersMemory(), "the handle has no rows yet. Call ncclEpDispatch first.");

  Launch launch(*this, stream);
  const AddressSpace space = launch.addresses();
  std::optional<Tensor> input;
  if (group().hasExperts()) input = summableTokens("inputs.tokens", inputs.tokens, 3);
  const Tensor output = input ? Tensor("outputs.tokens", outputs.tokens, 2, {input->dtype()})
                              : summableTokens("outputs.tokens", outputs.tokens, 2);
  require(!fp4 || output.dtype() == ncclBfloat16, "NCCL_EP_COMB_QUANT_NVFP4 needs bf16 tokens.");
  const size_t tokens = dispatchedTokens_ ? *dispatchedTokens_ : routing().tokens;
  output.requireRows(tokens, "the batch of the handle's latest dispatch");

  CombineCall call{};
  static_cast<ExchangeCall&>(call) = exchange(Operation::kCombine);
  call.map = rowMap(launch);
  call.tokens = static_cast<int32_t>(tokens);
  call.rowBytes = output.rowBytes(group().config().maxRowBytes, fp4 ? 2 * kFp4Block : 1);
  call.output = output.data(space);
  if (input) addInput(call, *this, *input, inputs.scales, space, fp4 ? kVectorBytes : 1);
  if (call.map.expertMajor) {
    call.weights =
        weightsOf("outputs.topk_weights", outputs.topk_weights, {tokens, static_cast<size_t>(call.map.topk)}, space);
  }
  call.inputAligned = alignedRows(call.input, call.rowBytes);
  // With send_only the input is free once the first half has run.
  call.readsOwnRows = !fp4 && call.inputAligned && options.send_only == 0;
  call.outputAligned = alignedRows(call.output, call.rowBytes);
  const FormatId format = fp4 ? FormatId::kQuantized : formatOf(output.dtype());
  call.signature = signatureOf(*this, call.rowBytes, format);
  const CombinePlan plan = planCombine(group().config(), shape(), call.rowBytes, fp4);
  call.tiles = plan.tiles.count;
  call.tileBytes = plan.tiles.bytes;
  call.recordBytes = plan.recordBytes;
  call.recordsPerToken = plan.recordsPerToken;
  call.recordPerColumn = plan.recordsPerToken == call.map.topk;
  call.senderBytes = group().config().masks ? inbox_.regionBytes : 0;
  start(launch, group().plan().combine(format), call, plan.sharedBytes, options.send_only != 0);
}

}  // namespace laneway::ll
