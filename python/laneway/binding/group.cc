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
  unlocked([&] {
    succeed(lanewayInitHandle(&handle, get(), kind.layout, &kind.config, kind.givenOptions(), kind.topk, memory));
  });
  return {handle, ncclEpHandleDestroy};
}

void OwnGroup::leavePending(OwnedHandle handle, const Arguments& arguments) {
  std::vector<Object> kept;
  // The first is this group.
  for (PyObject* argument : arguments.all().subspan(1)) kept.push_back(shared(argument));
  pending_.emplace(Pending{std::move(handle), std::move(kept)});
  ++sends_;
}

// If a later call is pending, it has completed this one. Its own second half may wait for a peer, so it stays.
void OwnGroup::complete(CUstream stream, uint64_t send) {
  get();
  if (send == sends_) return queue(stream, [] {});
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
  std::optional<Pending> earlier = std::exchange(pending_, std::nullopt);
  if (earlier) {
    // Its only error is that the group has failed, which is no reason to keep it.
    ncclEpComplete(earlier->handle.get(), nullptr, latest_.value_or(nullptr));
    earlier->handle.reset();
  }
  unlocked([&] { succeed(ncclEpGroupDestroy(std::exchange(group_, nullptr))); });
}

}  // namespace laneway::python
