// The shape and the modes that `laneway bench` runs and `laneway plan` models, and their names in a report.
#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "tools/workload/workload.h"

namespace laneway {

struct Case {
  Shape shape;  // its `tokens` sizes the group
  int tokens = 0;
  int sms = 0;  // 0 leaves it to the library
  bool window = false;
  uint64_t seed = 1;
  // For low latency.
  bool sendOnly = false;
  bool masks = false;

  ncclEpGroupConfig_t groupConfig() const;
  // One line.
  std::string describe() const;
  void addTo(nlohmann::ordered_json& json) const;
};

constexpr std::array kOperationNames{"route", "dispatch", "combine"};
template <class Value>
using PerOperation = std::array<Value, kOperationNames.size()>;

// In low latency an update does no work.
constexpr size_t firstOperation(const Shape& shape) { return shape.lowLatency ? 1 : 0; }

constexpr double kMiB = 1 << 20;

}  // namespace laneway
