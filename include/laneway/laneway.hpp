// Laneway for C++20: owners for groups and handles, tensor views, and exceptions. It is a thin layer over nccl_ep.h,
// which gives each tensor's shape and each call's rules. `get()` gives the C object for the calls that are not here.
#ifndef LANEWAY_LANEWAY_HPP_
#define LANEWAY_LANEWAY_HPP_

#include <laneway/extensions.h>
#include <laneway/inspect.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <initializer_list>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

// The inline namespace keeps these names apart from the archive's own.
namespace laneway::inline v1 {

class Error : public std::runtime_error {
 public:
  Error(ncclResult_t code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ncclResult_t code() const { return code_; }

 private:
  ncclResult_t code_;
};

// Throws, with the library's message, if one of its calls has failed.
inline void check(ncclResult_t result) {
  if (result != ncclSuccess) throw Error(result, lanewayGetLastError());
}

// A view of dense, row-major memory that the GPU can reach. The default is a tensor that is not given.
class Tensor {
 public:
  Tensor() = default;
  Tensor(const void* data, ncclDataType_t dtype, std::initializer_list<size_t> sizes) {
    if (sizes.size() == 0 || sizes.size() > sizes_.size())
      throw Error(ncclInvalidArgument, "a tensor has 1 to 3 dimensions, not " + std::to_string(sizes.size()) + ".");
    std::ranges::copy(sizes, sizes_.begin());
    descriptor_.ndim = static_cast<unsigned>(sizes.size());
    descriptor_.datatype = dtype;
    descriptor_.data = const_cast<void*>(data);
  }

  // The same tensor, known to lie in a window, which peers may then use directly.
  Tensor inWindow(ncclWindow_t window, uint64_t offset = 0) const {
    Tensor tensor = *this;
    tensor.descriptor_.win_hdl = window;
    tensor.descriptor_.win_offset = offset;
    return tensor;
  }

  // Null if it is not given. It is valid for as long as this view stays where it is.
  ncclEpTensor_t* get() {
    descriptor_.sizes = sizes_.data();
    return descriptor_.ndim == 0 ? nullptr : &descriptor_;
  }

 private:
  ncclEpTensor_t descriptor_ = NCCL_EP_TENSOR_INIT;
  std::array<size_t, 3> sizes_{};
};

// The usual fields of ncclEpGroupConfig_t. A 0 leaves the choice to the library.
struct GroupOptions {
  ncclEpAlgorithm_t algorithm = NCCL_EP_ALGO_HIGH_THROUGHPUT;
  unsigned experts = 0;
  unsigned topk = 0;
  unsigned maxTokens = 0;
  unsigned maxRowBytes = 0;
  unsigned capacity = 0;      // high throughput: the most rows that a rank receives; 0 is eager mode
  bool dropOverflow = false;  // drop the rows beyond it, and do not trap
  unsigned sms = 0;
  bool masks = false;
  std::chrono::nanoseconds timeout{};
  // See laneway/placement.h.
  bool tables = false;
  unsigned spareSlots = 0;
  lanewaySum_t sum = LANEWAY_SUM_AUTO;

  lanewayGroupOptions_t placing() const { return {sizeof(lanewayGroupOptions_t), tables ? 1U : 0U, spareSlots, sum}; }

