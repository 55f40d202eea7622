// The entry points of laneway/extensions.h.
#pragma GCC visibility push(default)
#include <laneway/extensions.h>
#pragma GCC visibility pop

#include "engine/api/boundary.h"
#include "engine/api/compatibility.h"
#include "engine/ht/algorithm.h"

namespace laneway {
namespace {

ht::Handle& highThroughputHandle(ncclEpHandle_t given) {
  auto* handle = dynamic_cast<ht::Handle*>(&required(given));
  requireUsage(handle != nullptr, "this call needs the high-throughput algorithm.");
  return *handle;
}

FormatId readFormat(const lanewayQuantization_t& quantization) {
  constexpr int kLast = static_cast<int>(FormatId::kEnd) - 1;
  return static_cast<FormatId>(readEnum(quantization, "quantization", static_cast<lanewayQuantization_t>(kLast)));
}

void dispatchWith(Handle& handle, DispatchArguments arguments, const lanewayDispatchOptions_t& options,
                  CUstream stream) {
  require(enumBits(arguments.options.quant_recipe) == NCCL_EP_DISP_QUANT_NONE, "quant_recipe must be 0 in this call.");
  arguments.forwardsScales = readFormat(options.quantization) == FormatId::kPlain && arguments.inputs.scales != nullptr;
  arguments.extras = options;
  arguments.ownCall = true;
  handle.dispatch(arguments, stream);
}

// It weighs if it is given weights in the forward pass.
CombineArguments ownCombine(CombineArguments arguments) {
  require(enumBits(arguments.options.quant_recipe) == NCCL_EP_COMB_QUANT_NONE, "quant_recipe must be 0 in this call.");
  arguments.ownCall = true;
  arguments.weighted = arguments.inputs.topk_weights != nullptr && passOf(arguments.options.pass_direction) == kForward;
  return arguments;
}

HandleShape shapeWithOptions(const GroupConfig& config, const ncclEpLayout_t& layout,
                             const ncclEpHandleConfig_t* handleConfig, const lanewayHandleOptions_t* given, int topk) {
  const auto options = given == nullptr ? lanewayHandleOptions_t{} : sized(given, "options");
  HandleShape shape = resolveHandleShape(config, layout, handleConfig, topk, options.packed != 0);
  requireUsage(!config.lowLatency || (options.max_tokens == 0 && options.source_columns == 0),
               "options.max_tokens and options.source_columns need the high-throughput algorithm.");
  require(options.max_tokens <= static_cast<unsigned>(config.maxTokens),
          "options.max_tokens is {}, but max_dispatch_tokens_per_rank is {}.", options.max_tokens, config.maxTokens);
  shape.maxTokens = static_cast<int>(options.max_tokens);
  shape.sourceColumns = options.source_columns != 0 && !shape.expertMajor;
  return shape;
}

void copyStatistics(const Group& group, const lanewayStatistics_t& wanted, CUstream stream) {
  struct Copy {
    char* to;
    const uint64_t* from;
    size_t entries;
  };
  const ContextScope context(group.device().context());
  const AddressSpace space = group.addresses(captureOf(stream).has_value());
  const auto plan = [&](const char* name, const ncclEpTensor_t* given, const uint64_t* from, size_t fewest,
                        size_t most) -> Copy {
    if (given == nullptr) return {};
    const Tensor tensor(name, given, 1, {ncclInt64});
    tensor.requireEntries(fewest);
    return {tensor.data(space), from, std::min(tensor.rows(), most)};
  };
  RankState* state = group.peers().state;
  const GroupConfig& config = group.config();
  for (const Copy& copy : {plan("statistics.expert_tokens", wanted.expert_tokens, state->expertTokens(),
                                group.usableSlots(), config.localExperts()),
                           plan("statistics.dropped_rows", wanted.dropped_rows, &state->droppedRows, 1, 1),
                           plan("statistics.wait_ns", wanted.wait_ns, state->waitedNs, config.ranks, config.ranks)}) {
    if (copy.to != nullptr) copyOn(stream, copy.to, copy.from, copy.entries * sizeof(uint64_t));
  }
}

}  // namespace
}  // namespace laneway

using namespace laneway;  // NOLINT(google-build-using-namespace): the entry points must be global

ncclResult_t lanewayCreateGroup(ncclEpGroup_t* ep_group, ncclComm_t comm, const ncclEpGroupConfig_t* config,
                                const lanewayGroupOptions_t* options) {
  return guarded(__func__, [&] { createGroup(ep_group, comm, config, options); });
}

ncclResult_t lanewaySetPlacement(ncclEpHandle_t handle, const ncclEpTensor_t* table, lanewaySplit_t split) {
  return guarded(__func__, [&] { required(handle).place(table, readEnum(split, "split", LANEWAY_SPLIT_BY_BATCH)); });
}

ncclResult_t lanewayDispatch(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                             const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                             const ncclEpDispatchConfig_t* config, const lanewayDispatchOptions_t* options,
                             cudaStream_t stream) {
  return guarded(__func__, Operation::kDispatch, handle, [&] {
    const lanewayDispatchOptions_t none{};
    dispatchWith(required(handle), {inputs, outputs, layout_info, config},
                 options == nullptr ? none : sized(options, "options"), stream);
  });
}

