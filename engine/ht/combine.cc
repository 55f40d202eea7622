#include "engine/core/digest.h"
#include "engine/core/offsets.h"
#include "engine/ht/call.h"
#include "engine/ht/call_plan.h"

namespace laneway::ht {
namespace {

// The input needs only the rows that were received, which the kernel checks.
void limitRows(CombineCall& call, const Tensor& received) {
  call.rows = static_cast<int32_t>(std::min<size_t>(call.rows, received.rows()));
}

void addWeights(CombineCall& call, const CombineArguments& arguments, const Tensor& input, const AddressSpace& space) {
  if (call.weighing == Weighing::kNone) {
    return requireAbsent(arguments.inputs.topk_weights, "inputs.topk_weights",
                         "in a forward combine, whose sum is unweighted. lanewayCombineWeighted applies weights");
  }
  const bool perColumn = call.weighing == Weighing::kReturn && !call.map.expertMajor;
  const Tensor weights =
      rowWeights("inputs.topk_weights", arguments.inputs.topk_weights, input, perColumn ? call.map.topk : 0);
  call.inputWeights = reinterpret_cast<const float*>(weights.data(space));
  limitRows(call, weights);
  if (call.weighing == Weighing::kApply) return;
  const Tensor gradients("outputs.topk_weights", arguments.outputs.topk_weights, 2, {ncclFloat32});
  gradients.requireRows(call.tokens, kBatchName);
  gradients.requireColumns(call.map.topk, kTopk);
  call.outputWeights = reinterpret_cast<float*>(gradients.data(space));
}

void addSignal(CombineCall& call, const Handle& handle, const CombineArguments& arguments, const Tensor& input,
               const AddressSpace& space) {
  const auto check = [&](uint32_t columns) {
    const size_t widest = arguments.ownCall ? kNarrowestColumnTile : 2048;
    const size_t unit =
        std::min(roundUp(input.columns() * input.elementBytes(), kNarrowestColumnTile), widest) / input.elementBytes();
    require(columns % unit == 0, "combine_signal.granularity is {}, but it must be a multiple of {}.", columns, unit);
    require(call.format == FormatId::kPlain && arguments.options.send_only == 0,
            "combine_signal allows neither a quant_recipe nor send_only.");
  };
  call.signal = signalOf("combine_signal", arguments.inputs.combine_signal, handle, space, NCCL_EP_SIGNAL_UNIT_COLUMNS,
                         input.columns(), check);
  const size_t columns = std::min<size_t>(call.signal.partSize, roundUp(input.columns(), kWidestColumnTile));
  call.signal.partSize = static_cast<int32_t>(columns * input.elementBytes());
}

// Returns the shared memory that it needs.
size_t addPlan(CombineCall& call, const Plan& plan, const CallShape& shape) {
  if (shape.entry == Entry::kCombineByColumns) {
    const CombineByColumns planned = planByColumns(plan, shape, call.signal.partSize);
    static_cast<PipePlan&>(call) = planned.pipe;
    call.tokensPerTurn = planned.tokensPerTurn;
    return planned.sharedBytes;
  }
  const CombinePlan planned = planCombine(plan, shape);
  static_cast<PipePlan&>(call) = planned.pipe;
  call.sums = planned.sums;
  return planned.sharedBytes;
}

}  // namespace

void Handle::combine(const CombineArguments& arguments, CUstream stream) {
  requireAbsent(arguments.inputs.scales, "inputs.scales", "in high throughput");
  const Pass pass = passOf(arguments.options.pass_direction);
  require(!arguments.weighted || pass == kForward,
          "pass_direction must be 0. The backward pass is lanewayCombineWeightedBackward.");

  Launch launch(*this, stream);
  const AddressSpace space = launch.addresses();
  const Plan& plan = this->plan();
  CombineCall call{};
  call.format = arguments.format;
  call.weighing = arguments.weighted ? Weighing::kApply : Weighing::kNone;
  if (pass == kBackward) call.weighing = Weighing::kReturn;
  const Tensor input = summableTokens("inputs.tokens", arguments.inputs.tokens, 2);
  const RowSizes rows{combinedRowBytes(input, call.format, plan.config.maxRowBytes, kVectorBytes), 0, call.format};
  const Tensor output = tokensLike("outputs.tokens", arguments.outputs.tokens, input);
  startCall(call, *this, launch, output);
  call.input = input.data(space, kVectorBytes);
  call.output = output.data(space, kVectorBytes);
  limitRows(call, input);
  addWeights(call, arguments, input, space);
  offerWindow(call, plan.config, input, space, /*mayBeDirect=*/!rows.quantizes());
  addSignal(call, *this, arguments, input, space);

  call.dtype = summedDtype(input);
  const bool byColumns = call.signal.flags != nullptr && !plan.config.acrossTeams();
  const Entry entry = byColumns ? Entry::kCombineByColumns : combineEntry(call.dtype, call.format);
  const size_t sharedBytes =
      addPlan(call, plan, {rows, shape().topk, entry, pass, call.tokens, call.window != nullptr, call.map.expertMajor});
  call.layout = plan.window.combine[pass];
  call.picksPerBatch = plan.window.route.picksPerBatch;
  call.signature = digestOf(rows.bytes, entry, call.dtype, call.format, call.weighing, call.map.expertMajor,
                            call.tiling.tileBytes, call.ring.recordBytes);
  Kernel kernel = group().kernel(plan.kernel(entry, pass));
  kernel.threads = call.crew.warps() * kThreadsPerWarp;
  launch.run(kernel, call, sharedBytes, domainOf(call));
}

}  // namespace laneway::ht
