// How evenly a case's batch loads the ranks, before and after its table. A rank's load is the rows that its experts
// compute: one for each token and expert, in any layout and without padding.
#pragma once

#include <optional>

#include "tools/case.h"

namespace laneway {

// A value for each way to place the experts. Without a table all are the first.
template <class Value>
struct Placed {
  Value inOrder{};
  Value byFirstReplicas{};
  Value asRun{};
};

// The mean imbalances over a trace's first whole batches.
struct TraceBalance {
  int batches = 0;
  Placed<double> imbalance;
};

struct Balance {
  Balance() = default;
  // `routed` is the case's workload, or its routing alone.
  explicit Balance(const Workload& routed);

  // The busiest rank's rows over the mean. It is 1 if there are no rows.
  Placed<double> imbalance() const;
  void addTo(nlohmann::ordered_json& json) const;
  std::string table(const Shape& shape) const;

  Placed<std::vector<int64_t>> rows;  // [rank]
  std::optional<TraceBalance> overTrace;
};

// Empty unless the case has a trace with a whole batch. `routed` has the table.
std::optional<TraceBalance> balanceOverTrace(const Case& chosen, Workload routed);

}  // namespace laneway
