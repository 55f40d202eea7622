#include "engine/core/handle.h"

#include "runtime/error.h"

namespace laneway {

Handle::Handle(Group& group, const HandleShape& shape, const ncclEpTensor_t* memory) : group_(group), shape_(shape) {
  group.watcher().requireHealthy();
  if (memory == nullptr) return;
  const ContextScope context(group.device().context());
  const size_t bytes = group.algorithm().handleBytes(shape);
  const Tensor tensor("handle_mem", memory, 1, {ncclUint8});
  require(tensor.rows() >= bytes, "handle_mem has {} bytes, but ncclEpHandleMemSize is {}.", tensor.rows(), bytes);
  // There is no stream here to ask whether it is capturing.
  callersMemory_ = tensor.data(group.addresses(/*capturing=*/true), kVectorBytes);
}

void Handle::takeMemory() {
  if (usesCallersMemory()) return;
  const ContextScope context(group_.device().context());
  lease_ = group_.handlePool().take(group_.algorithm().handleBytes(shape_));
}

void Handle::place(const ncclEpTensor_t* table, lanewaySplit_t split) {
  if (table == nullptr) {
    table_ = {};
    return;
  }
  const GroupConfig& config = group_.config();
  requireUsage(config.tables, "this call needs a group from lanewayCreateGroup with options.tables or spare_slots.");
  require(!config.lowLatency || split != LANEWAY_SPLIT_BY_BATCH,
          "LANEWAY_SPLIT_BY_BATCH needs the high-throughput algorithm, since low latency has no routing step.");
  if (split == LANEWAY_SPLIT_AUTO)
    split = shape_.expertMajor && !config.lowLatency ? LANEWAY_SPLIT_BY_BATCH : LANEWAY_SPLIT_FIRST;
  const Tensor tensor("table", table, 2, {ncclInt32});
  tensor.requireRows(config.expertRanks(), "the number of ranks with experts");
  tensor.requireColumns(config.localExperts(), "the number of slots on a rank");
  const ContextScope context(group_.device().context());
  // There is no stream here to ask whether it is capturing.
  table_ = {reinterpret_cast<const int32_t*>(tensor.data(group_.addresses(/*capturing=*/true))),
            static_cast<Split>(split)};
}

Table Handle::table(const AddressSpace& space) const {
  require(table_.experts == nullptr || space.capturing || group_.device().reaches(table_.experts),
          "the placement table is at {}, which is not memory that the GPU can reach.", fmt::ptr(table_.experts));
  return table_;
}

int Handle::boundedBatch(const Tensor& tensor) const {
  require(tensor.rows() <= static_cast<size_t>(group_.config().maxTokens),
          "{} has {} rows, but max_dispatch_tokens_per_rank is {}.", tensor.name(), tensor.rows(),
          group_.config().maxTokens);
  return static_cast<int>(tensor.rows());
}

Routing Handle::routingOf(const Tensor& ids, const AddressSpace& space) const {
  ids.requireColumns(shape_.topk, "the handle's top-k");
  const int tokens = boundedBatch(ids);
  return {{ids.data(space), ids.dtype() == ncclInt64}, tokens};
}

const Routing& Handle::routing() const {
  if (!routing_) fail(ncclInvalidUsage, "the handle has no routing. Call ncclEpUpdateHandle first.");
  return *routing_;
}

Launch::Launch(Handle& handle, CUstream stream, Half part)
    : handle_(handle), context_(handle.group().device().context()), stream_(stream), lease_(handle.lease_) {
  if (part == Half::kFirst) handle.group().watcher().requireHealthy();
  capture_ = captureOf(stream);
  if (capture_ && lease_ && !handle.launched_) lease_ = handle.group().handlePool().forFirstUseIn(*capture_, lease_);
  require(capture_ || lease_ || handle.group().device().reaches(handleMemory()),
          "handle_mem is at {}, which is not memory that the GPU can reach.", fmt::ptr(handleMemory()));
}

void Launch::useMemory() {
  if (capture_ && lease_) HandlePool::lend(lease_, *capture_, /*firstUse=*/!handle_.launched_);
  handle_.lease_ = lease_;
  handle_.launched_ = true;
}

}  // namespace laneway