  ncclEpGroupConfig_t config() const {
    ncclEpGroupConfig_t config = NCCL_EP_GROUP_CONFIG_INIT;
    config.algorithm = algorithm;
    config.num_experts = experts;
    config.num_topk = topk;
    config.max_dispatch_tokens_per_rank = maxTokens;
    config.max_token_bytes = maxRowBytes;
    config.max_recv_tokens_per_rank = capacity;
    config.overflow_policy = dropOverflow ? NCCL_EP_OVERFLOW_DROP : NCCL_EP_OVERFLOW_AUTO;
    config.max_num_sms = sms;
    config.enable_mask = masks ? 1 : 0;
    config.timeout_ns = static_cast<uint64_t>(timeout.count());
    return config;
  }
};

// Making one is collective. It ends with its last handle, and the communicator must outlive both.
class Group {
 public:
  Group(ncclComm_t comm, const GroupOptions& options) : Group(comm, options.config(), options.placing()) {}
  Group(ncclComm_t comm, const ncclEpGroupConfig_t& config,
        const lanewayGroupOptions_t& placing = GroupOptions().placing())
      : lowLatency_(config.algorithm == NCCL_EP_ALGO_LOW_LATENCY) {
    ncclEpGroup_t made = nullptr;
    check(lanewayCreateGroup(&made, comm, &config, &placing));
    group_.reset(made, ncclEpGroupDestroy);
  }
  Group(Group&&) = default;
  Group& operator=(Group&&) = default;

  ncclEpGroup_t get() const { return group_.get(); }
  lanewayGroupInfo_t info() const { return read(lanewayGetGroupInfo); }
  // What the kernels that have ended found.
  lanewayGroupStatus_t status() const { return read(lanewayGetGroupStatus); }

 private:
  friend class Handle;

  template <class Struct>
  Struct read(ncclResult_t (*fill)(ncclEpGroup_t, Struct*)) const {
    Struct value{};
    value.size = sizeof(value);
    check(fill(get(), &value));
    return value;
  }

  std::shared_ptr<ncclEpGroup> group_;
  bool lowLatency_;
};

// A table that evens out the ranks' loads. `tokens[i]` counts for `experts[i]`, or without those for expert i.
inline std::vector<int32_t> choosePlacement(std::span<const int64_t> tokens, std::span<const int32_t> experts,
                                            int numExperts, int ranks, int spareSlots, int minReplicas = 1) {
  if (!experts.empty() && experts.size() != tokens.size())
    throw Error(ncclInvalidArgument, "choosePlacement: tokens and experts differ in length.");
  // The call refuses sizes that are beyond any limit before it writes.
  constexpr int64_t kBeyondLimit = 1 << 20;
  const int64_t slots = ranks < 1 ? 0 : ((int64_t{numExperts} + ranks - 1) / ranks + spareSlots) * ranks;
  std::vector<int32_t> table(std::clamp<int64_t>(slots, 1, kBeyondLimit));
  check(lanewayChoosePlacement(tokens.data(), experts.empty() ? nullptr : experts.data(), tokens.size(), numExperts,
                               ranks, spareSlots, minReplicas, table.data()));
  return table;
}

// Tokens, and whatever a call has beside them. With scales a dispatch forwards rows that the caller has quantized.
struct Rows {
  Tensor tokens{};
  Tensor weights{};
  Tensor ids{};  // received ones only
  Tensor scales{};
};

// See ncclEpLayoutInfo_t.
struct Counters {
  Tensor expertRows{};
  Tensor expertOffsets{};
  Tensor sourceRows{};
  Tensor totalRows{};
  bool globalIds = false;

  // It points into this struct.
  ncclEpLayoutInfo_t info() {
    ncclEpLayoutInfo_t info = NCCL_EP_LAYOUT_INFO_INIT;
    info.expert_counters = expertRows.get();
    info.expert_offsets = expertOffsets.get();
    info.src_rank_counters = sourceRows.get();
    info.recv_total_counter = totalRows.get();
    info.recv_topk_idx_kind = globalIds ? NCCL_EP_EXPERT_ID_GLOBAL : NCCL_EP_EXPERT_ID_LOCAL;
    return info;
  }
};

struct CallOptions {
  bool backward = false;  // high throughput
  bool sendOnly = false;  // low latency: `complete` does the rest
};

// The routing of one batch. Its calls are queued on a stream, and may be captured in graphs.
class Handle {
 public:
  Handle(const Group& group, ncclEpLayout_t layout, int topk, size_t alignment = 1, Tensor memory = {})
      : handle_(nullptr, {group.group_}), weighsSums_(group.lowLatency_ && layout == NCCL_EP_LAYOUT_EXPERT_MAJOR) {
    ncclEpHandleConfig_t config = NCCL_EP_HANDLE_CONFIG_INIT;
    config.dispatch_output_per_expert_alignment = alignment;
    ncclEpHandle_t made = nullptr;
    check(ncclEpInitHandle(&made, group.get(), layout, &config, topk, memory.get()));
    handle_.reset(made);
  }

