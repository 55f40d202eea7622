// High throughput on the host.
#pragma once

#include "engine/core/handle.h"
#include "engine/ht/plan.h"

namespace laneway::ht {

class Handle final : public laneway::Handle {
 public:
  Handle(Group& group, const HandleShape& shape, const ncclEpTensor_t* memory) : laneway::Handle(group, shape, memory) {
    takeMemory();
  }

  void update(const Tensor& ids, const ncclEpLayoutInfo_t& info, CUstream stream) override {
    update(ids, info, {}, stream);
  }
  void update(const Tensor& ids, const ncclEpLayoutInfo_t& info, const lanewayUpdateCounters_t& more, CUstream stream);
  void dispatch(const DispatchArguments& arguments, CUstream stream) override;
  void combine(const CombineArguments& arguments, CUstream stream) override;
  void combineWeightedBackward(const ncclEpCombineInputs_t& forward, const ncclEpTensor_t* outputGradient,
                               const ncclEpDispatchOutputs_t& gradients, CUstream stream);

  const Plan& plan() const { return static_cast<const Plan&>(group().plan()); }
  RowMap rowMap(const Launch& launch) const;

  void setRouting(const Routing& routing);
  // The batch, which the tensor must have as rows. Without an update or import, the caller's memory may still hold a
  // routing: then the tensor decides, and the kernel checks.
  int batchOf(const Tensor& tensor) const;

  // 0 takes the group's.
  void setCapacity(size_t rows);
  int capacity() const { return ownCapacity_ != 0 ? ownCapacity_ : group().config().capacity; }
  const char* capacityName() const { return ownCapacity_ != 0 ? "the handle's capacity" : "max_recv_tokens_per_rank"; }
  bool isEager() const { return ownCapacity_ == 0 && group().config().eager; }

  // Eager mode. The caller may promise the most rows that the routing brings, which spares the wait for their count.
  void promiseRows(size_t rows) { promisedRows_ = rows; }
  bool hasPromise() const { return promisedRows_.has_value(); }
  void requireRoomForAllRows(const Tensor& received, const Launch& launch);

 private:
  int ownCapacity_ = 0;
  std::optional<size_t> promisedRows_;
  std::optional<int> receivedRows_;  // as last seen
};

class Algorithm final : public laneway::Algorithm {
 public:
  explicit Algorithm(const GroupConfig& config) : plan_(config) {}

  const Plan& plan() const override { return plan_; }
  size_t handleBytes(const HandleShape& shape) const override { return rowMapBytes(plan_.config, shape); }
  std::unique_ptr<laneway::Handle> makeHandle(Group& group, const HandleShape& shape,
                                              const ncclEpTensor_t* memory) override {
    return std::make_unique<Handle>(group, shape, memory);
  }

 private:
  Plan plan_;
};

}  // namespace laneway::ht
