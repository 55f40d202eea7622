// Making calls with one argument spoiled.
#pragma once

#include <cstring>

#include "tests/scenarios/common.h"

namespace laneway {

constexpr ncclResult_t kArgument = ncclInvalidArgument;
constexpr ncclResult_t kUsage = ncclInvalidUsage;

// A copy of a descriptor that can be spoiled.
struct Spoilable : ncclEpTensor_t {
  explicit Spoilable(DeviceTensor& original) : ncclEpTensor_t(*original.get()) {
    std::copy_n(sizes, ndim, extents.begin());
    sizes = extents.data();
  }
  Spoilable(const Spoilable&) = delete;
  Spoilable& operator=(const Spoilable&) = delete;
  ~Spoilable() = default;

  std::array<size_t, 3> extents{};
};

// Good arguments for all three calls.
struct Arguments {
  explicit Arguments(Layer& layer)
      : ids(layer.ids),
        tokens(layer.tokens),
        weights(layer.weights),
        receivedTokens(layer.receivedTokens),
        receivedWeights(layer.receivedWeights),
        receivedIds(layer.receivedIds),
        results(layer.results),
        combined(layer.combined),
        expertRows(layer.dispatchCounters.expertRows),
        info(layer.dispatchCounters.info),
        sent(layer.dispatchInputs),
        arrived(layer.dispatchOutputs),
        returned(layer.combineInputs),
        summed(layer.combineOutputs) {
    // Each struct points to the copies wherever the layer's points to the originals.
    const auto follow = [](ncclEpTensor_t*& field, Spoilable& copy) { field = field == nullptr ? nullptr : &copy; };
    follow(info.expert_counters, expertRows);
    follow(info.src_rank_counters, expertRows);
    follow(sent.tokens, tokens);
    follow(sent.topk_weights, weights);
    follow(arrived.tokens, receivedTokens);
    follow(arrived.topk_weights, receivedWeights);
    follow(arrived.topk_idx, receivedIds);
    follow(returned.tokens, results);
    follow(returned.topk_weights, receivedWeights);
    follow(summed.tokens, combined);
    follow(summed.topk_weights, weights);
  }

  Spoilable ids, tokens, weights, receivedTokens, receivedWeights, receivedIds, results, combined, expertRows;
  ncclEpLayoutInfo_t info;
  ncclEpDispatchInputs_t sent;
  ncclEpDispatchOutputs_t arrived;
  ncclEpDispatchConfig_t dispatchConfig = NCCL_EP_DISPATCH_CONFIG_INIT;
  ncclEpCombineInputs_t returned;
  ncclEpCombineOutputs_t summed;
  ncclEpCombineConfig_t combineConfig = NCCL_EP_COMBINE_CONFIG_INIT;
};

struct Mistake {
  void (*make)(Arguments& call);
  const char* words;
  ncclResult_t code = kArgument;
};

template <class Enum>
void storeNumber(Enum& field, int number) {
  std::memcpy(&field, &number, sizeof(number));
}

inline void expectEach(Layer& layer, const std::vector<Mistake>& mistakes,
                       const std::function<ncclResult_t(Arguments&)>& call) {
  for (const Mistake& mistake : mistakes) {
    Arguments arguments(layer);
    mistake.make(arguments);
    expectError(call(arguments), mistake.code, mistake.words);
  }
}

}  // namespace laneway
