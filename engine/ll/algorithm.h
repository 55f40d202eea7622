// Low latency on the host.
#pragma once

#include "engine/core/handle.h"
#include "engine/ll/inboxes.h"

namespace laneway::ll {

struct Plan : GroupPlan {
  // Fails if the GPU's shared memory is too small for the number of experts.
  explicit Plan(const GroupConfig& resolved);

  ControlLayout control;
  // With masks.
  KernelId maskUpdate = 0;
  KernelId maskClean = 0;
};

class Algorithm;

class Handle final : public laneway::Handle {
 public:
  // Collective if the group needs a larger inbox for it.
  Handle(Algorithm& algorithm, Group& group, const HandleShape& shape, const ncclEpTensor_t* memory);

  void update(const Tensor& ids, const ncclEpLayoutInfo_t& info, CUstream stream) override;
  void dispatch(const DispatchArguments& arguments, CUstream stream) override;
  void combine(const CombineArguments& arguments, CUstream stream) override;
  void complete(CUstream stream) override;
  bool hasPendingCall() const override;

  ExchangeCall exchange(Operation operation) const;
  RowMap rowMap(const Launch& launch) const;
  // ncclEpMaskClean has dropped the second half of its latest call.
  void losePendingCall() { lostPending_ = true; }

 private:
  // Fails for what no call allows: a signal, a recipe with attention ranks, or pending calls that are in its way.
  void requireAllowed(const void* signal, bool quantized, bool sendOnly) const;

  // Launches the call, or with `sendOnly` its first half, and leaves the second for `complete`.
  template <class Call>
  void start(Launch& launch, KernelId id, Call& call, size_t sharedBytes, bool sendOnly);

  Algorithm& algorithm_;
  InboxLayout inbox_{};
  std::optional<int> dispatchedTokens_;  // the batch of the latest dispatch
  bool lostPending_ = false;
};

// The receiving half of a call with `send_only`.
struct Pending {
  Handle* handle;
  CUstream stream;
  std::function<void(Launch&, bool overtaken)> finish;
  bool overtaken = false;  // a later call has been sent
};

class Algorithm final : public laneway::Algorithm {
 public:
  explicit Algorithm(const GroupConfig& config) : plan_(config) {}

  const Plan& plan() const override { return plan_; }
  size_t handleBytes(const HandleShape& shape) const override { return rowMapBytes(plan_.config, shape.topk); }
  void connect(const Communicator& comm, Mailbox& mailbox) override {
    inboxes_ = std::make_unique<Inboxes>(plan_.config, comm, mailbox);
  }
  std::unique_ptr<laneway::Handle> makeHandle(Group& group, const HandleShape& shape,
                                              const ncclEpTensor_t* memory) override {
    return std::make_unique<Handle>(*this, group, shape, memory);
  }
  size_t bufferBytes() const override { return inboxes_->bytes(); }

  InboxLayout inboxFor(const HandleShape& shape) { return inboxes_->fitting(shape); }

  std::vector<Pending> pending;  // at most two, in the order in which they were sent

 private:
  Plan plan_;
  std::unique_ptr<Inboxes> inboxes_;
};

// For a group with masks. A mask has 1 for each active rank, and 0 for each masked one.
void queryMask(const Group& group, int* deviceMask, CUstream stream);
void updateMask(const Group& group, const int* hostMask, CUstream stream);
void cleanMask(const Group& group, CUstream stream);

}  // namespace laneway::ll
