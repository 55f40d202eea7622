#include "engine/group_plan.h"

#include <algorithm>

#include "runtime/mailbox.h"

namespace laneway {
namespace {

// A context has a queue for each peer. In high throughput each lane fills its own, up to a point. In low latency a pair
// of ranks uses one, and a few of them reach every NIC of a GPU. The proxy serves them all in turn on the CPU,
// and NCCL takes 6 MiB of device memory for each.
int contextsFor(const GroupConfig& config) {
  const int usual = config.lowLatency || config.gin == NCCL_GIN_TYPE_PROXY ? 4 : 32;
  return std::min(config.sms.largest(), config.mostContexts != 0 ? config.mostContexts : usual);
}

}  // namespace

GroupPlan::GroupPlan(const GroupConfig& resolved) : config(resolved), spec(kernelSpecFor(config)) {
  if (config.lowLatency) {
    control = ll::planControl(config);
  } else {
    window = ht::planWindow(config, spec);
    routeScratch = ht::planRouteScratch(config, spec);
    devComm.barrierSessions = BarrierPlan(config.sms).sessionCount();
  }
  if (!config.acrossTeams()) return;
  devComm.gin = config.gin;
  devComm.railsOnly = config.railsOnly;
  devComm.contexts = contextsFor(config);
  // Low latency's lanes share a signal for each bank and sender.
  devComm.lanes = config.lowLatency ? 1 : config.sms.largest();
  devComm.laneSignals = config.lowLatency ? 2 * config.ranks : window.laneSignals;
}

uint64_t GroupPlan::groupBytes() const {
  return Mailbox::deviceBytes(config.ranks) + Window::bytesFor(windowBytes()) + stateBytes();
}

}  // namespace laneway
