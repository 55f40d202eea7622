#include "tools/balance.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "runtime/format.h"
#include "tools/workload/placement.h"

namespace laneway {
namespace {

using Json = nlohmann::ordered_json;

std::vector<int64_t> rowsOfRanks(const Workload& workload) {
  const Shape& shape = workload.shape();
  std::vector<int64_t> rows(shape.ranks);
  for (const std::vector<int64_t>& slots : slotsOf(workload)) {
    for (auto slot = slots.begin(); slot != slots.end(); ++slot) {
      const auto token = slot - (slot - slots.begin()) % shape.topk;
      if (*slot >= 0 && std::find(token, slot, *slot) == slot) ++rows[shape.rankOf(*slot)];
    }
  }
  return rows;
}

// The same table with each expert in the slot of its first replica only.
std::vector<int32_t> firstReplicasOf(std::vector<int32_t> table, const Shape& shape) {
  std::vector<bool> placed(shape.experts);
  for (int number = 0; number < shape.localExperts(); ++number) {
    for (int slot = number; slot < shape.slots(); slot += shape.localExperts()) {
      const int32_t expert = table[slot];
      if (expert < 0) continue;
      if (placed[expert]) table[slot] = -1;
      placed[expert] = true;
    }
  }
  return table;
}

double imbalanceOf(const std::vector<int64_t>& rows) {
  const int64_t total = std::reduce(rows.begin(), rows.end());
  return total == 0 ? 1 : static_cast<double>(std::ranges::max(rows) * std::ssize(rows)) / static_cast<double>(total);
}

Json asJson(const Placed<double>& imbalance) {
  return {{"imbalance", imbalance.asRun},
          {"imbalance_before", imbalance.inOrder},
          {"imbalance_without_quotas", imbalance.byFirstReplicas}};
}

std::string listed(const std::vector<int64_t>& rows) {
  constexpr size_t kMostListed = 16;
  if (rows.size() > kMostListed) return formatted("from {} to {}", std::ranges::min(rows), std::ranges::max(rows));
  return formatted("{:>6}", fmt::join(rows, " "));
}

}  // namespace

Balance::Balance(const Workload& routed) {
  rows.inOrder = rows.byFirstReplicas = rows.asRun = rowsOfRanks(routed);
  if (routed.table().empty()) return;
  Workload other = routed;
  other.place(firstReplicasOf(routed.table(), routed.shape()));
  rows.byFirstReplicas = rowsOfRanks(other);
  other.place({});
  rows.inOrder = rowsOfRanks(other);
}

Placed<double> Balance::imbalance() const {
  return {imbalanceOf(rows.inOrder), imbalanceOf(rows.byFirstReplicas), imbalanceOf(rows.asRun)};
}

void Balance::addTo(Json& json) const {
  json.update(asJson(imbalance()));
  json.update({{"rank_rows", rows.asRun}, {"rank_rows_before", rows.inOrder}});
  if (!overTrace) return;
  json["over_trace"] = {{"batches", overTrace->batches}};
  json["over_trace"].update(asJson(overTrace->imbalance));
}

std::string Balance::table(const Shape& shape) const {
  const bool several = overTrace && overTrace->batches > 1;
  const auto line = [&](const char* name, const std::string& ratio, const std::string& mean, const std::string& loads) {
    return formatted("{:<18}{:>9}{}  {}\n", name, ratio, several ? formatted("{:>17}", mean) : "", loads);
  };
  const Placed<double> own = imbalance();
  const Placed<double> mean = overTrace.value_or(TraceBalance()).imbalance;
  const auto figures = [&](const char* name, double ratio, double overBatches, const std::vector<int64_t>& loads) {
    return line(name, formatted("{:.3f}", ratio), formatted("{:.3f}", overBatches), listed(loads));
  };
  std::string text =
      line("Experts", "imbalance", formatted("over {} batches", several ? overTrace->batches : 0), "rows of each rank");
  text += figures("in order", own.inOrder, mean.inOrder, rows.inOrder);
  if (shape.takesTables())
    text += figures("by the table", own.byFirstReplicas, mean.byFirstReplicas, rows.byFirstReplicas);
  if (shape.spareSlots != 0 && shape.splitsByBatch()) text += figures("with quotas", own.asRun, mean.asRun, rows.asRun);
  return text;
}

std::optional<TraceBalance> balanceOverTrace(const Case& chosen, Workload routed) {
  // These keep a long trace to about a second.
  constexpr size_t kMostBatches = 64;
  constexpr size_t kMostIds = 1 << 22;
  if (!chosen.trace) return std::nullopt;
  const size_t batchIds = size_t{1} * chosen.shape.ranks * chosen.tokens * chosen.shape.topk;
  const size_t batches = std::min(std::min(chosen.trace->ids.size(), kMostIds) / batchIds, kMostBatches);
  if (batches == 0) return std::nullopt;
  Placed<double> mean;
  for (size_t batch = 0; batch < batches; ++batch) {
    chosen.readBatch(batch, routed);
    const Placed<double> own = Balance(routed).imbalance();
    for (const auto way : {&Placed<double>::inOrder, &Placed<double>::byFirstReplicas, &Placed<double>::asRun})
      mean.*way += own.*way / static_cast<double>(batches);
  }
  return TraceBalance{static_cast<int>(batches), mean};
}

}  // namespace laneway
