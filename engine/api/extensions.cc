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
  if (handle != nullptr) return *handle;
  fail(ncclInvalidUsage,
       "this call needs the high-throughput algorithm. In low latency an expert-major ncclEpCombine weighs.");
}

void copyStatistics(const Group& group, const lanewayStatistics_t& wanted, CUstream stream) {
  require(wanted.size >= sizeof(wanted), "statistics.size is {}, but it must be set to the struct's size, {}.",
          wanted.size, sizeof(wanted));
  struct Copy {
    char* to;
    const uint64_t* from;
    size_t entries;
  };
  const ContextScope context(group.device().context());
  const AddressSpace space = group.addresses(captureOf(stream).has_value());
  const auto plan = [&](const char* name, const ncclEpTensor_t* given, const uint64_t* from, size_t entries) -> Copy {
    if (given == nullptr) return {};
    const Tensor tensor(name, given, 1, {ncclInt64});
    tensor.requireEntries(entries);
    return {tensor.data(space), from, entries};
  };
  RankState* state = group.peers().state;
  for (const Copy& copy :
       {plan("statistics.expert_tokens", wanted.expert_tokens, state->expertTokens(), group.config().localExperts()),
        plan("statistics.dropped_rows", wanted.dropped_rows, &state->droppedRows, 1),
        plan("statistics.wait_ns", wanted.wait_ns, state->waitedNs, group.config().ranks)}) {
    if (copy.to != nullptr) copyOn(stream, copy.to, copy.from, copy.entries * sizeof(uint64_t));
  }
}

}  // namespace
}  // namespace laneway

using namespace laneway;  // NOLINT(google-build-using-namespace): the entry points must be global

ncclResult_t lanewayDispatchQuantized(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                                      const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                                      const ncclEpDispatchConfig_t* config, lanewayQuantization_t quantization,
                                      cudaStream_t stream) {
  return guarded(__func__, Operation::kDispatch, handle, [&] {
    Handle& known = required(handle);
    const DispatchArguments arguments(inputs, outputs, layout_info, config);
    known.dispatch(arguments, recipeOf(arguments.options, quantization), stream);
  });
}

ncclResult_t lanewayCombineWeighted(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                                    const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                                    cudaStream_t stream) {
  return guarded(__func__, Operation::kCombine, handle,
                 [&] { highThroughputHandle(handle).combineWeighted({inputs, outputs, config}, stream); });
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

ncclResult_t lanewayExpectRows(ncclEpHandle_t handle, size_t rows) {
  return guarded(__func__, [&] {
    requireUsage(required(handle).group().config().eager,
                 "this call needs a high-throughput group whose max_recv_tokens_per_rank is 0.");
    highThroughputHandle(handle).promiseRows(rows);
  });
}

ncclResult_t lanewayGetStatistics(ncclEpGroup_t ep_group, const lanewayStatistics_t* statistics, cudaStream_t stream) {
  return guarded(__func__,
                 [&] { copyStatistics(required(ep_group, "ep_group"), required(statistics, "statistics"), stream); });
}
