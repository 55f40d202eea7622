#include "python/laneway/binding/group.h"

#include <dlfcn.h>

namespace laneway::python {

bool isEmulated() { return dlsym(RTLD_DEFAULT, "lanewayEmulatorSetSeed") != nullptr; }

OwnGroup::OwnGroup(const OwnCommunicator& comm, const ncclEpGroupConfig_t& config, const lanewayGroupOptions_t& options,
                   size_t slots, PyObject* explain)
    : config_(config), slots_(slots), ranks_(comm.ranks()), context_(comm.context()), explain_(shared(explain)) {
  unlocked([&] {
    const ContextScope scope(context_);
    bridge_.emplace();
    if (isEmulated()) emulatorsStream_.emplace();
    succeed(lanewayCreateGroup(&group_, comm.get(), &config, &options));
  });
}

ncclEpGroup_t OwnGroup::get() const {
  requireUsage(group_ != nullptr, "the group is closed.");
  return group_;
}

OwnedHandle OwnGroup::makeHandle(const HandleKind& kind, const ncclEpTensor_t* memory) const {
  ncclEpHandle_t handle = nullptr;
  unlocked(
      [&] { succeed(lanewayInitHandle(&handle, get(), kind.layout, &kind.config, &kind.options, kind.topk, memory)); });
  return {handle, ncclEpHandleDestroy};
}

void OwnGroup::send(CUstream stream, OwnedHandle handle, const void* routing, const Arguments& arguments,
                    const std::function<ncclResult_t(ncclEpHandle_t)>& firstHalf) {
  const auto mayStay = [&](const Pending& call) {
    return hasRoomForTwo_ && call.send == sends_ && call.routing != routing;
  };
  while (!pending_.empty() && !mayStay(pending_.front())) finish(pending_.begin(), stream);
  ncclResult_t result = ncclSuccess;
  launch(stream, [&] { result = firstHalf(handle.get()); });
  // Only a refusal tells that the largest buffers hold a single call. One for any other cause comes again.
  if (result == ncclInvalidUsage && !pending_.empty()) {
    queue(stream, [&] { result = firstHalf(handle.get()); });
    if (result == ncclSuccess) hasRoomForTwo_ = false;
  }
  succeed(result);
  std::vector<Object> kept;
  // The first is this group.
  for (PyObject* argument : arguments.all().subspan(1)) kept.push_back(shared(argument));
  pending_.push_back({++sends_, std::move(handle), routing, std::move(kept)});
}

void OwnGroup::finish(std::list<Pending>::iterator call, CUstream stream) {
  // Its tensors are freed last, under Python's lock.
  const Pending taken = std::move(*call);
  pending_.erase(call);
  unlocked([&] {
    succeed(ncclEpComplete(taken.handle.get(), nullptr, latest_.value_or(stream)));
    follow(stream);
    if (emulatorsStream_) wait(stream);
  });
}

// The second half of any other call may wait for a peer, so that call stays pending.
void OwnGroup::complete(CUstream stream, uint64_t send) {
  get();
  if (const auto call = std::ranges::find(pending_, send, &Pending::send); call != pending_.end())
    return finish(call, stream);
  const CUstream latest = latest_.value_or(stream);
  follow(stream);
  latest_ = latest;
}

// A capture cannot wait for work outside it. That has ended, since PyTorch synchronizes before it captures.
void OwnGroup::follow(CUstream stream) {
  const CUstream before = std::exchange(latest_, stream).value_or(stream);
  if (before == stream) return;
  const ContextScope scope(context_);
  if (inSameCapture(before, stream)) bridge_->order(before, stream);
}

void OwnGroup::wait(CUstream stream) const {
  const ContextScope scope(context_);
  synchronize(stream);
}

void OwnGroup::close() {
  std::list<Pending> earlier = std::exchange(pending_, {});
  for (Pending& call : earlier) {
    // Its only error is that the group has failed, which is no reason to keep it.
    ncclEpComplete(call.handle.get(), nullptr, latest_.value_or(nullptr));
    call.handle.reset();
  }
  unlocked([&] { succeed(ncclEpGroupDestroy(std::exchange(group_, nullptr))); });
}

}  // namespace laneway::python