  ncclEpHandle_t get() const { return handle_.get(); }

  // The next routings follow the table, which is int32 [ranks, slots] on the device. One that is not given ends that.
  void place(Tensor table, lanewaySplit_t split = LANEWAY_SPLIT_AUTO) {
    check(lanewaySetPlacement(get(), table.get(), split));
  }

  void update(Tensor ids, cudaStream_t stream, Counters counters = {}) {
    const ncclEpLayoutInfo_t info = counters.info();
    check(ncclEpUpdateHandle(get(), ids.get(), &info, stream));
  }

  void dispatch(Rows sent, Rows received, cudaStream_t stream, Counters counters = {}, CallOptions options = {}) {
    ncclEpDispatchInputs_t inputs = NCCL_EP_DISPATCH_INPUTS_INIT;
    ncclEpDispatchOutputs_t outputs = NCCL_EP_DISPATCH_OUTPUTS_INIT;
    describe(sent, inputs);
    describe(received, outputs);
    inputs.scales = sent.scales.get();
    outputs.scales = received.scales.get();
    outputs.topk_idx = received.ids.get();
    ncclEpDispatchConfig_t config = NCCL_EP_DISPATCH_CONFIG_INIT;
    describe(options, config);
    config.quant_recipe = inputs.scales == nullptr ? NCCL_EP_DISP_QUANT_NONE : NCCL_EP_DISP_QUANT_FWD;
    const ncclEpLayoutInfo_t info = counters.info();
    check(ncclEpDispatch(get(), &inputs, &outputs, &info, &config, stream));
  }

  // In a forward call, each result is multiplied by its weight if there are any: those of `results` in high throughput,
  // and those of `sums` in low latency's expert-major layout. Weights that would not be applied are refused.
  void combine(Rows results, Rows sums, cudaStream_t stream, CallOptions options = {}) {
    ncclEpCombineInputs_t inputs = NCCL_EP_COMBINE_INPUTS_INIT;
    ncclEpCombineOutputs_t outputs = NCCL_EP_COMBINE_OUTPUTS_INIT;
    describe(results, inputs);
    describe(sums, outputs);
    inputs.scales = results.scales.get();
    ncclEpCombineConfig_t config = NCCL_EP_COMBINE_CONFIG_INIT;
    describe(options, config);
    if (outputs.topk_weights != nullptr && !options.backward && !weighsSums_) {
      throw Error(ncclInvalidArgument,
                  "combine: only low latency's expert-major layout applies sums.weights. In high throughput pass "
                  "results.weights.");
    }
    const bool weighted = inputs.topk_weights != nullptr && !options.backward;
    check((weighted ? lanewayCombineWeighted : ncclEpCombine)(get(), &inputs, &outputs, &config, stream));
  }

  void complete(cudaStream_t stream) { check(ncclEpComplete(get(), nullptr, stream)); }

 private:
  struct Destroy {
    std::shared_ptr<ncclEpGroup> group;
    void operator()(ncclEpHandle_t handle) const { ncclEpHandleDestroy(handle); }
  };

  static void describe(Rows& rows, auto& given) {
    given.tokens = rows.tokens.get();
    given.topk_weights = rows.weights.get();
  }
  static void describe(const CallOptions& options, auto& config) {
    config.send_only = options.sendOnly ? 1 : 0;
    config.pass_direction = options.backward ? NCCL_EP_BWD_PASS : NCCL_EP_FWD_PASS;
  }

  std::unique_ptr<ncclEpHandle, Destroy> handle_;
  bool weighsSums_;
};

}  // namespace laneway::inline v1

#endif