ncclResult_t lanewayDispatchQuantized(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                                      const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                                      const ncclEpDispatchConfig_t* config, lanewayQuantization_t quantization,
                                      cudaStream_t stream) {
  return guarded(__func__, Operation::kDispatch, handle, [&] {
    require(readFormat(quantization) != FormatId::kPlain, "quantization is 0, but this call needs one.");
    lanewayDispatchOptions_t options{};
    options.quantization = quantization;
    dispatchWith(required(handle), {inputs, outputs, layout_info, config}, options, stream);
  });
}

ncclResult_t lanewayCombine(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                            const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                            cudaStream_t stream) {
  return guarded(__func__, Operation::kCombine, handle,
                 [&] { required(handle).combine(ownCombine({inputs, outputs, config}), stream); });
}

ncclResult_t lanewayCombineQuantized(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                                     const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                                     lanewayQuantization_t quantization, cudaStream_t stream) {
  return guarded(__func__, Operation::kCombine, handle, [&] {
    Handle& known = required(handle);
    CombineArguments arguments = ownCombine({inputs, outputs, config});
    arguments.format = readFormat(quantization);
    require(formatOf(arguments.format).combines, "quantization is {}, but a combine takes no {}.",
            enumBits(quantization), arguments.format == FormatId::kPlain ? "0 here" : formatOf(arguments.format).name);
    known.combine(arguments, stream);
  });
}

ncclResult_t lanewayCombineWeighted(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                                    const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                                    cudaStream_t stream) {
  return guarded(__func__, Operation::kCombine, handle, [&] {
    Handle& known = required(handle);
    CombineArguments arguments(inputs, outputs, config);
    arguments.ownCall = arguments.weighted = true;
    known.combine(withRecipe(arguments, known.group().config()), stream);
  });
}

ncclResult_t lanewayCombineWeightedBackward(ncclEpHandle_t handle, const ncclEpCombineInputs_t* forward_inputs,
                                            const ncclEpTensor_t* output_gradient,
                                            const ncclEpDispatchOutputs_t* gradients, cudaStream_t stream) {
  return guarded(__func__, Operation::kDispatch, handle, [&] {
    ht::Handle& known = highThroughputHandle(handle);
    const auto forward = readStruct(forward_inputs, "forward_inputs", NCCL_EP_COMBINE_INPUTS_V1_SIZE);
    const auto outputs = readStruct(gradients, "gradients", NCCL_EP_DISPATCH_OUTPUTS_V1_SIZE);
    known.combineWeightedBackward(forward, output_gradient, outputs, stream);
  });
}

ncclResult_t lanewayHandleMemSize(ncclEpGroup_t ep_group, ncclEpLayout_t layout, const ncclEpHandleConfig_t* config,
                                  const lanewayHandleOptions_t* options, size_t* size_out, int num_topk) {
  return guarded(__func__, [&] {
    const Group& group = required(ep_group, "ep_group");
    const HandleShape shape = shapeWithOptions(group.config(), layout, config, options, num_topk);
    required(size_out, "size_out") = group.algorithm().handleBytes(shape);
  });
}

ncclResult_t lanewayInitHandle(ncclEpHandle_t* handle, ncclEpGroup_t ep_group, ncclEpLayout_t layout,
                               const ncclEpHandleConfig_t* config, const lanewayHandleOptions_t* options, int num_topk,
                               const ncclEpTensor_t* handle_mem) {
  return guarded(__func__, [&] {
    ncclEpHandle_t& made = required(handle, "handle");
    Group& group = required(ep_group, "ep_group");
    const HandleShape shape = shapeWithOptions(group.config(), layout, config, options, num_topk);
    made = opaque(group.algorithm().makeHandle(group, shape, handle_mem));
  });
}

ncclResult_t lanewayUpdateHandle(ncclEpHandle_t handle, const ncclEpTensor_t* topk_idx,
                                 const ncclEpLayoutInfo_t* layout_info, const lanewayUpdateCounters_t* counters,
                                 cudaStream_t stream) {
  return guarded(__func__, Operation::kRoute, handle, [&] {
    highThroughputHandle(handle).update(readRouting(topk_idx), readLayoutInfo(layout_info), sized(counters, "counters"),
                                        stream);
  });
}

ncclResult_t lanewaySetCapacity(ncclEpHandle_t handle, size_t rows) {
  return guarded(__func__, [&] { highThroughputHandle(handle).setCapacity(rows); });
}

ncclResult_t lanewayExpectRows(ncclEpHandle_t handle, size_t rows) {
  return guarded(__func__, [&] {
    ht::Handle& known = highThroughputHandle(handle);
    requireUsage(known.isEager(),
                 "this call needs a group whose max_recv_tokens_per_rank is 0, and a handle without a capacity.");
    known.promiseRows(rows);
  });
}

ncclResult_t lanewayGetWatch(ncclEpGroup_t ep_group, lanewayWatch_t* watch) {
  return guarded(__func__, [&] {
    const Peers& peers = required(ep_group, "ep_group").peers();
    required(watch, "watch") = {&peers.state->failed, deadlineOf(peers)};
  });
}

ncclResult_t lanewayGetStatistics(ncclEpGroup_t ep_group, const lanewayStatistics_t* statistics, cudaStream_t stream) {
  return guarded(__func__,
                 [&] { copyStatistics(required(ep_group, "ep_group"), sized(statistics, "statistics"), stream); });
}
