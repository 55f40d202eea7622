#include "python/laneway/binding/calls.h"

#include "python/laneway/binding/descriptors.h"

namespace laneway::python {
namespace {

// One call, on a handle that lives no longer than it must. The routing stays in the handle's memory.
class Call : public Descriptors {
 public:
  explicit Call(const Arguments& arguments)
      : Descriptors(arguments),
        group(groupOf(arguments)),
        stream(streamOf(arguments)),
        kind(arguments.capsuleAt<HandleKind>(2)),
        arguments_(arguments),
        routing_(dense<"routing">()),
        handle_(group.makeHandle(kind, routing_)) {}

  void bindTable() {
    if (const ncclEpTensor_t* table = dense<"table">())
      succeed(lanewaySetPlacement(handle_.get(), table, arguments_.number<"split", lanewaySplit_t>()));
  }

  // Low latency has no routing step, so each of its handles is told the ids.
  void bindIds() {
    if (group.isLowLatency()) succeed(ncclEpUpdateHandle(handle_.get(), dense<"ids">(), nullptr, stream));
  }

  // Python has sized the rows, so the call need not wait for their count. The kernel checks it.
  void expectRows(const ncclEpTensor_t* rows) const {
    if (group.isEager() && rows != nullptr) succeed(lanewayExpectRows(handle_.get(), rows->sizes[0]));
  }

  unsigned sendsOnly() const { return group.isLowLatency() ? arguments_.number<"send_only">() : 0; }
  ncclEpPassDir_t pass() const { return arguments_.number<"backward">() != 0 ? NCCL_EP_BWD_PASS : NCCL_EP_FWD_PASS; }

  // Null if the call has no flags.
  ncclEpSignal_t* signal() {
    signal_.signal = dense<"flags">();
    if (signal_.signal == nullptr) return nullptr;
    signal_.granularity = arguments_.number<"granularity", int>();
    return &signal_;
  }

  template <class Launch>
  Object run(Launch launch) {
    if (sendsOnly() != 0) {
      group.send(stream, std::move(handle_), routing_->data, arguments_, std::ref(launch));
    } else {
      group.queue(stream, [&] { succeed(launch(handle_.get())); });
    }
    return none();
  }

  OwnGroup& group;
  CUstream stream;
  const HandleKind& kind;

 private:
  const Arguments& arguments_;
  const ncclEpTensor_t* routing_;
  OwnedHandle handle_;
  ncclEpSignal_t signal_ = NCCL_EP_SIGNAL_INIT;
};

}  // namespace

Object route(const Arguments& arguments) {
  Call call(arguments);
  call.bindTable();
  const ncclEpTensor_t* ids = call.dense<"ids">();
  ncclEpLayoutInfo_t info = NCCL_EP_LAYOUT_INFO_INIT;
  info.expert_counters = call.dense<"counts">();
  info.expert_offsets = call.dense<"offsets">();
  info.recv_total_counter = call.dense<"total">();
  const lanewayUpdateCounters_t counters{.size = sizeof(counters),
                                         .longest_batch = call.dense<"longest_batch">(),
                                         .expert_ends = call.dense<"expert_ends">(),
                                         .rank_ends = call.dense<"rank_ends">()};
  return call.run(
      [&](ncclEpHandle_t handle) { return lanewayUpdateHandle(handle, ids, &info, &counters, call.stream); });
}

Object dispatch(const Arguments& arguments) {
  Call call(arguments);
  call.bindTable();
  call.bindIds();
  lanewayDispatchOptions_t options{};
  options.size = sizeof(options);
  options.quantization = arguments.number<"quantization", lanewayQuantization_t>();
  options.unused_rows =
      arguments.number<"zero_unused_rows">() != 0 ? LANEWAY_UNUSED_ROWS_ALL : LANEWAY_UNUSED_ROWS_PADDING;
  if (arguments.number<"skip_padding">() != 0) options.unused_rows = LANEWAY_UNUSED_ROWS_UNTOUCHED;
  ncclEpDispatchInputs_t inputs = NCCL_EP_DISPATCH_INPUTS_INIT;
  inputs.tokens = call.dense<"tokens">();
  inputs.topk_weights = call.dense<"weights">();
  inputs.scales = call.strided<"scales">(options.input_scale_strides);
  ncclEpDispatchOutputs_t outputs = NCCL_EP_DISPATCH_OUTPUTS_INIT;
  outputs.tokens = call.dense<"rows">(call.kind.blocks);
  outputs.topk_weights = call.dense<"row_weights">();
  outputs.scales = call.strided<"row_scales">(options.output_scale_strides, call.kind.blocks);
  outputs.topk_idx = call.dense<"row_ids">();
  outputs.dispatch_signal = call.signal();
  ncclEpLayoutInfo_t info = NCCL_EP_LAYOUT_INFO_INIT;
  info.expert_counters = call.dense<"counts">();
  if (call.kind.options.packed != 0) {
    info.expert_offsets = call.dense<"offsets">();
    info.src_rank_counters = call.dense<"rank_tokens">();
    options.expert_ends = call.dense<"expert_ends">();
  }
  ncclEpDispatchConfig_t config = NCCL_EP_DISPATCH_CONFIG_INIT;
  config.send_only = call.sendsOnly();
  config.round_scales = arguments.number<"round_scales">();
  config.pass_direction = call.pass();
  call.expectRows(outputs.tokens);
  return call.run([&](ncclEpHandle_t handle) {
    return lanewayDispatch(handle, &inputs, &outputs, &info, &config, &options, call.stream);
  });
}

Object combine(const Arguments& arguments) {
  Call call(arguments);
  call.bindIds();
  ncclEpCombineInputs_t inputs = NCCL_EP_COMBINE_INPUTS_INIT;
  inputs.tokens = call.dense<"rows">(call.kind.blocks);
  inputs.topk_weights = call.dense<"row_weights">();
  inputs.combine_signal = call.signal();
  ncclEpCombineOutputs_t outputs = NCCL_EP_COMBINE_OUTPUTS_INIT;
  outputs.tokens = call.dense<"sums">();
  outputs.topk_weights = call.dense<"weights">();
  ncclEpCombineConfig_t config = NCCL_EP_COMBINE_CONFIG_INIT;
  config.send_only = call.sendsOnly();
  config.pass_direction = call.pass();
  const auto quantization = arguments.number<"quantization", lanewayQuantization_t>();
  return call.run([&](ncclEpHandle_t handle) {
    if (quantization != LANEWAY_QUANT_NONE)
      return lanewayCombineQuantized(handle, &inputs, &outputs, &config, quantization, call.stream);
    return lanewayCombine(handle, &inputs, &outputs, &config, call.stream);
  });
}

Object combineWeightedBackward(const Arguments& arguments) {
  Call call(arguments);
  ncclEpCombineInputs_t forward = NCCL_EP_COMBINE_INPUTS_INIT;
  forward.tokens = call.dense<"rows">();
  forward.topk_weights = call.dense<"row_weights">();
  const ncclEpTensor_t* sumGradients = call.dense<"sum_grads">();
  ncclEpDispatchOutputs_t gradients = NCCL_EP_DISPATCH_OUTPUTS_INIT;
  gradients.tokens = call.dense<"row_grads">();
  gradients.topk_weights = call.dense<"row_weight_grads">();
  call.expectRows(gradients.tokens);
  return call.run([&](ncclEpHandle_t handle) {
    return lanewayCombineWeightedBackward(handle, &forward, sumGradients, &gradients, call.stream);
  });
}

}  // namespace laneway::python
