#include "runtime/sm_budget.h"

#include "runtime/error.h"
#include "runtime/format.h"

namespace laneway {

SmBudget resolveSmBudget(const SmRequest& request, int defaultSms, int deviceSms, Settings& settings) {
  const auto field = [&](const char* name, unsigned value, int otherwise) {
    requireUsage(value <= static_cast<unsigned>(deviceSms), "{} is {}, but the device has {} SMs. Pass at most {}.",
                 name, value, deviceSms, deviceSms);
    return value == 0 ? otherwise : static_cast<int>(value);
  };
  const int all = field("max_num_sms", request.all, std::min(defaultSms, deviceSms));
  const int dispatch = field("dispatch_num_sms", request.dispatch, all);
  const int combine = field("combine_num_sms", request.combine, all);
  const auto common =
      settings.count("NCCL_EP_COMM_SMS", deviceSms, formatted("{} for dispatch and {} for combine", dispatch, combine));
  const auto variable = [&](const char* name, int configured) {
    const uint64_t otherwise = common.value_or(configured);
    return static_cast<int>(settings.count(name, deviceSms, std::to_string(otherwise)).value_or(otherwise));
  };

  SmBudget budget;
  budget.dispatch = variable("NCCL_EP_DISPATCH_SMS", dispatch);
  budget.combine = variable("NCCL_EP_COMBINE_SMS", combine);
  budget.dispatchBackward =
      variable("NCCL_EP_DISPATCH_BWD_SMS", field("dispatch_bwd_num_sms", request.dispatchBackward, budget.dispatch));
  budget.combineBackward =
      variable("NCCL_EP_COMBINE_BWD_SMS", field("combine_bwd_num_sms", request.combineBackward, budget.combine));
  return budget;
}

}  // namespace laneway
