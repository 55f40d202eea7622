#include "engine/ht/call.h"

namespace laneway::ht {
namespace {

RouteCounters routeCountersOf(const lanewayUpdateCounters_t& given, const Group& group, const AddressSpace& space) {
  const auto read = [&](const char* name, const ncclEpTensor_t* counter, int entries) -> Counter {
    if (counter == nullptr) return {};
    const Tensor tensor(name, counter, 1, {ncclInt32});
    return counterIn(tensor, entries, space);
  };
  return {.longestBatch = static_cast<int32_t*>(read("counters.longest_batch", given.longest_batch, 1).data),
          .expertEnds = read("counters.expert_ends", given.expert_ends, group.usableSlots()),
          .rankEnds = static_cast<int32_t*>(read("counters.rank_ends", given.rank_ends, group.config().ranks).data)};
}

}  // namespace

RowMap Handle::rowMap(const Launch& launch) const {
  return rowMapIn(launch.handleMemory(), group().config(), group().sitting(), shape(), capacity());
}

void Handle::update(const Tensor& ids, const ncclEpLayoutInfo_t& info, const lanewayUpdateCounters_t& more,
                    CUstream stream) {
  Launch launch(*this, stream);
  const Plan& plan = this->plan();
  const RowMap map = rowMap(launch);
  // A batch that the row map cannot hold is only announced.
  const bool announces = more.longest_batch != nullptr && std::cmp_greater(ids.rows(), map.maxTokens);
  require(!announces || ids.rows() <= kMaxTokens, "topk_idx has {} rows, but the limit is {}.", ids.rows(), kMaxTokens);
  const Routing routing = announces ? Routing{} : routingOf(ids, launch.addresses());
  require(routing.tokens <= map.maxTokens, "topk_idx has {} rows, but the handle's max_tokens is {}.", routing.tokens,
          map.maxTokens);
  requireUsage(plan.config.counterPolicy != NCCL_EP_META_EXCHANGE_REQUIRE_FUSED || !hasCounters(info),
               "layout_info has a counter, but under NCCL_EP_META_EXCHANGE_REQUIRE_FUSED only a dispatch takes them.");
  // Each lane of the routing waits for all others, so they must all run at once.
  const int sms = smLimitOf(stream).value_or(plan.config.device.sms);
  requireUsage(sms >= plan.routeLanes,
               "the stream's green context has {} SMs, but routing needs {} at once. Set max_num_sms to at most {}.",
               sms, plan.routeLanes, sms);
  RouteCall call{.peers = group().peers(),
                 .layout = plan.window.route,
                 .map = map,
                 .counters = countersOf(info, nullptr, map, group().usableSlots(), launch.addresses()),
                 .more = routeCountersOf(more, group(), launch.addresses()),
                 .ids = routing.ids,
                 .placement = plan.config.placement(),
                 .table = table(launch.addresses()),
                 .trapOnOverflow = !plan.config.dropOverflow,
                 .tokens = routing.tokens,
                 .announcedTokens = static_cast<int32_t>(ids.rows()),
                 .bitmapWords = plan.routeScratch.bitmapWords,
                 .byTopk = Divisor::of(map.topk),
                 .byKeysPerRank = Divisor::of(map.localExperts + 1)};
  launch.run(group().kernel(plan.route), call, plan.routeScratch.sharedBytes);
  setRouting(routing);
}

void Handle::setRouting(const Routing& routing) {
  routing_ = routing;
  receivedRows_.reset();
  promisedRows_.reset();
}

void Handle::setCapacity(size_t rows) {
  require(rows <= kMaxRows, "rows is {}, but the limit is {}.", rows, kMaxRows);
  const int before = capacity();
  ownCapacity_ = static_cast<int>(rows);
  // The kernels tell by its stamp whether the caller's memory holds a routing of this capacity.
  if (capacity() != before && !usesCallersMemory()) routing_.reset();
}

int Handle::batchOf(const Tensor& tensor) const {
  if (routing_ || !usesCallersMemory()) tensor.requireRows(routing().tokens, kBatchName);
  return boundedBatch(tensor);
}

// The count is on the device, so asking waits for the stream. It is asked once for each routing, and again before a
// refusal, since a graph or a copy may have replaced the routing unseen. The kernel checks it in any case.
void Handle::requireRoomForAllRows(const Tensor& received, const Launch& launch) {
  if (promisedRows_) return received.requireAtLeastRows(*promisedRows_, "the number given to lanewayExpectRows");
  if (receivedRows_ && static_cast<size_t>(*receivedRows_) <= received.rows()) return;
  const RowMap map = rowMap(launch);
  const RowMapHeader header = group().read(map.header, launch.stream());
  group().watcher().requireHealthy();
  requireUsage(header.stamp == map.stamp,
               "handle_mem holds no routing of this group, layout, top-k, alignment and capacity.");
  receivedRows_ = header.totalRows;
  received.requireAtLeastRows(header.totalRows, "the number of received rows");
}

}  // namespace laneway::ht
