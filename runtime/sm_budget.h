// How many SMs each operation takes, and the barrier sessions that follow from that.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "runtime/settings.h"

namespace laneway {

enum Pass : uint8_t { kForward, kBackward };
template <class Value>
using PerPass = std::array<Value, 2>;

// The SM fields of a group's config. 0 leaves one open.
struct SmRequest {
  unsigned all = 0;
  unsigned dispatch = 0;
  unsigned combine = 0;
  unsigned dispatchBackward = 0;
  unsigned combineBackward = 0;
};

// Each operation runs this many CTAs, one to an SM.
struct SmBudget {
  int dispatch = 0;
  int combine = 0;
  int dispatchBackward = 0;
  int combineBackward = 0;

  bool operator==(const SmBudget&) const = default;
  int dispatchIn(Pass pass) const { return pass == kForward ? dispatch : dispatchBackward; }
  int combineIn(Pass pass) const { return pass == kForward ? combine : combineBackward; }
  int largest() const { return std::max({dispatch, combine, dispatchBackward, combineBackward}); }
};

// Strongest first: the operation's variable, NCCL_EP_COMM_SMS, its field, then `max_num_sms` and `defaultSms` for
// the forward pass, or the forward budget for the backward pass. A field above `deviceSms` is an error.
SmBudget resolveSmBudget(const SmRequest& request, int defaultSms, int deviceSms, Settings& settings);

// Dispatch CTA b owns session b, so the combine tail takes the first one after those of the largest budget. It can only
// be made from a budget, and both the kernels and the DevComm are made from it.
class BarrierPlan {
 public:
  explicit BarrierPlan(const SmBudget& budget) : blocks_(budget.largest()) {}
  int tailSession() const { return blocks_; }
  int sessionCount() const { return blocks_ + 1; }

 private:
  int blocks_;
};

}  // namespace laneway
